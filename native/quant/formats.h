// Weight formats, and how their rows are interleaved in memory.
//
// A panel holds as many rows as the CPU's vectors have lanes. Each block of a panel is the rows'
// blocks transposed: any leading byte, then every 16-bit field, then every 32-bit word, each as one
// vector. So one load gives a kernel the same four weights of every row.
#pragma once

#include <cstddef>
#include <cstdint>

namespace numadeck {

// In the order of `kLayouts`.
enum class Format {
  fp32,
  fp16,
  bf16,
  q8_0,
  q8align,
  q6_k,
  q5_k,
  q5_0,
  q5_1,
  q4_0,
  q4_1,
  q4_k,
  iq4_nl,
  iq4_xs,
  mxfp4,
  nvfp4,
  q3_k,
  q2_k,
  iq3_s,
  iq3_xxs,
  iq2_s,
  iq2_xs,
  iq2_xxs,
  iq1_m,
  iq1_s
};

inline constexpr int kRowTile = 16;  // Rows are divided in these units: whole panels on any CPU.
inline constexpr int kBlock = 32;    // Values that share an activation scale.

// One block of one row, as GGUF stores it. q8align is 32 int8, then an fp32 scale.
struct BlockLayout {
  const char* name;
  int values;
  int bytes;
  int halves_at, halves;
  int words_at, words;
  bool is_encodable = false;  // The others are only ever copied from a quantized source.
  int codebook = 0;           // The entries of a table that its blocks point into.
  int leading_bytes = 0;      // 1 for a power of two as the scale.
};

// What headers define for kernels is static: a shared copy might be the one compiled for an
// instruction set that the CPU lacks.
// clang-format off
static constexpr BlockLayout kLayouts[] = {
    {"fp32",    1,   4,   0,   0, 0, 1,  true},
    {"fp16",    1,   2,   0,   1, 0, 0,  true},
    {"bf16",    1,   2,   0,   1, 0, 0,  true},
    {"q8_0",    32,  34,  0,   1, 2, 8,  true},
    {"q8align", 32,  36,  0,   0, 0, 8,  true},
    {"q6_k",    256, 210, 208, 1, 0, 52, true},
    {"q5_k",    256, 176, 0,   2, 4, 43, true},
    {"q5_0",    32,  22,  0,   1, 2, 5,  true},
    {"q5_1",    32,  24,  0,   2, 4, 5},
    {"q4_0",    32,  18,  0,   1, 2, 4,  true},
    {"q4_1",    32,  20,  0,   2, 4, 4},
    {"q4_k",    256, 144, 0,   2, 4, 35, true},
    {"iq4_nl",  32,  18,  0,   1, 2, 4,  true},
    {"iq4_xs",  256, 136, 0,   2, 4, 33, true},
    {"mxfp4",   32,  17,  0,   0, 1, 4,  true,  0, 1},
    {"nvfp4",   64,  36,  0,   0, 0, 9},
    {"q3_k",    256, 110, 108, 1, 0, 27, true},
    {"q2_k",    256, 84,  80,  2, 0, 20},
    {"iq3_s",   256, 110, 0,   1, 2, 27, false, 512},
    {"iq3_xxs", 256, 98,  0,   1, 2, 24, false, 256},
    {"iq2_s",   256, 82,  0,   1, 2, 20, false, 1024},
    {"iq2_xs",  256, 74,  0,   1, 2, 18, false, 512},
    {"iq2_xxs", 256, 66,  0,   1, 2, 16, false, 256},
    {"iq1_m",   256, 56,  0,   0, 0, 14, false, 2048},
    {"iq1_s",   256, 50,  0,   1, 2, 12, false, 2048},
};
// clang-format on
inline constexpr int kFormatCount = sizeof kLayouts / sizeof kLayouts[0];

static constexpr BlockLayout block_layout(Format format) {
  return kLayouts[static_cast<int>(format)];
}

static constexpr bool is_quantized(Format format) { return block_layout(format).values > 1; }
static constexpr bool is_encodable(Format format) { return block_layout(format).is_encodable; }
// Whether its scales can be searched for, and its values rounded apart from that.
static constexpr bool is_searched(Format format) {
  return is_encodable(format) && is_quantized(format) && format != Format::q8_0 &&
         format != Format::q8align;
}

static constexpr size_t row_blocks(Format format, int columns) {
  const size_t values = block_layout(format).values;
  return (columns + values - 1) / values;
}

static constexpr size_t row_bytes(Format format, int columns) {
  return row_blocks(format, columns) * block_layout(format).bytes;
}

// Bytes of a row inside the panels, which for q8align leaves out the scales.
static constexpr size_t panel_row_bytes(Format format, int columns) {
  const BlockLayout layout = block_layout(format);
  return row_blocks(format, columns) *
         (layout.leading_bytes + 2 * layout.halves + 4 * layout.words);
}

// Calls a template lambda with `format` as its argument.
template <int kIndex = 0, class Action>
static void with_format(Format format, Action&& action) {
  if (format == Format{kIndex}) return action.template operator()<Format{kIndex}>();
  if constexpr (kIndex + 1 < kFormatCount) with_format<kIndex + 1>(format, action);
}

// The bits that a codebook's entry uses. Moved down by `fold`, its upper half fits between those of
// the lower.
struct RankBits {
  uint32_t mask;
  int fold;
};

static constexpr RankBits rank_bits(Format format) {
  const bool has_four = format == Format::iq3_s || format == Format::iq3_xxs;
  return has_four ? RankBits{0x07070707, 12} : RankBits{0x33333333, 14};
}

// Consecutive panels, starting at a multiple of kRowTile.
struct Panels {
  Format format;
  int columns;
  uint8_t* data;
  float* scales;  // q8align's second plane: [panel][block][lane].
  // An entry has four values in its low nibbles, and in 8-value tables four more in the high ones.
  // Each is the rank of a magnitude. All entries then follow again, folded into 16 bits.
  const uint32_t* codebook = nullptr;
  // Where reading will leave off, and how far it then jumps: prefetching follows it there.
  uintptr_t end = UINTPTR_MAX, jump = 0;
};

// 32 activations, with the sums that remove each format's offset from an integer dot product.
struct ActivationBlock {
  int8_t values[kBlock];
  float scale;
  int32_t minus_8_sum;
  union {
    int32_t minus_128_sum;
    int32_t short_starts;  // In its place, for an instruction set that sums in 16 bits.
  };
  union {
    float minus_8_first_half;
    int32_t half_sums;  // Likewise: the sums of both halves, in 16 bits each.
  };
};

}  // namespace numadeck
