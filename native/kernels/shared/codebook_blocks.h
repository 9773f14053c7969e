// The IQ3, IQ2 and IQ1 formats: runs of 4 or 8 magnitudes from a codebook. See blocks.h.
#pragma once

#include "kernels/shared/blocks.h"

namespace numadeck {
namespace {

// By the rank of a magnitude, plus 8 if it is negative.
constexpr Table kIq3sTable({1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}, 16);
constexpr Table kIq3xxsTable({4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62},
                             64);
constexpr Table kIq2Table({8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43}, 64);
// In eighths: -1, 0 and 1, all moved up by one eighth, or down.
constexpr Table kIq1Table({-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7}, 16);
constexpr Table kParityTable({0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0}, 0);

// Where only seven signs of eight are stored, the last makes the count of negative ones even.
NUMADECK_INLINE Words with_eighth_signs(Words sevens) {
  return sevens | look_up(kParityTable, (sevens ^ sevens >> 4) & kLowNibbles);
}

NUMADECK_INLINE Words signs_from_28_bits(Words bits) {
  const Words pairs = (bits & 0x3fff) | (bits << 2 & 0x3fff0000);
  return with_eighth_signs((pairs & 0x007f007f) | (pairs << 1 & 0x7f007f00));
}

NUMADECK_INLINE Words byte_at(Words bytes, unsigned place) { return bytes >> 8 * place & 255; }

#ifdef NUMADECK_HAS_SHORT_TABLES
// Up to this size, searching all of a table for 32 places at once beats reading them one by one.
constexpr int kMostSearched = 1024;

template <int kCount>
NUMADECK_INLINE Shorts pick_of(const uint32_t* pairs, Shorts places) {
  if constexpr (kCount == 64) {
    return pick_of_64(pairs, places);
  } else {
    const Shorts early = pick_of<kCount / 2>(pairs, places);
    const Shorts late = pick_of<kCount / 2>(pairs + kCount / 4, places);
    return (places & int16_t{kCount / 2}) != 0 ? late : early;
  }
}
#else
constexpr int kMostSearched = 0;

template <int kCount>
Shorts pick_of(const uint32_t* pairs, Shorts places);
#endif

// entry(i) is the codebook's entry for the i-th run of kValues columns. Where there are only 256,
// they are the bytes from word 2 * sub_block on, and need no list.
template <Format kFormat, int kValues, int kTopByte, int kZeroByte, int kRuns = 1>
struct CodebookBlock : BlockBase<kFormat, kTopByte, kZeroByte, kRuns> {
  static constexpr int kEntries = kBlock / kValues, kCount = block_layout(kFormat).codebook;
  static constexpr bool kListsEntries = kCount > larger(256, kMostSearched);

