// Weight formats, and how their rows are interleaved in memory.
//
// A panel holds as many rows as the CPU's vectors have lanes. Each block of a panel is the rows'
// blocks transposed: any leading byte, then every 16-bit field, then every 32-bit word, each as one
// vector. So one load gives a kernel the same four weights of every row.
#pragma once

#include <cstddef>
#include <cstdint>

namespace numadeck {

enum class Format { fp32, fp16, bf16, q8_0, q8align, q4_0, q4_1, q4_k, q6_k, mxfp4 };

inline constexpr int kRowTile = 16;  // Rows are divided in these units: whole panels on any CPU.
inline constexpr int kBlock = 32;    // Values that share an activation scale.

// One block of one row, as GGUF stores it. q8align is 32 int8, then an fp32 scale.
struct BlockLayout {
  int values;
  int bytes;
  int halves_at, halves;
  int words_at, words;
  int leading_bytes = 0;  // 1 for a power of two as the scale.
};

// The functions in headers that kernels include are static: a shared copy might be the one
// compiled for an instruction set that the CPU lacks.
static constexpr BlockLayout block_layout(Format format) {
  switch (format) {
    case Format::fp32:
      return {1, 4, 0, 0, 0, 1};
    case Format::fp16:
    case Format::bf16:
      return {1, 2, 0, 1, 0, 0};
    case Format::q8_0:
      return {32, 34, 0, 1, 2, 8};
    case Format::q8align:
      return {32, 36, 0, 0, 0, 8};
    case Format::q4_0:
      return {32, 18, 0, 1, 2, 4};
    case Format::q4_1:
      return {32, 20, 0, 2, 4, 4};
    case Format::q4_k:
      return {256, 144, 0, 2, 4, 35};
    case Format::q6_k:
      return {256, 210, 208, 1, 0, 52};
    case Format::mxfp4:
      return {32, 17, 0, 0, 1, 4, 1};
  }
  return {};
}

static constexpr bool is_quantized(Format format) { return block_layout(format).values > 1; }

// The others are only ever copied from a quantized source.
static constexpr bool is_encodable(Format format) {
  return format != Format::q4_1 && format != Format::mxfp4 && block_layout(format).values <= kBlock;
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
template <class Action>
static void with_format(Format format, Action&& action) {
  switch (format) {
    case Format::fp32:
      return action.template operator()<Format::fp32>();
    case Format::fp16:
      return action.template operator()<Format::fp16>();
    case Format::bf16:
      return action.template operator()<Format::bf16>();
    case Format::q8_0:
      return action.template operator()<Format::q8_0>();
    case Format::q8align:
      return action.template operator()<Format::q8align>();
    case Format::q4_0:
      return action.template operator()<Format::q4_0>();
    case Format::q4_1:
      return action.template operator()<Format::q4_1>();
    case Format::q4_k:
      return action.template operator()<Format::q4_k>();
    case Format::q6_k:
      return action.template operator()<Format::q6_k>();
    case Format::mxfp4:
      return action.template operator()<Format::mxfp4>();
  }
}

// Consecutive panels, starting at a multiple of kRowTile.
struct Panels {
  Format format;
  int columns;
  uint8_t* data;
  float* scales;  // q8align's second plane: [panel][block][lane].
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
  int32_t minus_32_first_half;
};

}  // namespace numadeck
