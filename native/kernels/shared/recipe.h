// How a format's bytes are multiplied. Formats with the same recipe share their tile kernels.
#pragma once

#include "kernels/shared/blocks.h"

namespace numadeck {
namespace {

// An instruction set without a four-byte dot product is quicker the narrower the bytes are.
#ifdef NUMADECK_HAS_SHORT_SUMS
constexpr bool kHasShortSums = true;
#else
constexpr bool kHasShortSums = false;
using NibbleDot = Int8Dot;
using FiveBitDot = Int8Dot;
using SevenBitDot = Int8Dot;
#endif

// The integer sums are of bytes less kRemoved. What is left of a format's zero joins its offset.
template <class Sums, int kRuns, int kRemovedZero, int kOffsetRuns>
struct Recipe {
  using Dot = Sums;
  static constexpr int kParts = kRuns, kRemoved = kRemovedZero, kOffsets = kOffsetRuns;
  static constexpr bool kHasOffset = kOffsets > 0, kIsFactored = false;

  NUMADECK_INLINE static int32_t start(const ActivationBlock& input) {
    return kRemoved == 8     ? input.minus_8_sum
           : kRemoved == 16  ? input.short_starts
           : kRemoved == 128 ? input.minus_128_sum
                             : 0;
  }
  // -8 times the sum of the inputs that one offset covers.
  NUMADECK_INLINE static Floats total(const ActivationBlock& input, int run) {
    const Floats whole = to_floats(splat(input.minus_8_sum));
    if (kOffsets == 1) return whole;
    const Floats first = kHasShortSums
                             ? to_floats(splat(-8 * static_cast<int16_t>(input.half_sums)))
                             : splat(input.minus_8_first_half);
    return run == 0 ? first : whole - first;
  }
};

// Widening 16-bit sums is a multiplication anyway, so the parts' factors come free with it, and
// only one sum of each block becomes a float.
template <class Sums, bool kWithOffsets>
struct FactoredRecipe : Recipe<Sums, 2, 0, 2 * kWithOffsets> {
  static constexpr bool kIsFactored = true;
};

template <class B>
auto choose_recipe() {
  const auto with = []<class Dot, int kRemoved>() {
    constexpr bool kHasOffset = B::kHasOffset || B::kZero != kRemoved;
    return Recipe<Dot, B::kParts, kRemoved, kHasOffset * B::kOffsetParts>{};
  };
  if constexpr (kHasShortSums && Factored<B> && B::kTop > 32) {
    return FactoredRecipe<SevenBitDot, B::kHasOffset>{};
  } else if constexpr (kHasShortSums && Factored<B>) {
    return FactoredRecipe<NibbleDot, B::kHasOffset>{};
  } else if constexpr (B::kTop == 255) {
    return with.template operator()<Int8Dot, B::kZero>();
  } else if constexpr (B::kTop > 32) {
    return with.template operator()<SevenBitDot, 0>();
  } else if constexpr (B::kTop > 15 && B::kParts == 1) {
    return with.template operator()<FiveBitDot, kHasShortSums ? 16 : 0>();
  } else {
    return with.template operator()<NibbleDot, B::kZero == 8 ? 8 : 0>();
  }
}

template <class B>
using RecipeOf = decltype(choose_recipe<B>());

// A stored block, as tile kernels read it.
template <class B>
struct Packed : B {
  NUMADECK_INLINE Floats scale(int part) const { return scale_of<B>(*this, part); }
  // What multiplies `Recipe::total`.
  NUMADECK_INLINE Floats correction(int part) const {
    constexpr float kRest = B::kZero - RecipeOf<B>::kRemoved;
    if constexpr (!B::kHasOffset) {
      return scale(part) * (kRest * 0.125f);
    } else {
      const Floats offset = offset_of<B>(*this, part) * -0.125f;
      return kRest == 0 ? offset : multiply_add(scale(part), splat(kRest * 0.125f), offset);
    }
  }
  NUMADECK_INLINE Shorts factor(int part) const { return doubled_short(this->factors(), part); }
  // In a factored recipe: what multiplies the sums of the inputs' halves.
  NUMADECK_INLINE Shorts sum_factors() const {
    if constexpr (B::kHasOffset) {
      static_assert(B::kZero == 0);
      return this->offset_factors();
    } else {
      return this->factors() * static_cast<int16_t>(-B::kZero);
    }
  }
};

template <class B>
NUMADECK_INLINE void unpack_words(const B& block, Words (&words)[8]) {
  // Through a copy, or every store would make the compiler read the block again.
  Words own[8];
  NUMADECK_UNROLL
  for (int k = 0; k < 8; ++k) own[k] = block.word(k);
  NUMADECK_UNROLL
  for (int k = 0; k < 8; ++k) words[k] = own[k];
}

// The same, once it has been unpacked for many tokens.
template <class R, bool = R::kIsFactored>
struct Unpacked {
  Words words[8];
  Floats scales[R::kParts + R::kOffsets];

  template <class B>
  NUMADECK_INLINE void fill(const Packed<B>& block) {
    constexpr int kRuns = larger(R::kParts, R::kOffsets);
    unpack_words(block, words);
    NUMADECK_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      if constexpr (R::kHasOffset) scales[R::kParts + run] = block.correction(run);
      if (run < R::kParts) scales[run] = block.scale(run);
    }
  }
  NUMADECK_INLINE Words word(int k) const { return words[k]; }
  NUMADECK_INLINE Floats scale(int part) const { return scales[part]; }
  NUMADECK_INLINE Floats correction(int part) const { return scales[R::kParts + part]; }
};

template <class R>
struct Unpacked<R, true> {
  Words words[8];
  Shorts of_parts[2], of_sums;
  Floats units[1 + R::kHasOffset];

  template <class B>
  NUMADECK_INLINE void fill(const Packed<B>& block) {
    unpack_words(block, words);
    of_parts[0] = block.factor(0);
    of_parts[1] = block.factor(1);
    of_sums = block.sum_factors();
    units[0] = block.unit();
    if constexpr (R::kHasOffset) units[1] = block.offset_unit();
  }
  NUMADECK_INLINE Words word(int k) const { return words[k]; }
  NUMADECK_INLINE Shorts factor(int part) const { return of_parts[part]; }
  NUMADECK_INLINE Shorts sum_factors() const { return of_sums; }
  NUMADECK_INLINE Floats unit() const { return units[0]; }
  NUMADECK_INLINE Floats offset_unit() const { return units[1]; }
};

}  // namespace
}  // namespace numadeck
