// Weights times activations. One tile shape serves decoding and prefill, so both round alike.
#pragma once

#include "kernels/shared/blocks.h"
#include "kernels/shared/float_tile.h"

namespace numadeck {
namespace {

constexpr size_t kPrefetchBytes = 8192;  // The lead, for each stream.
// Up to here a product waits for memory, not arithmetic, and takes one panel at a time.
constexpr int kStreamingTokens = kQuantizedTokens / 2 + 1;

// Asks for the next kBytes of weights, which are used in order. Each window of memory is fetched as
// kStreams parts side by side. Zen 3 decodes up to 11% faster with two; Zen 5 is tuned with one.
template <size_t kStreams, int kBytes>
NUMADECK_INLINE void prefetch_ahead(const uint8_t* in_use) {
  constexpr size_t kPart = 2 * kPrefetchBytes, kWindow = kStreams * kPart;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(in_use) + kStreams * kPrefetchBytes;
  const uintptr_t first = ahead - ahead % kWindow + ahead % kWindow / kStreams;
  NUMADECK_UNROLL
  for (size_t stream = 0; stream < kStreams; ++stream) {
    NUMADECK_UNROLL
    for (size_t line = 0; line < kBytes / kStreams; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(first + stream * kPart + line));
    }
  }
}

// Exact integer dot products of one part of a block, for every token and panel of a tile.
template <class B, int kPanels, int kTokens>
NUMADECK_INLINE void integer_dots(const B (&weights)[kPanels],
                                  const ActivationBlock* const (&inputs)[kTokens], int part,
                                  Ints (&dots)[kTokens][kPanels]) {
  constexpr int kWords = 8 / B::kParts;
#ifdef NUMADECK_HAS_PAIRED_DOTS
  if constexpr (kTokens % 2 == 0) return paired_dots(weights, inputs, part, dots);
#endif
  NUMADECK_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) dots[t][p] = B::Dot::begin(B::start(*inputs[t], part));
  }
  NUMADECK_UNROLL
  for (int step = 0; step < kWords; ++step) {
    // Words k and k + 4 come from the same bytes in 4-bit formats.
    const int k = B::kParts == 1 ? step / 2 + step % 2 * 4 : part * kWords + step;
    Words words[kPanels];
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) words[p] = weights[p].word(k);
    NUMADECK_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Ints four = splat(load<int32_t>(inputs[t]->values + 4 * k));
      NUMADECK_UNROLL
      for (int p = 0; p < kPanels; ++p) dots[t][p] = B::Dot::add(dots[t][p], words[p], four);
    }
  }
  NUMADECK_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      dots[t][p] = B::Dot::end(dots[t][p], B::start(*inputs[t], part));
    }
  }
}

template <Format kFormat, int kPanels, int kTokens>
__attribute__((noinline)) void quantized_tile(const Panels& matrix, int first_row,
                                              const void* const* tokens, float* out,
                                              size_t stride) {
  using B = Block<kFormat>;
  const size_t panel_bytes = kLanes * panel_row_bytes(kFormat, matrix.columns);
  const unsigned blocks = (matrix.columns + kBlock - 1) / kBlock;
  const uint8_t* data = matrix.data + first_row / kLanes * panel_bytes;
  const float* scales =
      kFormat == Format::q8align ? matrix.scales + size_t{blocks} * first_row : nullptr;
  constexpr int kStep = kPanels * B::kPanelBytes / B::kSubBlocks;
  const uint8_t* last_panel = data + (kPanels - 1) * panel_bytes;

  Floats sums[kTokens][kPanels] = {};
  const auto add_block = [&](unsigned group, unsigned sub_block) __attribute__((always_inline)) {
    const size_t block = size_t{group} * B::kSubBlocks + sub_block;
    const ActivationBlock* inputs[kTokens];
    NUMADECK_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      inputs[t] = static_cast<const ActivationBlock*>(tokens[t]) + block;
    }
    B weights[kPanels];
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      weights[p].point_at(data + p * panel_bytes, scales ? scales + p * blocks * kLanes : nullptr,
                          group, sub_block);
    }
    prefetch_ahead<kPanels == 1 ? kPrefetchStreams : 1, kStep>(last_panel + block * kStep);
    if constexpr (kFormat == Format::q8align) {
      __builtin_prefetch(weights[kPanels - 1].scales + kPrefetchBytes / kBlock);
    }
    NUMADECK_UNROLL
    for (int part = 0; part < B::kParts; ++part) {
      Ints dots[kTokens][kPanels];
      integer_dots(weights, inputs, part, dots);
      NUMADECK_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        const Floats scale = weights[p].scale(part);
        Floats offset{};
        if constexpr (B::kHasOffset) offset = weights[p].offset() * -0.125f;
        NUMADECK_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          Floats product = to_floats(dots[t][p]) * scale;
          if constexpr (B::kHasOffset) {
            product = multiply_add(offset, to_floats(splat(inputs[t]->minus_8_sum)), product);
          }
          sums[t][p] = multiply_add(product, splat(inputs[t]->scale), sums[t][p]);
        }
      }
    }
  };
  unsigned block = 0;
  // With few tokens, a K format's unpacking is most of the work. Unrolled, its shifts are
  // constants.
  if constexpr (B::kSubBlocks > 1 && kTokens == 1) {
    for (unsigned group = 0; group < blocks / B::kSubBlocks; ++group, block += B::kSubBlocks) {
      NUMADECK_UNROLL
      for (unsigned sub_block = 0; sub_block < B::kSubBlocks; ++sub_block)
        add_block(group, sub_block);
    }
  }
  for (; block < blocks; ++block) add_block(block / B::kSubBlocks, block % B::kSubBlocks);
  NUMADECK_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) store(out + t * stride + first_row + p * kLanes, sums[t][p]);
  }
}

