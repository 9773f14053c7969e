// Weights times activations. Decoding and prefill share `add_block`, so both round alike.
#pragma once

#include "kernels/shared/decode.h"
#include "kernels/shared/float_tile.h"
#include "kernels/shared/folded_blocks.h"
#include "kernels/shared/recipe.h"

namespace numadeck {
namespace {

constexpr size_t kPrefetchBytes = 8192;  // The lead, for each stream.
// Up to here a product waits for memory, not arithmetic, and takes one panel at a time.
constexpr int kStreamingTokens = kQuantizedTokens / 2 + 1;

// Asks for the next kBytes of weights, which are used in order. Each window of memory is fetched as
// kStreams parts side by side. Zen 3 decodes up to 11% faster with two; Zen 5 is tuned with one.
template <size_t kStreams, int kBytes>
NUMADECK_INLINE void prefetch_ahead(const Panels& matrix, const uint8_t* in_use) {
  constexpr size_t kPart = 2 * kPrefetchBytes, kWindow = kStreams * kPart;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(in_use) + kStreams * kPrefetchBytes;
  const uintptr_t first = ahead - ahead % kWindow + ahead % kWindow / kStreams;
  NUMADECK_UNROLL
  for (size_t stream = 0; stream < kStreams; ++stream) {
    uintptr_t at = first + stream * kPart;
    at += at >= matrix.end ? matrix.jump : 0;
    NUMADECK_UNROLL
    for (size_t line = 0; line < kBytes / kStreams; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(at + line));
    }
  }
}

// Exact integer dot products of one part of a block, for every token and panel of a tile.
template <class R, class Source, int kPanels, int kTokens>
NUMADECK_INLINE void integer_dots(const Source (&weights)[kPanels],
                                  const ActivationBlock* const (&inputs)[kTokens], int part,
                                  Ints (&dots)[kTokens][kPanels]) {
  constexpr int kWords = 8 / R::kParts;
#ifdef NUMADECK_HAS_PAIRED_DOTS
  if constexpr (kTokens % 2 == 0) return paired_dots<R>(weights, inputs, part, dots);
#endif
  NUMADECK_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) dots[t][p] = R::Dot::begin(R::start(*inputs[t]));
  }
  NUMADECK_UNROLL
  for (int step = 0; step < kWords; ++step) {
    // Words k and k + 4 come from the same bytes in 4-bit formats.
    const int k = R::kParts == 1 ? step / 2 + step % 2 * 4 : part * kWords + step;
    Words words[kPanels];
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) words[p] = weights[p].word(k);
    NUMADECK_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Ints four = splat(load<int32_t>(inputs[t]->values + 4 * k));
      NUMADECK_UNROLL
      for (int p = 0; p < kPanels; ++p) dots[t][p] = R::Dot::add(dots[t][p], words[p], four);
    }
  }
  NUMADECK_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) dots[t][p] = R::Dot::end(dots[t][p], R::start(*inputs[t]));
  }
}

template <class R, class Source, int kPanels, int kTokens>
NUMADECK_INLINE void add_parts(const Source (&weights)[kPanels],
                               const ActivationBlock* const (&inputs)[kTokens],
                               Floats (&sums)[kTokens][kPanels]) {
  constexpr int kOffsets = R::kOffsets / R::kParts;  // In each part.
  NUMADECK_UNROLL
  for (int part = 0; part < R::kParts; ++part) {
    Ints dots[kTokens][kPanels];
    integer_dots<R>(weights, inputs, part, dots);
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      const Floats scale = weights[p].scale(part);
      Floats corrections[2] = {};
      if constexpr (kOffsets > 0) corrections[0] = weights[p].correction(part);
      if constexpr (kOffsets > 1) corrections[1] = weights[p].correction(1);
      NUMADECK_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        Floats product = to_floats(dots[t][p]) * scale;
        NUMADECK_UNROLL
        for (int i = 0; i < kOffsets; ++i) {
          product = multiply_add(corrections[i], R::total(*inputs[t], part + i), product);
        }
        sums[t][p] = multiply_add(product, splat(inputs[t]->scale), sums[t][p]);
      }
    }
  }
}

