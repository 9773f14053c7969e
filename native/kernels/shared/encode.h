// Turning source weights into rows of a format. Plain rounding matches GGUF's bit for bit.
#pragma once

#include "kernels/shared/math.h"

namespace numadeck {
namespace {

template <Format kFormat>
float widen_from(const uint8_t* source, int count, float* values) {
  constexpr int kBytes = block_layout(kFormat).bytes;
  uint8_t rest[kLanes * kBytes] = {};
  const int whole = count / kLanes * kLanes;
  __builtin_memcpy(rest, source + whole * kBytes, (count - whole) * kBytes);
  Floats x = load_plain<kFormat>(rest);
  store_some(values + whole, x, count - whole);
  Ints top = size_bits(x);
  for (int i = 0; i < whole; i += kLanes) {
    store(values + i, x = load_plain<kFormat>(source + i * kBytes));
    top = larger(top, size_bits(x));
  }
  return largest_size(top);
}

float widen(Format plain, const uint8_t* source, int count, float* values) {
  if (plain == Format::fp16) return widen_from<Format::fp16>(source, count, values);
  if (plain == Format::bf16) return widen_from<Format::bf16>(source, count, values);
  return widen_from<Format::fp32>(source, count, values);
}

NUMADECK_INLINE Floats reciprocal(Floats scales) {
  return magnitude(scales) > 1e-37f ? 1.0f / scales : Floats{};
}

NUMADECK_INLINE float reciprocal(float scale) {
  return __builtin_fabsf(scale) > 1e-37f ? 1.0f / scale : 0.0f;
}

NUMADECK_INLINE void round_to_int8(const float* values, float inverse, void* out) {
  NUMADECK_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    const Floats x = load(values + i) * inverse;
    const Ints whole = truncated(x);
    // Halves round away from zero; adding 0.5 first would also lift the float just below it.
    store_int8(static_cast<int8_t*>(out) + i, whole + truncated(2.0f * (x - to_floats(whole))));
  }
}

// A block's first value of the largest magnitude, with its sign.
NUMADECK_INLINE float extreme_of(const float* values) {
  Floats high = load(values), low = high;
  NUMADECK_UNROLL
  for (int i = kLanes; i < kBlock; i += kLanes) {
    high = larger(high, load(values + i));
    low = smaller(low, load(values + i));
  }
  const float top = largest_of(high), depth = largest_of(-low), size = larger(top, depth);
  if (top != depth) return __builtin_copysignf(size, top - depth);
  while (__builtin_fabsf(*values) != size) ++values;
  return *values;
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

// Finds the scales of kLanes blocks together: one by one, each would wait for its own divisions.
template <Format kFormat>
void encode_blocks(const float* values, const float* importance, int blocks, uint8_t* row) {
  for (int first = 0; first < blocks; first += kLanes) {
    const int count = smaller(kLanes, blocks - first);
    float extremes[kLanes] = {}, scales[kLanes], inverses[kLanes];
    for (int i = 0; i < count; ++i) extremes[i] = extreme_of(values + (first + i) * kBlock);
    store(scales,
          kFormat == Format::q4_0 ? load(extremes) / -8.0f : magnitude(load(extremes)) / 127.0f);
    store(inverses, reciprocal(load(scales)));
    for (int i = 0; kFormat == Format::q4_0 && importance && i < count; ++i) {
      const int at = (first + i) * kBlock;
      scales[i] = search_scale(values + at, importance + at, extremes[i], inverses[i]);
    }
    uint16_t halves[kLanes];
    store_fp16(halves, load(scales));

    for (int i = 0; i < count; ++i, row += block_layout(kFormat).bytes) {
      const float* block = values + (first + i) * kBlock;
      if constexpr (kFormat == Format::q8align) {
        round_to_int8(block, inverses[i], row);
        store(row + kBlock, scales[i]);
        continue;
      }
      store(row, halves[i]);
      if constexpr (kFormat == Format::q8_0) round_to_int8(block, inverses[i], row + 2);
      for (int at = 0; kFormat == Format::q4_0 && at < kBlock / 2; at += kLanes) {
        store_int8(row + 2 + at, nibbles_of(load(block + at), inverses[i]) |
                                     nibbles_of(load(block + kBlock / 2 + at), inverses[i]) << 4);
      }
    }
  }
}

void encode_row(Format format, const float* values, const float* importance, int count,
                uint8_t* row) {
  const int blocks = (count + kBlock - 1) / kBlock;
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
    encode_blocks<Format::q4_0>(values, importance, blocks, row);
  } else if (format == Format::q8_0) {
    encode_blocks<Format::q8_0>(values, importance, blocks, row);
  } else if (format == Format::q8align) {
    encode_blocks<Format::q8align>(values, importance, blocks, row);
  }
}

}  // namespace
}  // namespace numadeck
