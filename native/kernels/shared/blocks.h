// How each quantized format yields 32 columns of a panel.
//
// word(k) holds columns 4k to 4k + 3 of every row, one byte each. A weight is
// scale * (byte - kZero) + offset. `start` cancels kZero in a dot product with an ActivationBlock.
#pragma once

#include "kernels/shared/math.h"

namespace numadeck {
namespace {

constexpr uint32_t kLowNibbles = 0x0f0f0f0f;

template <Format kFormat>
struct BlockBase {
  static constexpr BlockLayout kLayout = block_layout(kFormat);
  static constexpr int kSubBlocks = kLayout.values / kBlock;
  static constexpr int kPanelBytes = kLanes * panel_row_bytes(kFormat, 1);
  static constexpr int kParts = 1;  // Runs of columns with a scale of their own.
  static constexpr int kZero = 0;
  static constexpr bool kHasOffset = false;

  const uint8_t* data;
  const float* scales;
  unsigned sub_block;

  NUMADECK_INLINE void point_at(const uint8_t* panel, const float* panel_scales, size_t group,
                                unsigned within) {
    data = panel + group * kPanelBytes;
    if constexpr (kFormat == Format::q8align) scales = panel_scales + group * kLanes;
    sub_block = within;
  }
  NUMADECK_INLINE Floats half(int i) const { return load_fp16(data + 2 * kLanes * i); }
  NUMADECK_INLINE Words stored(size_t first, int later = 0) const {
    const uint8_t* words =
        data + kLanes * (kLayout.leading_bytes + 2 * kLayout.halves) + first * sizeof(Words);
    return load<Words>(words + later * sizeof(Words));
  }
  NUMADECK_INLINE Floats scale(int) const { return half(0); }
  NUMADECK_INLINE static int32_t start(const ActivationBlock&, int) { return 0; }
};

template <Format kFormat>
struct Int8Block : BlockBase<kFormat> {
  using Dot = Int8Dot;
  static constexpr int kZero = kUnsignedInt8 ? 128 : 0;
  NUMADECK_INLINE Words word(int k) const { return this->stored(k); }
  NUMADECK_INLINE static int32_t start(const ActivationBlock& input, int) {
    return kUnsignedInt8 ? input.minus_128_sum : 0;
  }
};

template <Format kFormat>
struct NibbleBlock : BlockBase<kFormat> {
  using Dot = NibbleDot;
  NUMADECK_INLINE Words word(int k) const {
    return (this->stored(k % 4) >> (k / 4 * 4)) & kLowNibbles;
  }
};

template <Format kFormat>
struct Block;

template <>
struct Block<Format::q8_0> : Int8Block<Format::q8_0> {};

template <>
struct Block<Format::q8align> : Int8Block<Format::q8align> {
  NUMADECK_INLINE Floats scale(int) const { return load(scales); }
};

template <>
struct Block<Format::q4_0> : NibbleBlock<Format::q4_0> {
  static constexpr int kZero = 8;
  NUMADECK_INLINE static int32_t start(const ActivationBlock& input, int) {
    return input.minus_8_sum;
  }
};

template <>
struct Block<Format::q4_1> : NibbleBlock<Format::q4_1> {
  static constexpr bool kHasOffset = true;
  NUMADECK_INLINE Floats offset() const { return half(1); }
};

// Three words of 6-bit scales and minimums, then pairs of sub-blocks that share their bytes.
template <>
struct Block<Format::q4_k> : BlockBase<Format::q4_k> {
  using Dot = NibbleDot;
  static constexpr bool kHasOffset = true;
  NUMADECK_INLINE Words word(int k) const {
    return (stored(sub_block / 2 * 8, 3 + k) >> (sub_block % 2 * 4)) & kLowNibbles;
  }
  NUMADECK_INLINE Floats scale(int) const { return half(0) * six_bits(0); }
  NUMADECK_INLINE Floats offset() const { return -half(1) * six_bits(1); }

