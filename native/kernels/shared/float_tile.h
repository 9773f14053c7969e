// The float product behind plain weights and both halves of attention.
#pragma once

#include "kernels/shared/math.h"

namespace numadeck {
namespace {

// A matrix whose vector n of row k lies at data + k * row_step + n * vector_step.
struct VectorGrid {
  const uint8_t* data;
  size_t row_step;
  size_t vector_step;
  ptrdiff_t prefetch;  // How far from each load to prefetch.
};

// out[r][at + n * kLanes] = sum of factors[r][k] * grid(k, n), over k from `first` to `last`.
template <Format kFormat, int kRows, int kVectors>
__attribute__((noinline)) void float_tile(const VectorGrid& grid, const float* const* factors,
                                          int first, int last, float* const* out, int at) {
  Floats sums[kRows][kVectors] = {};
  const float* rows[kRows];
  NUMADECK_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = factors[r];
  const uint8_t* data = grid.data + first * grid.row_step;
  for (ptrdiff_t k = first; k < last; ++k, data += grid.row_step) {
    Floats columns[kVectors];
    NUMADECK_UNROLL
    for (int n = 0; n < kVectors; ++n) {
      columns[n] = load_plain<kFormat>(data + n * grid.vector_step);
      __builtin_prefetch(data + n * grid.vector_step + grid.prefetch);
    }
    NUMADECK_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats factor = splat(rows[r][k]);
      NUMADECK_UNROLL
      for (int n = 0; n < kVectors; ++n) sums[r][n] = multiply_add(factor, columns[n], sums[r][n]);
    }
  }
  NUMADECK_UNROLL
  for (int r = 0; r < kRows; ++r) {
    NUMADECK_UNROLL
    for (int n = 0; n < kVectors; ++n) store(out[r] + at + n * kLanes, sums[r][n]);
  }
}

// The same for up to kFloatTokens rows and vectors [first_vector, last_vector).
template <Format kFormat>
void float_product(VectorGrid grid, int first_vector, int last_vector, const float* const* factors,
                   int rows, int first, int last, float* const* out) {
  with_count<kFloatTokens>(rows, [&]<int kRows>() {
    int vector = first_vector;
    grid.data += vector * grid.vector_step;
    const auto cover = [&]<int kVectors>() {
      for (; vector + kVectors <= last_vector; vector += kVectors) {
        float_tile<kFormat, kRows, kVectors>(grid, factors, first, last, out, vector * kLanes);
        grid.data += kVectors * grid.vector_step;
      }
    };
    if constexpr (kRows * 4 <= kFloatSums) cover.template operator()<4>();
    cover.template operator()<2>();
    cover.template operator()<1>();
  });
}

}  // namespace
}  // namespace numadeck
