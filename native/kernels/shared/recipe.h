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
template <class Sums, int kRuns, int kRemovedZero, bool kOffsets>
struct Recipe {
  using Dot = Sums;
  static constexpr int kParts = kRuns, kRemoved = kRemovedZero;
  static constexpr bool kHasOffset = kOffsets;

  NUMADECK_INLINE static int32_t start(const ActivationBlock& input) {
    return kRemoved == 8     ? input.minus_8_sum
           : kRemoved == 16  ? input.short_starts
           : kRemoved == 128 ? input.minus_128_sum
                             : 0;
  }
  // -8 times the sum of a part's inputs.
  NUMADECK_INLINE static Floats total(const ActivationBlock& input, int part) {
    const Floats whole = to_floats(splat(input.minus_8_sum));
    if (kParts == 1) return whole;
    return part == 0 ? splat(input.minus_8_first_half) : whole - input.minus_8_first_half;
  }
};

template <class B>
auto choose_recipe() {
  const auto with = []<class Dot, int kRemoved>() {
    return Recipe<Dot, B::kParts, kRemoved, B::kHasOffset || B::kZero != kRemoved>{};
  };
  if constexpr (B::kTop == 255) {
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
  // What multiplies `Recipe::total`.
  NUMADECK_INLINE Floats correction(int part) const {
    constexpr float kRest = B::kZero - RecipeOf<B>::kRemoved;
    if constexpr (!B::kHasOffset) {
      return this->scale(part) * (kRest * 0.125f);
    } else if constexpr (kRest == 0) {
      return this->offset(part) * -0.125f;
    } else {
      return multiply_add(this->scale(part), splat(kRest * 0.125f), this->offset(part) * -0.125f);
    }
  }
};

// The same, once it has been unpacked for many tokens.
template <class R>
struct Unpacked {
  Words words[8];
  Floats factors[R::kParts * (1 + R::kHasOffset)];

  template <class B>
  NUMADECK_INLINE void fill(const Packed<B>& block) {
    // Through a copy, or every store would make the compiler read the block again.
    Words own[8];
    NUMADECK_UNROLL
    for (int k = 0; k < 8; ++k) own[k] = block.word(k);
    NUMADECK_UNROLL
    for (int k = 0; k < 8; ++k) words[k] = own[k];
    NUMADECK_UNROLL
    for (int part = 0; part < R::kParts; ++part) {
      if constexpr (R::kHasOffset) factors[R::kParts + part] = block.correction(part);
      factors[part] = block.scale(part);
    }
  }
  NUMADECK_INLINE Words word(int k) const { return words[k]; }
  NUMADECK_INLINE Floats scale(int part) const { return factors[part]; }
  NUMADECK_INLINE Floats correction(int part) const { return factors[R::kParts + part]; }
};

}  // namespace
}  // namespace numadeck