template <Format kFormat>
void multiply_quantized(const Panels& matrix, int rows, const void* const* inputs, int tokens,
                        float* out, size_t stride) {
  for (int token = 0; token < tokens; token += kQuantizedTokens) {
    with_count<kQuantizedTokens>(tokens - token, [&]<int kTokens>() {
      int row = 0;
      const auto cover = [&]<int kPanels>() {
        for (; row + kPanels * kLanes <= rows; row += kPanels * kLanes) {
          quantized_tile<kFormat, kPanels, kTokens>(matrix, row, inputs + token,
                                                    out + token * stride, stride);
        }
      };
      constexpr int kWidest = kTokens <= kStreamingTokens ? 1 : kQuantizedPanels;
      cover.template operator()<kWidest>();
      if constexpr (kWidest * kLanes > kRowTile) cover.template operator()<1>();
    });
  }
}

template <Format kFormat>
void multiply_plain(const Panels& matrix, int rows, int first, int last, const void* const* inputs,
                    int tokens, float* out, size_t stride) {
  // Four panels are read at once. Short ones prefetch the next four, long ones themselves.
  const size_t panel_bytes = kLanes * row_bytes(kFormat, matrix.columns);
  const VectorGrid grid{
      matrix.data, kLanes * row_bytes(kFormat, 1), panel_bytes,
      static_cast<ptrdiff_t>(panel_bytes <= 4 * kPrefetchBytes ? 4 * panel_bytes
                                                               : kPrefetchBytes / 4)};
  for (int token = 0; token < tokens; token += kFloatTokens) {
    const int count = smaller(kFloatTokens, tokens - token);
    const float* factors[kFloatTokens];
    float* targets[kFloatTokens];
    for (int t = 0; t < count; ++t) {
      factors[t] = static_cast<const float*>(inputs[token + t]);
      targets[t] = out + (token + t) * stride;
    }
    float_product<kFormat>(grid, 0, rows / kLanes, factors, count, first, last, targets);
  }
}

void multiply(const Panels& matrix, int rows, const void* const* inputs, int tokens, float* out,
              size_t stride) {
  with_format(matrix.format, [&]<Format kFormat>() {
    if constexpr (is_quantized(kFormat)) {
      multiply_quantized<kFormat>(matrix, rows, inputs, tokens, out, stride);
    } else {
      multiply_plain<kFormat>(matrix, rows, 0, matrix.columns, inputs, tokens, out, stride);
    }
  });
}

void multiply_columns(const Panels& matrix, int rows, int first, int last,
                      const void* const* inputs, int tokens, float* out, size_t stride) {
  with_format(matrix.format, [&]<Format kFormat>() {
    if constexpr (!is_quantized(kFormat)) {
      multiply_plain<kFormat>(matrix, rows, first, last, inputs, tokens, out, stride);
    }
  });
}

}  // namespace
}  // namespace numadeck
