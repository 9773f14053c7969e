// One row of a matrix as floats.
#pragma once

#include "kernels/shared/codebook_blocks.h"
#include "kernels/shared/super_blocks.h"

namespace numadeck {
namespace {

template <Format kFormat>
void decode_lane(const Panels& matrix, size_t row, int lane, float* values) {
  if constexpr (!is_quantized(kFormat)) {
    const uint8_t* panel = matrix.data + row * row_bytes(kFormat, matrix.columns);
    for (int i = 0; i < matrix.columns; ++i) {
      values[i] = load_plain<kFormat>(panel + i * kLanes * row_bytes(kFormat, 1))[lane];
    }
  } else {
    using B = Block<kFormat>;
    constexpr bool kSigned = B::kTop == 255 && B::kZero == 0;
    B block{};
    EntryList<B> list;
    for (int first = 0; first < matrix.columns; first += 4) {
      if (first % kBlock == 0) {
        block.point_at(matrix, row, first / B::kLayout.values, first / kBlock % B::kSubBlocks);
        list.serve(block);
      }
      const int k = first % kBlock / 4, part = k * B::kParts / 8;
      const uint32_t word = block.word(k)[lane];
      const float scale = scale_of(block, part)[lane];
      for (int i = 0; i < smaller(4, matrix.columns - first); ++i) {
        const uint8_t byte = static_cast<uint8_t>(word >> (8 * i));
        const int level = kSigned ? static_cast<int8_t>(byte) : byte - B::kZero;
        values[first + i] = scale * static_cast<float>(level);
        if constexpr (B::kHasOffset) values[first + i] += offset_of(block, part)[lane];
      }
    }
  }
}

void decode_row(const Panels& weights, int row, float* values) {
  with_format(weights.format, [&]<Format kFormat>() {
    decode_lane<kFormat>(weights, row / kLanes * kLanes, row % kLanes, values);
  });
}

}  // namespace
}  // namespace numadeck
