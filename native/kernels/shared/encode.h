// Turning source weights into rows of a format. q8_0, and q4_0 without an importance, match
// GGUF's bit for bit.
#pragma once

#include "kernels/shared/packing.h"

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

// Finds the scales of kLanes blocks together: one by one, each would wait for its own divisions.
template <Format kFormat>
void encode_blocks(const float* values, int blocks, uint8_t* row) {
  for (int first = 0; first < blocks; first += kLanes) {
    const int count = smaller(kLanes, blocks - first);
    float extremes[kLanes] = {}, scales[kLanes], inverses[kLanes];
    for (int i = 0; i < count; ++i) extremes[i] = extreme_of(values + (first + i) * kBlock);
    store(scales,
          kFormat == Format::q4_0 ? load(extremes) / -8.0f : magnitude(load(extremes)) / 127.0f);
    store(inverses, reciprocal(load(scales)));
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

constexpr int kStretch = 512;  // Values that are searched together: whole blocks and vectors.

template <Format kFormat>
void fit_as(const float* values, const float* importance, int count, uint8_t* row, RowGrid grid) {
  using P = Packing<kFormat>;
  constexpr BlockLayout kLayout = block_layout(kFormat);
  constexpr int kGroup = P::kGroup;
  for (int first = 0; first < count; first += kStretch) {
    const int size = smaller(kStretch, count - first);
    float scales[kStretch / kGroup] = {}, offsets[kStretch / kGroup] = {};
    for (int group = 0; group < size / kGroup; group += kLanes) {
      Groups<kGroup> groups;
      groups.stride = importance ? 1 : 3;
      for (int i = 0; i < kGroup; ++i) {
        for (int lane = 0; lane < kLanes; ++lane) {
          const int at = first + smaller((group + lane) * kGroup, size - kGroup) + i;
          groups.values[i][lane] = values[at];
          groups.weights[i][lane] = importance ? importance[at] : 1;
        }
      }
      const Scales found = P::search(groups);
      store(scales + group, found.scale);
      store(offsets + group, found.offset);
    }
    for (int at = 0; at < size; at += kLayout.values, row += kLayout.bytes) {
      P::put_scales(scales + at / kGroup, offsets + at / kGroup, row);
    }
    for (int at = 0; at < size; at += kGridRun) {
      *grid.scales++ = scales[at / kGroup];
      *grid.offsets++ = offsets[at / kGroup];
    }
  }
}

template <Format kFormat>
void round_as(const float* values, int count, uint8_t* row, RowGrid grid) {
  constexpr BlockLayout kLayout = block_layout(kFormat);
  for (int first = 0; first < count; first += kLayout.values, row += kLayout.bytes) {
    uint8_t codes[kLayout.values];
    for (int i = 0; i < kLayout.values; i += kLanes) {
      const int run = (first + i) / kGridRun;
      const Floats x =
          (load(values + first + i) - grid.offsets[run]) * reciprocal(grid.scales[run]);
      store_int8(codes + i, Packing<kFormat>::Levels::code(x));
    }
    Packing<kFormat>::put_codes(codes, row);
  }
}

template <class Levels>
void feed_back_on(const Feedback& work) {
  for (int row = 0; row < work.rows; row += kLanes) {
    Floats aims[kMostFedBack];
    const auto at = [&](int column) { return static_cast<size_t>(column) * work.rows + row; };
    for (int j = 0; j < work.columns; ++j) aims[j] = load(work.values + at(j));
    for (int j = 0; j < work.columns; ++j) {
      const Floats scale = load(work.scales + at(j)), offset = load(work.offsets + at(j));
      const Floats rounded = Levels::level((aims[j] - offset) * reciprocal(scale)) * scale + offset;
      const Floats error = load(work.weights + at(j)) - rounded;
      store(work.values + at(j), rounded);
      for (int k = j + 1; k < work.columns; ++k)
        aims[k] += error * work.shares[j * work.columns + k];
    }
  }
}

void feed_back(Format format, const Feedback& work) {
  with_format(format, [&]<Format kFormat>() {
    if constexpr (is_searched(kFormat)) feed_back_on<typename Packing<kFormat>::Levels>(work);
  });
}

void fit_row(Format format, const float* values, const float* importance, int count, uint8_t* row,
             RowGrid grid) {
  with_format(format, [&]<Format kFormat>() {
    if constexpr (is_searched(kFormat)) fit_as<kFormat>(values, importance, count, row, grid);
  });
}

void round_row(Format format, const float* values, int count, uint8_t* row, RowGrid grid) {
  with_format(format, [&]<Format kFormat>() {
    if constexpr (is_searched(kFormat)) round_as<kFormat>(values, count, row, grid);
  });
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
  } else if (format == Format::q4_0 && !importance) {
    encode_blocks<Format::q4_0>(values, blocks, row);
  } else if (format == Format::q8_0) {
    encode_blocks<Format::q8_0>(values, blocks, row);
  } else if (format == Format::q8align) {
    encode_blocks<Format::q8align>(values, blocks, row);
  } else {
    const int padded = static_cast<int>(row_blocks(format, count)) * block_layout(format).values;
    for (int first = 0; first < padded; first += kStretch) {
      uint8_t* own = row + row_bytes(format, first);
      float scales[kStretch / kGridRun], offsets[kStretch / kGridRun];
      const int size = smaller(kStretch, padded - first);
      fit_row(format, values + first, importance ? importance + first : nullptr, size, own,
              {scales, offsets});
      round_row(format, values + first, size, own, {scales, offsets});
    }
  }
}

}  // namespace
}  // namespace numadeck