  NUMADECK_INLINE Words read(int run) const {
    const uint8_t* bytes = this->address(2 * this->sub_block, run / 4) + run % 4;
    Words found{};
    _Pragma("GCC unroll 16") for (int lane = 0; lane < kLanes; ++lane) {
      found[lane] =
          this->codebook[kListsEntries ? this->entries[run * kLanes + lane] : bytes[4 * lane]];
    }
    return found;
  }
  // Runs that are two apart share one search, which the compiler does only once.
  NUMADECK_INLINE Words search(int run) const {
    Words places;
    if constexpr (kCount > 256) {
      const auto& block = static_cast<const Block<kFormat>&>(*this);
      places = block.entry(run & ~2) | block.entry(run | 2) << 16;
    } else {
      places = this->stored(2 * this->sub_block, run / 4) >> run % 2 * 8;
    }
    const Words both =
        bits_as<Words>(pick_of<kCount>(this->codebook + kCount, bits_as<Shorts>(places)));
    const Words folded = run & 2 ? both >> 16 : both & 0xffff;
    return (folded | folded << rank_bits(kFormat).fold) & rank_bits(kFormat).mask;
  }
  NUMADECK_INLINE Words ranks(int k) const {
    Words found;
    if constexpr (kCount <= kMostSearched) {
      found = search(k * 4 / kValues);
    } else {
      found = read(k * 4 / kValues);
    }
    return kValues == 4 ? found : found >> k % 2 * 4 & 7 * kEachByte;
  }
  // Its signs start at bit `first`.
  NUMADECK_INLINE Words levels(const Table& table, int k, Words signs, int first) const {
    return look_up(table, ranks(k) | spread_bits(signs, first, 8));
  }
};

// 16 words of entries, 2 of their ninth bits, 8 of signs and one of scales.
template <>
struct Block<Format::iq3_s> : CodebookBlock<Format::iq3_s, 4, 31, 16> {
  NUMADECK_INLINE Words entry(int i) const {
    const Words ninth = stored(16 + sub_block / 4) >> (sub_block % 4 * 8 + i) & 1;
    return byte_at(stored(2 * sub_block, i / 4), i % 4) | ninth << 8;
  }
  NUMADECK_INLINE Words word(int k) const {
    return levels(kIq3sTable, k, stored(18 + sub_block), 4 * k);
  }
  NUMADECK_INLINE Floats scale(int) const {
    return half(0) * (1 + 2 * field(stored(26), 4 * sub_block, 4));
  }
};

// 16 words of entries, then for each sub-block one with 28 signs and a scale.
template <>
struct Block<Format::iq3_xxs> : CodebookBlock<Format::iq3_xxs, 4, 126, 64> {
  NUMADECK_INLINE Words word(int k) const {
    return levels(kIq3xxsTable, k, signs_from_28_bits(stored(16 + sub_block)), 4 * k);
  }
  NUMADECK_INLINE Floats scale(int) const {
    return half(0) * (0.5f + field(stored(16 + sub_block), 28, 4)) * 0.5f;
  }
};

// Its last two words have a scale for every 16 columns.
template <Format kFormat>
struct Iq2Block : CodebookBlock<kFormat, 8, 107, 64, 2> {
  NUMADECK_INLINE Floats unit() const { return this->half(0) * 0.125f; }
  NUMADECK_INLINE Shorts factors() const {
    const Words own =
        this->stored(this->kLayout.words - 2 + this->sub_block / 4) >> this->sub_block % 4 * 8;
    return bits_as<Shorts>((own << 1 & 30) | (own << 13 & 30 << 16) | 0x10001);
  }
};

// 8 words of entries, 8 of signs, and 2 with the entries' top two bits.
template <>
struct Block<Format::iq2_s> : Iq2Block<Format::iq2_s> {
  NUMADECK_INLINE Words entry(int i) const {
    const Words top = stored(16 + sub_block / 4) >> (sub_block % 4 * 8 + 2 * i) & 3;
    return byte_at(stored(sub_block), i) | top << 8;
  }
  NUMADECK_INLINE Words word(int k) const {
    return levels(kIq2Table, k, stored(8 + sub_block), 4 * k);
  }
};

// Every 16 bits are an entry and seven signs.
template <>
struct Block<Format::iq2_xs> : Iq2Block<Format::iq2_xs> {
  NUMADECK_INLINE Words entry(int i) const {
    return stored(2 * sub_block, i / 2) >> i % 2 * 16 & 511;
  }
  NUMADECK_INLINE Words word(int k) const {
    const Words signs = with_eighth_signs(stored(2 * sub_block, k / 4) >> 9 & 0x007f007f);
    return levels(kIq2Table, k, signs, k / 2 % 2 * 16 + k % 2 * 4);
  }
};

// For each sub-block, a word of entries, and one with 28 signs and a scale.
template <>
struct Block<Format::iq2_xxs> : CodebookBlock<Format::iq2_xxs, 8, 107, 64> {
  NUMADECK_INLINE Words word(int k) const {
    return levels(kIq2Table, k, signs_from_28_bits(stored(2 * sub_block, 1)), 4 * k);
  }
  NUMADECK_INLINE Floats scale(int) const {
    return half(0) * (0.5f + field(stored(2 * sub_block, 1), 28, 4)) * 0.25f;
  }
};

// 8 words of entries, then 16 more bits for each sub-block: every kStep of them top an entry.
template <Format kFormat, int kStep, int kRuns>
struct Iq1Block : CodebookBlock<kFormat, 8, 25, 16, kRuns> {
  NUMADECK_INLINE Words more() const {
    return this->stored(8 + this->sub_block / 2) >> this->sub_block % 2 * 16;
  }
  NUMADECK_INLINE Words entry(int i) const {
    return byte_at(this->stored(this->sub_block), i) | (more() >> kStep * i & 7) << 8;
  }
  // That bit says whether the levels move down.
  NUMADECK_INLINE Words moved(int k, int bit) const {
    const Words is_down = bits_as<Words>(bits_as<Ints>(more() << (31 - bit)) >> 31);
    return look_up(kIq1Table, this->ranks(k) | (is_down & 8 * kEachByte));
  }
};

// The last two words have sixteen 3-bit scales, and the block's own in their four spare nibbles.
template <>
struct Block<Format::iq1_m> : Iq1Block<Format::iq1_m, 4, 2> {
  NUMADECK_INLINE Words word(int k) const { return moved(k, k / 2 * 4 + 3); }
  NUMADECK_INLINE Floats unit() const {
    const Words early = stored(12), late = stored(13);
    const Words own =
        (early >> 12 & 15) | (early >> 24 & 0xf0) | (late >> 4 & 0xf00) | (late >> 16 & 0xf000);
    return from_fp16(bits_as<Ints>(own)) * 0.125f;
  }
  NUMADECK_INLINE Shorts factors() const {
    const Words own = stored(12 + sub_block / 4) >> (sub_block / 2 % 2 * 16 + sub_block % 2 * 6);
    return bits_as<Shorts>((own << 1 & 14) | (own << 14 & 14 << 16) | 0x10001);
  }
};

template <>
struct Block<Format::iq1_s> : Iq1Block<Format::iq1_s, 3, 1> {
  NUMADECK_INLINE Words word(int k) const { return moved(k, 15); }
  NUMADECK_INLINE Floats scale(int) const {
    return half(0) * (2 * field(more(), 12, 3) + 1) * 0.125f;
  }
};

}  // namespace
}  // namespace numadeck
