// The formats of 256 values whose scales are quantized too. See blocks.h.
#pragma once

#include "kernels/shared/blocks.h"

namespace numadeck {
namespace {

// 32 words of low nibbles, 16 of top bit pairs, then an int8 scale for every 16 columns.
template <>
struct Block<Format::q6_k> : BlockBase<Format::q6_k, 63, 32, 2> {
  NUMADECK_INLINE Words word(int k) const {
    const size_t side = sub_block / 4;
    const unsigned quarter = sub_block % 4;
    const Words low = stored(16 * side + quarter % 2 * 8, k) >> (quarter / 2 * 4);
    return (low & kLowNibbles) | moved_bits(stored(8 * side, 32 + k), 2 * quarter, 4, 3);
  }
  NUMADECK_INLINE Shorts factors() const { return own_bytes(stored(48 + sub_block / 2)) >> 8; }
};

// Three words of 6-bit scales and minimums come first, and pairs of sub-blocks share their bytes.
template <Format kFormat, int kTopByte>
struct OffsetBlock : BlockBase<kFormat, kTopByte> {
  static constexpr bool kHasOffset = true;
  NUMADECK_INLINE Words paired_nibbles(int first, int k) const {
    return this->stored(this->sub_block / 2 * 8, first + k) >> this->sub_block % 2 * 4 &
           kLowNibbles;
  }
  NUMADECK_INLINE Floats scale(int) const { return this->half(0) * six_bits(0); }
  NUMADECK_INLINE Floats offset(int) const { return -this->half(1) * six_bits(1); }

  // The last four sub-blocks keep their low nibbles in the third word, and their top two bits in
  // the bytes of the first four. A branch here would make GCC spill the whole tile.
  NUMADECK_INLINE Floats six_bits(size_t kind) const {
    const size_t shift = this->sub_block % 4 * 8, late = this->sub_block / 4;
    const Words low =
        this->stored(kind + late * (2 - kind)) >> static_cast<int>(shift + late * 4 * kind);
    const Words high = this->stored(kind) >> static_cast<int>(shift + 2 * late);
    return to_floats(bits_as<Ints>((low & 15) | (high & 48)));
  }
};

template <>
struct Block<Format::q5_k> : OffsetBlock<Format::q5_k, 31> {
  NUMADECK_INLINE Words word(int k) const {
    return paired_nibbles(11, k) | moved_bits(stored(3 + k), sub_block, 4, 1);
  }
};

template <>
struct Block<Format::q4_k> : OffsetBlock<Format::q4_k, 15> {
  NUMADECK_INLINE Words word(int k) const { return paired_nibbles(3, k); }
};

// The second 16-bit field has the top bits of the scales, and the first word their low nibbles.
template <>
struct Block<Format::iq4_xs> : BlockBase<Format::iq4_xs, 255, kInt8Zero> {
  NUMADECK_INLINE Words word(int k) const {
    return look_up(kCurveTable, nibbles(1 + 4 * sub_block, k));
  }
  NUMADECK_INLINE Floats scale(int) const {
    const Words high = load_uint16(data + 2 * kLanes) >> 2 * sub_block & 3;
    return half(0) * to_floats(bits_as<Ints>((stored(0) >> 4 * sub_block & 15) | high << 4) - 32);
  }
};

// Three words for each sub-block, as quant/regroup.h leaves them, then sixteen 6-bit scales.
template <>
struct Block<Format::q3_k> : BlockBase<Format::q3_k, 7, 4, 2> {
  NUMADECK_INLINE Words word(int k) const {
    const auto own = [&](int i) { return stored(3 * sub_block, i); };
    if (k < 6) return moved_bits(own(k / 2), k % 2 * 3, 0, 7);
    return moved_bits(own(k - 6), 6, 0, 3) | moved_bits(own(2), k, 2, 1);
  }
  // Four scales are put together at once, as bytes.
  NUMADECK_INLINE Shorts factors() const {
    const unsigned four = sub_block / 2;
    const Words low = moved_bits(stored(24 + four % 2), four / 2 * 4, 2, 15);
    return own_bytes((low | moved_bits(stored(26), 2 * four, 6, 3)) ^ 128 * kEachByte) >> 10;
  }
};

// A byte with a scale and a minimum for every 16 columns, then 16 words of bit pairs.
template <>
struct Block<Format::q2_k> : BlockBase<Format::q2_k, 3, 0, 2> {
  static constexpr bool kHasOffset = true;
  NUMADECK_INLINE Words word(int k) const {
    return stored(sub_block / 4 * 8, 4 + k) >> sub_block % 4 * 2 & 3 * kEachByte;
  }
  NUMADECK_INLINE Shorts factors() const { return own_bytes(stored(sub_block / 2)) & 15; }
  NUMADECK_INLINE Shorts offset_factors() const {
    return own_bytes(stored(sub_block / 2)) >> 4 & 15;
  }
  NUMADECK_INLINE Floats offset_unit() const { return -half(1); }
};

}  // namespace
}  // namespace numadeck