// `Short` is NibbleDot, whose 16-bit sums only some instruction sets have.
template <class R, class Short, class Source, int kPanels, int kTokens>
NUMADECK_INLINE void add_factored(const Source (&weights)[kPanels],
                                  const ActivationBlock* const (&inputs)[kTokens],
                                  Floats (&sums)[kTokens][kPanels]) {
  constexpr int kAtOnce = R::Dot::kWordsAtOnce;
  Ints dots[kTokens][kPanels] = {}, pending[kTokens][kPanels] = {};
  NUMADECK_UNROLL
  for (int k = 0; k < 8; ++k) {
    Words words[kPanels];
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) words[p] = weights[p].word(k);
    NUMADECK_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Ints four = splat(load<int32_t>(inputs[t]->values + 4 * k));
      NUMADECK_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        pending[t][p] =
            k % kAtOnce ? Short::add(pending[t][p], words[p], four) : Short::first(words[p], four);
        if ((k + 1) % kAtOnce) continue;
        dots[t][p] = Short::add_times(dots[t][p], pending[t][p], weights[p].factor(k / 4));
      }
    }
  }
  NUMADECK_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    const Ints halves = splat(inputs[t]->half_sums);
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      const Ints of_sums = Short::times(halves, weights[p].sum_factors());
      Floats product =
          to_floats(R::kHasOffset ? dots[t][p] : dots[t][p] + of_sums) * weights[p].unit();
      if constexpr (R::kHasOffset) {
        product = multiply_add(to_floats(of_sums), weights[p].offset_unit(), product);
      }
      sums[t][p] = multiply_add(product, splat(inputs[t]->scale), sums[t][p]);
    }
  }
}

template <class R, class Source, int kPanels, int kTokens>
NUMADECK_INLINE void add_block(const Source (&weights)[kPanels], const void* const* tokens,
                               size_t block, Floats (&sums)[kTokens][kPanels]) {
  const ActivationBlock* inputs[kTokens];
  NUMADECK_UNROLL
  for (int t = 0; t < kTokens; ++t)
    inputs[t] = static_cast<const ActivationBlock*>(tokens[t]) + block;
  if constexpr (R::kIsFactored) {
    add_factored<R, NibbleDot>(weights, inputs, sums);
  } else {
    add_parts<R>(weights, inputs, sums);
  }
}

// One tile, straight from memory.
template <Format kFormat, int kPanels, int kTokens>
__attribute__((noinline)) void packed_tile(const Panels matrix, int row, const void* const* tokens,
                                           float* out, size_t stride) {
  using B = Multiplied<kFormat>;
  static_assert(kPanels == 1 || B::kEntries == 0);
  constexpr int kStep = kPanels * B::kPanelBytes / B::kSubBlocks;
  // The smallest formats wait for instructions, not memory, and so prefetch less often.
  constexpr int kStepsAtOnce = B::kSubBlocks == 8 && B::kLayout.bytes < 128 ? 4 : 1;
  const unsigned blocks = (matrix.columns + kBlock - 1) / kBlock;
  Packed<B> last;
  last.point_at(matrix, row + (kPanels - 1) * kLanes, 0, 0);
  EntryList<B> list;
  Floats sums[kTokens][kPanels] = {};
  const auto add = [&](unsigned group, unsigned sub_block) __attribute__((always_inline)) {
    const size_t block = size_t{group} * B::kSubBlocks + sub_block;
    Packed<B> weights[kPanels];
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p)
      weights[p].point_at(matrix, row + p * kLanes, group, sub_block);
    list.serve(weights[0]);
    if (sub_block % kStepsAtOnce == 0) {
      prefetch_ahead<kPanels == 1 ? kPrefetchStreams : 1, kStepsAtOnce * kStep>(
          matrix, last.data + block * kStep);
    }
    if constexpr (kFormat == Format::q8align) {
      __builtin_prefetch(weights[kPanels - 1].scales + kPrefetchBytes / kBlock);
    }
    add_block<RecipeOf<B>>(weights, tokens, block, sums);
  };
  unsigned block = 0;
  // Unpacking is most of the work in the larger blocks. Unrolled, their shifts are constants.
  if constexpr (B::kSubBlocks > 1 && kTokens == 1) {
    for (unsigned group = 0; group < blocks / B::kSubBlocks; ++group, block += B::kSubBlocks) {
      if constexpr (B::kEntries == 0) {
        NUMADECK_UNROLL
        for (unsigned within = 0; within < B::kSubBlocks; ++within) add(group, within);
      } else {
        _Pragma("GCC unroll 1")  // Eight copies of the look-ups outgrow the decoded-code cache.
            for (unsigned within = 0; within < B::kSubBlocks; ++within) add(group, within);
      }
    }
  }
  for (; block < blocks; ++block) add(block / B::kSubBlocks, block % B::kSubBlocks);
  NUMADECK_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) store(out + t * stride + row + p * kLanes, sums[t][p]);
  }
}

