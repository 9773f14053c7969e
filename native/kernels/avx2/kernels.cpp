#include "kernels/avx2/conversions.h"

namespace numadeck {
namespace {

constexpr bool kUnsignedInt8 = false;
constexpr int kQuantizedPanels = 2, kQuantizedTokens = 4;
constexpr int kPrefetchStreams = 2;

NUMADECK_INLINE Ints widened(__m256i pairs, Shorts factors = Shorts{} + 1) {
  return bits_as<Ints>(_mm256_madd_epi16(pairs, raw(factors)));
}

// Keeps the compiler from regrouping a chain of additions, which spills every product.
NUMADECK_INLINE Ints in_order(Ints sums) {
#ifndef NUMADECK_SIMDE
  asm("" : "+x"(sums));
#endif
  return sums;
}

#define NUMADECK_HAS_SHORT_SUMS

// A block's 16 products a lane stay below 16 * 15 * 127, so int16 holds them until the end.
struct NibbleDot {
  NUMADECK_INLINE static Ints begin(int32_t) { return Ints{}; }
  NUMADECK_INLINE static Ints add(Ints sums, Words weights, Ints inputs) {
    return in_order(bits_as<Ints>(
        _mm256_add_epi16(raw(sums), _mm256_maddubs_epi16(raw(weights), raw(inputs)))));
  }
  NUMADECK_INLINE static Ints end(Ints sums, int32_t start) { return widened(raw(sums)) + start; }

  // For a factored recipe: how many words' products 16 bits can hold before their factor.
  static constexpr int kWordsAtOnce = 4;
  NUMADECK_INLINE static Ints times(Ints sums, Shorts factors) {
    return widened(raw(sums), factors);
  }
  NUMADECK_INLINE static Ints first(Words weights, Ints inputs) {
    return bits_as<Ints>(_mm256_maddubs_epi16(raw(weights), raw(inputs)));
  }
  NUMADECK_INLINE static Ints add_times(Ints total, Ints sums, Shorts factors) {
    return in_order(total + times(sums, factors));
  }
};

// Bytes up to 32 overflow int16 on the way, but less 16 their sums fit. So each 16-bit sum starts
// from -16 times its own inputs, and wraps round to the right value.
struct FiveBitDot : NibbleDot {
  NUMADECK_INLINE static int32_t starts_of(const int8_t* inputs) {
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(16), load<__m256i>(inputs));
    const Words both = bits_as<Words>(pairs);
    return static_cast<int32_t>((-sum_of(both) & 0xffff) | -sum_of(both >> 16) << 16);
  }
  NUMADECK_INLINE static Ints begin(int32_t starts) { return splat(starts); }
  NUMADECK_INLINE static Ints end(Ints sums, int32_t) { return widened(raw(sums)); }
};

struct SevenBitDot : WideSums {
  static constexpr int kWordsAtOnce = 1;
  NUMADECK_INLINE static Ints add(Ints sums, Words weights, Ints inputs) {
    return in_order(sums + widened(_mm256_maddubs_epi16(raw(weights), raw(inputs))));
  }
};

// Weights plus 128 would saturate int16, so their signs move to the inputs instead.
struct Int8Dot : WideSums {
  NUMADECK_INLINE static Ints add(Ints sums, Words weights, Ints inputs) {
    const __m256i signed_inputs = _mm256_sign_epi8(raw(inputs), raw(weights));
    return in_order(sums +
                    widened(_mm256_maddubs_epi16(_mm256_abs_epi8(raw(weights)), signed_inputs)));
  }
};

}  // namespace
}  // namespace numadeck

#include "kernels/shared/table.h"

namespace numadeck {
extern const Kernels kAvx2Kernels = kTable;
}
