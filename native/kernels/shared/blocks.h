// How each quantized format yields 32 columns of a panel. These are the formats of 32 or 64 values.
//
// word(k) holds columns 4k to 4k + 3 of every row, one byte each, none above kTop. A weight is
// scale(part) * (byte - kZero) + offset(part). With a kTop of 255 and no kZero, bytes are signed.
//
// Where the two parts' scales are whole multiples of one float, a block gives that `unit()` and the
// `factors()` in their place, and for its offsets `offset_unit()` and `offset_factors()`.
#pragma once

#include "kernels/shared/bytes.h"
#include "kernels/shared/math.h"
#include "quant/levels.h"

namespace numadeck {
namespace {

constexpr int kInt8Zero = kUnsignedInt8 ? 128 : 0;

template <Format kFormat, int kTopByte, int kZeroByte = 0, int kRuns = 1>
struct BlockBase {
  static constexpr BlockLayout kLayout = block_layout(kFormat);
  static constexpr int kSubBlocks = kLayout.values / kBlock;
  static constexpr int kPanelBytes = kLanes * panel_row_bytes(kFormat, 1);
  static constexpr int kTop = kTopByte, kZero = kZeroByte;
  static constexpr int kParts = kRuns;        // Runs of columns with a scale of their own.
  static constexpr int kOffsetParts = kRuns;  // And with an offset, if there is one.
  static constexpr bool kHasOffset = false;
  static constexpr int kEntries = 0;  // Of a codebook, that 32 columns look up.
  static constexpr bool kListsEntries = false;

  const uint8_t* data;
  const float* scales;
  const uint32_t *codebook, *entries;
  unsigned sub_block;

  // `row` starts a panel.
  NUMADECK_INLINE void point_at(const Panels& matrix, size_t row, size_t group, unsigned within) {
    const size_t block = row / kLanes * row_blocks(kFormat, matrix.columns) + group;
    data = matrix.data + block * kPanelBytes;
    if constexpr (kFormat == Format::q8align) scales = matrix.scales + block * kLanes;
    codebook = matrix.codebook;
    sub_block = within;
  }
  NUMADECK_INLINE Floats half(int i) const { return load_fp16(data + 2 * kLanes * i); }
  NUMADECK_INLINE const uint8_t* address(size_t first, int later) const {
    const uint8_t* words =
        data + kLanes * (kLayout.leading_bytes + 2 * kLayout.halves) + first * sizeof(Words);
    return words + later * sizeof(Words);
  }
  NUMADECK_INLINE Words stored(size_t first, int later = 0) const {
    return load<Words>(address(first, later));
  }
  // Of 16 bytes from word `first` on: all the low nibbles, then all the high ones.
  NUMADECK_INLINE Words nibbles(size_t first, int k) const {
    return stored(first, k % 4) >> k / 4 * 4 & kLowNibbles;
  }
  NUMADECK_INLINE Floats scale(int) const { return half(0); }
  NUMADECK_INLINE Floats unit() const { return half(0); }
  // This sub-block's two bytes, in a word that it shares with its neighbour.
  NUMADECK_INLINE Shorts own_bytes(Words four) const {
    return doubled_bytes(four, sub_block % 2 * 2, sub_block % 2 * 2 + 1);
  }
};

// Which entries a whole stored block looks up. Listed well before, they can be read one by one,
// which on Zen 3 is twice as fast as a gather instruction.
template <class B>
struct EntryList {
  uint32_t entries[larger(1, B::kSubBlocks* B::kEntries* kLanes)];

  // Call it for each sub-block in turn.
  NUMADECK_INLINE void serve(B& block) {
    if constexpr (B::kListsEntries) {
      if (block.sub_block == 0) list(block);
      block.entries = entries + block.sub_block * B::kEntries * kLanes;
    }
  }