  // The last four sub-blocks keep their low nibbles in the third word, and their top two bits in
  // the bytes of the first four. A branch here would make GCC spill the whole tile.
  NUMADECK_INLINE Floats six_bits(size_t field) const {
    const size_t shift = sub_block % 4 * 8, late = sub_block / 4;
    const Words low =
        stored(field + late * (2 - field)) >> static_cast<int>(shift + late * 4 * field);
    const Words high = stored(field) >> static_cast<int>(shift + 2 * late);
    return to_floats(bits_as<Ints>((low & 15) | (high & 48)));
  }
};

// 32 words of low nibbles, 16 of top bit pairs, then an int8 scale for every 16 columns.
template <>
struct Block<Format::q6_k> : BlockBase<Format::q6_k> {
  using Dot = SixBitDot;
  static constexpr int kParts = 2;
  static constexpr int kZero = 32;
  NUMADECK_INLINE Words word(int k) const {
    const size_t side = sub_block / 4;
    const unsigned quarter = sub_block % 4;
    const Words low = stored(16 * side + quarter % 2 * 8, k) >> (quarter / 2 * 4);
    const Words high = stored(8 * side, 32 + k) >> (2 * quarter);
    return (low & kLowNibbles) | ((high << 4) & 0x30303030);
  }
  NUMADECK_INLINE Floats scale(int part) const {
    const Words at_top = stored(48 + sub_block / 2) << (24 - 16 * (sub_block % 2) - 8 * part);
    return half(0) * to_floats(bits_as<Ints>(at_top) >> 24);
  }
  NUMADECK_INLINE static int32_t start(const ActivationBlock& input, int part) {
    return part == 0 ? input.minus_32_first_half
                     : 4 * input.minus_8_sum - input.minus_32_first_half;
  }
};

// How the levels of a table, which lie within ±12, are multiplied.
#ifndef NUMADECK_HAS_SHORT_SUMS
struct TableDot : Int8Dot {
  static constexpr int kZero = kUnsignedInt8 ? 128 : 0;
  NUMADECK_INLINE static int32_t start(const ActivationBlock& input) {
    return kUnsignedInt8 ? input.minus_128_sum : 0;
  }
};
#endif

// Twice each 4-bit float, and so half of the block's power of two.
template <>
struct Block<Format::mxfp4> : NibbleBlock<Format::mxfp4> {
  using Dot = TableDot;
  static constexpr int kZero = Dot::kZero;
  static constexpr uint8_t level(int value) { return static_cast<uint8_t>(kZero + value); }
  NUMADECK_INLINE Words word(int k) const {
    static constexpr uint8_t kLevels[16] = {
        level(0), level(1),  level(2),  level(3),  level(4),  level(6),  level(8),  level(12),
        level(0), level(-1), level(-2), level(-3), level(-4), level(-6), level(-8), level(-12)};
    return look_up(kLevels, NibbleBlock::word(k));
  }
  NUMADECK_INLINE Floats scale(int) const {
    return bits_as<Floats>(bits_as<Words>(load_int8(data)) << 24 >> 1) * 0.5f;
  }
  NUMADECK_INLINE static int32_t start(const ActivationBlock& input, int) {
    return Dot::start(input);
  }
};

template <Format kFormat>
void decode_lane(const uint8_t* panel, const float* scales, int lane, int columns, float* values) {
  if constexpr (!is_quantized(kFormat)) {
    for (int i = 0; i < columns; ++i) {
      values[i] = load_plain<kFormat>(panel + i * kLanes * row_bytes(kFormat, 1))[lane];
    }
  } else {
    using B = Block<kFormat>;
    constexpr bool kSigned = B::kZero == 0 && !B::kHasOffset;
    for (int first = 0; first < columns; first += 4) {
      B block;
      block.point_at(panel, scales, first / B::kLayout.values, first / kBlock % B::kSubBlocks);
      const int k = first % kBlock / 4;
      const uint32_t word = block.word(k)[lane];
      const float scale = block.scale(k * B::kParts / 8)[lane];
      for (int i = 0; i < smaller(4, columns - first); ++i) {
        const uint8_t byte = static_cast<uint8_t>(word >> (8 * i));
        const int level = kSigned ? static_cast<int8_t>(byte) : byte - B::kZero;
        values[first + i] = scale * static_cast<float>(level);
        if constexpr (B::kHasOffset) values[first + i] += block.offset()[lane];
      }
    }
  }
}

void decode_row(const Panels& weights, int row, float* values) {
  const size_t first = row / kLanes * kLanes;
  const uint8_t* panel = weights.data + first * panel_row_bytes(weights.format, weights.columns);
  const float* scales = weights.scales
                            ? weights.scales + first * row_blocks(weights.format, weights.columns)
                            : nullptr;
  with_format(weights.format, [&]<Format kFormat>() {
    decode_lane<kFormat>(panel, scales, row % kLanes, weights.columns, values);
  });
}

}  // namespace
}  // namespace numadeck