// Every tile of up to kMostTokens unpacks for itself.
template <Format kFormat, int kMostTokens>
void multiply_packed(const Panels& matrix, int rows, const void* const* inputs, int tokens,
                     float* out, size_t stride) {
  for (int token = 0; token < tokens; token += kMostTokens) {
    with_count<kMostTokens>(tokens - token, [&]<int kTokens>() {
      int row = 0;
      const auto cover = [&]<int kPanels>() {
        for (; row + kPanels * kLanes <= rows; row += kPanels * kLanes) {
          packed_tile<kFormat, kPanels, kTokens>(matrix, row, inputs + token, out + token * stride,
                                                 stride);
        }
      };
      constexpr int kWidest = kTokens <= kStreamingTokens ? 1 : kQuantizedPanels;
      cover.template operator()<kWidest>();
      if constexpr (kWidest * kLanes > kRowTile) cover.template operator()<1>();
    });
  }
}

// Some blocks of some panels, unpacked into the first cache for all tokens.
template <class R, int kPanels>
struct Strip {
  static constexpr unsigned kBlocks = 16;
  Unpacked<R> blocks[kBlocks][kPanels];
  unsigned first, count;

  template <Format kFormat>
  __attribute__((noinline)) void fill(const Panels matrix, int row) {
    using B = Multiplied<kFormat>;
    Packed<B> block;
    EntryList<B> list;
    for (int p = 0; p < kPanels; ++p) {
      for (unsigned at = first, end = first + count, start = first; at < end; ++at) {
        block.point_at(matrix, row + p * kLanes, at / B::kSubBlocks, at % B::kSubBlocks);
        list.serve(block);
        blocks[at - start][p].fill(block);
      }
    }
  }

  // Goes on from the sums in `out`, unless this is the first strip. With each block it prefetches
  // `step` bytes from `ahead` on.
  template <int kTokens>
  __attribute__((noinline)) void multiply(const void* const* tokens, float* out, size_t stride,
                                          const uint8_t* ahead, size_t step) const {
    Floats sums[kTokens][kPanels];
    const auto place = [&](int i) { return out + i / kPanels * stride + i % kPanels * kLanes; };
    NUMADECK_UNROLL
    for (int i = 0; i < kTokens * kPanels; ++i)
      sums[i / kPanels][i % kPanels] = first ? load(place(i)) : Floats{};
    for (size_t at = 0; at < count; ++at, ahead += step) {
      for (size_t line = 0; line < step; line += 64) __builtin_prefetch(ahead + line);
      add_block<R>(blocks[at], tokens, first + at, sums);
    }
    NUMADECK_UNROLL
    for (int i = 0; i < kTokens * kPanels; ++i) store(place(i), sums[i / kPanels][i % kPanels]);
  }
};

// Returns the row at which it stopped, for want of kPanels whole panels.
template <Format kFormat, int kPanels>
int multiply_unpacked(const Panels& matrix, int row, int rows, const void* const* inputs,
                      int tokens, float* out, size_t stride) {
  using B = Multiplied<kFormat>;
  constexpr size_t kStep = kPanels * B::kPanelBytes / B::kSubBlocks;
  const unsigned blocks = (matrix.columns + kBlock - 1) / kBlock;
  Strip<RecipeOf<B>, kPanels> strip;
  for (; row + kPanels * kLanes <= rows; row += kPanels * kLanes) {
    B next;
    next.point_at(matrix, row + kPanels * kLanes, 0, 0);
    for (strip.first = 0; strip.first < blocks; strip.first += strip.kBlocks) {
      strip.count = smaller(strip.kBlocks, blocks - strip.first);
      strip.template fill<kFormat>(matrix, row);
      for (int token = 0; token < tokens; token += kQuantizedTokens) {
        with_count<kQuantizedTokens>(tokens - token, [&]<int kTokens>() {
          strip.template multiply<kTokens>(inputs + token, out + token * stride + row, stride,
                                           next.data + strip.first * kStep, token ? 0 : kStep);
        });
      }
    }
  }
  return row;
}

template <Format kFormat>
void multiply_quantized(const Panels& matrix, int rows, const void* const* inputs, int tokens,
                        float* out, size_t stride) {
  using B = Multiplied<kFormat>;
  // Nibbles or bytes, with one scale: unpacking them again costs next to nothing.
  if constexpr (B::kSubBlocks == 1 && B::kLayout.words != 5) {
    multiply_packed<kFormat, kQuantizedTokens>(matrix, rows, inputs, tokens, out, stride);
  } else if (constexpr int kFew = B::kEntries ? 1 : kStreamingTokens; tokens <= kFew) {
    multiply_packed<kFormat, kFew>(matrix, rows, inputs, tokens, out, stride);
  } else {
    const int row =
        multiply_unpacked<kFormat, kQuantizedPanels>(matrix, 0, rows, inputs, tokens, out, stride);
    if constexpr (kQuantizedPanels * kLanes > kRowTile) {
      multiply_unpacked<kFormat, 1>(matrix, row, rows, inputs, tokens, out, stride);
    }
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