  __attribute__((noinline)) void list(B block) {
    NUMADECK_UNROLL
    for (block.sub_block = 0; block.sub_block < B::kSubBlocks; ++block.sub_block) {
      NUMADECK_UNROLL
      for (int i = 0; i < B::kEntries; ++i) {
        store(entries + (block.sub_block * B::kEntries + i) * kLanes, block.entry(i));
      }
    }
  }
};

template <class B>
concept Factored = requires(const B block) { block.factors(); };

template <class B>
NUMADECK_INLINE Floats scale_of(const B& block, int part) {
  if constexpr (Factored<B>) {
    return block.unit() * to_floats(short_at(block.factors(), part));
  } else {
    return block.scale(part);
  }
}

template <class B>
NUMADECK_INLINE Floats offset_of(const B& block, int part) {
  if constexpr (Factored<B>) {
    return block.offset_unit() * to_floats(short_at(block.offset_factors(), part));
  } else {
    return block.offset(part);
  }
}

template <Format kFormat>
struct Block;

template <>
struct Block<Format::q8_0> : BlockBase<Format::q8_0, 255, kInt8Zero> {
  NUMADECK_INLINE Words word(int k) const { return stored(k); }
};

template <>
struct Block<Format::q8align> : BlockBase<Format::q8align, 255, kInt8Zero> {
  NUMADECK_INLINE Words word(int k) const { return stored(k); }
  NUMADECK_INLINE Floats scale(int) const { return load(scales); }
};

template <>
struct Block<Format::q5_0> : BlockBase<Format::q5_0, 31, 16> {
  NUMADECK_INLINE Words word(int k) const {
    return nibbles(1, k) | spread_bits(stored(0), 4 * k, 16);
  }
};

template <>
struct Block<Format::q5_1> : BlockBase<Format::q5_1, 31> {
  static constexpr bool kHasOffset = true;
  NUMADECK_INLINE Words word(int k) const {
    return nibbles(1, k) | spread_bits(stored(0), 4 * k, 16);
  }
  NUMADECK_INLINE Floats offset(int) const { return half(1); }
};

template <>
struct Block<Format::q4_0> : BlockBase<Format::q4_0, 15, 8> {
  NUMADECK_INLINE Words word(int k) const { return nibbles(0, k); }
};

template <>
struct Block<Format::q4_1> : BlockBase<Format::q4_1, 15> {
  static constexpr bool kHasOffset = true;
  NUMADECK_INLINE Words word(int k) const { return nibbles(0, k); }
  NUMADECK_INLINE Floats offset(int) const { return half(1); }
};

constexpr Table kCurveTable(kCurveLevels, kInt8Zero), kFloat4Table(kFloat4Levels, 16);

template <>
struct Block<Format::iq4_nl> : BlockBase<Format::iq4_nl, 255, kInt8Zero> {
  NUMADECK_INLINE Words word(int k) const { return look_up(kCurveTable, nibbles(0, k)); }
};

template <>
struct Block<Format::mxfp4> : BlockBase<Format::mxfp4, 28, 16> {
  NUMADECK_INLINE Words word(int k) const { return look_up(kFloat4Table, nibbles(0, k)); }
  NUMADECK_INLINE Floats scale(int) const {
    const Words exponents = bits_as<Words>(load_int8(data)) << 24 >> 1;
    return bits_as<Floats>(larger(exponents, Words{} + 0x400000)) * 0.5f;
  }
};

// A word of four 8-bit floats as scales, then two words of nibbles for each.
template <>
struct Block<Format::nvfp4> : BlockBase<Format::nvfp4, 28, 16, 2> {
  NUMADECK_INLINE Words word(int k) const {
    const Words bytes = stored(4 * sub_block, 1 + k / 4 * 2 + k % 2);
    return look_up(kFloat4Table, bytes >> k % 4 / 2 * 4 & kLowNibbles);
  }
  NUMADECK_INLINE Floats scale(int part) const {
    const Ints code = bits_as<Ints>(stored(0) >> (16 * sub_block + 8 * part) & 255);
    const Ints size = code & 127;
    const Floats normal = bits_as<Floats>((size << 20) + ((127 - 8) << 23));
    return code == 127 ? Floats{} : size < 8 ? to_floats(size) * 0x1p-10f : normal;
  }
};

}  // namespace
}  // namespace numadeck
