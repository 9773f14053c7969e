// Turning source weights into rows of a format. Plain rounding matches GGUF's bit for bit.
#pragma once

#include "kernels/shared/math.h"

namespace numadeck {
namespace {

template <Format kFormat>
void widen_from(const uint8_t* source, int count, float* values) {
  constexpr int kBytes = block_layout(kFormat).bytes;
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(values + i, load_plain<kFormat>(source + i * kBytes));
  }
  uint8_t rest[kLanes * kBytes] = {};
  __builtin_memcpy(rest, source + i * kBytes, (count - i) * kBytes);
  store_some(values + i, load_plain<kFormat>(rest), count - i);
}

float widen(Format plain, const uint8_t* source, int count, float* values) {
  with_format(plain, [&]<Format kFormat>() {
    if constexpr (!is_quantized(kFormat)) widen_from<kFormat>(source, count, values);
  });
  return largest_magnitude(values, count);
}

NUMADECK_INLINE float reciprocal(float scale) {
  return __builtin_fabsf(scale) > 1e-37f ? 1.0f / scale : 0.0f;
}

// Writes 32 int8 and returns their scale.
NUMADECK_INLINE float round_to_int8(const float* values, void* out) {
  const float scale = largest_magnitude(values, kBlock) / 127.0f, inverse = reciprocal(scale);
  NUMADECK_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    const Floats x = load(values + i) * inverse;
    const Ints whole = truncated(x);
    // Halves round away from zero; adding 0.5 first would also lift the float just below it.
    store_int8(static_cast<int8_t*>(out) + i, whole + truncated(2.0f * (x - to_floats(whole))));
  }
  return scale;
}

// The first value of the largest magnitude, with its sign.
NUMADECK_INLINE float extreme_of(const float* values) {
  const float largest = largest_magnitude(values, kBlock);
  Ints earliest = splat(-kBlock);
  NUMADECK_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    earliest =
        magnitude(load(values + i)) == largest ? larger(earliest, -i - lane_numbers()) : earliest;
  }
  return values[-largest_of(earliest) % kBlock];
}

NUMADECK_INLINE Ints nibbles_of(Floats x, float inverse) {
  return truncated(smaller(larger(x * inverse + 8.5f, Floats{}), splat(15.0f)));
}

// Tries several roundings, fits each one's scale by least squares weighted by `importance`, and
// keeps the best. Returns the scale, and in `inverse` the factor that gives its rounding.
float search_scale(const float* values, const float* importance, float extreme, float& inverse) {
  float best_fit = 0, best_scale = extreme / -8.0f;
  for (int step = -12; step <= 12; ++step) {
    const float candidate = -(8.0f + 0.125f * static_cast<float>(step)) * reciprocal(extreme);
    Floats cross{}, square{};
    NUMADECK_UNROLL
    for (int i = 0; i < kBlock; i += kLanes) {
      const Floats x = load(values + i), level = to_floats(nibbles_of(x, candidate) - 8);
      const Floats weighted = load(importance + i) * level;
      cross = multiply_add(weighted, x, cross);
      square = multiply_add(weighted, level, square);
    }
    const float scale = sum_of(cross) * reciprocal(sum_of(square)), fit = scale * sum_of(cross);
    if (fit > best_fit && __builtin_fabsf(scale) < 65504.0f) {
      best_fit = fit;
      best_scale = scale;
      inverse = candidate;
    }
  }
  return best_scale;
}

NUMADECK_INLINE void round_to_q4_0(const float* values, const float* importance, uint8_t* block) {
  const float extreme = extreme_of(values);
  float scale = extreme / -8.0f, inverse = reciprocal(scale);
  if (importance) scale = search_scale(values, importance, extreme, inverse);
  store(block, to_fp16(scale));
  NUMADECK_UNROLL
  for (int i = 0; i < kBlock / 2; i += kLanes) {
    store_int8(block + 2 + i, nibbles_of(load(values + i), inverse) |
                                  nibbles_of(load(values + kBlock / 2 + i), inverse) << 4);
  }
}

void encode_row(Format format, const float* values, const float* importance, int count,
                uint8_t* row) {
  const int bytes = block_layout(format).bytes;
  if (format == Format::fp32) {
    __builtin_memcpy(row, values, count * sizeof(float));
  } else if (format == Format::fp16) {
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) store_fp16(row + 2 * i, load(values + i));
    for (; i < count; ++i) store(row + 2 * i, to_fp16(values[i]));
  } else if (format == Format::bf16) {
    for (int i = 0; i < count; i += kLanes) {
      const Words bits = bits_as<Words>(rounded_to_bf16(load_some(values + i, count - i))) >> 16;
      for (int lane = 0; lane < smaller(kLanes, count - i); ++lane) {
        store(row + 2 * (i + lane), static_cast<uint16_t>(bits[lane]));
      }
    }
  } else if (format == Format::q4_0) {
    for (int i = 0; i < count; i += kBlock, row += bytes) {
      round_to_q4_0(values + i, importance ? importance + i : nullptr, row);
    }
  } else if (format == Format::q8_0) {
    for (int i = 0; i < count; i += kBlock, row += bytes) {
      store(row, to_fp16(round_to_int8(values + i, row + 2)));
    }
  } else if (format == Format::q8align) {
    for (int i = 0; i < count; i += kBlock, row += bytes) {
      store(row + kBlock, round_to_int8(values + i, row));
    }
  }
}

}  // namespace
}  // namespace numadeck
