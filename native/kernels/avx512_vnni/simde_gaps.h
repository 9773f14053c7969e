// The conversions that SIMDe 0.7 lacks, built from ones that it has. Only all-ones masks are used.
#pragma once

#undef _mm512_maskz_cvtph_ps
#undef _mm512_maskz_cvtps_ph
#undef _mm512_maskz_cvtepu16_epi32
#undef _mm512_maskz_cvtepi8_epi32
#undef _mm512_maskz_cvtepi32_epi8
#define _mm512_maskz_cvtph_ps(mask, x) by_halves<Floats, __m128i>(x, simde_mm256_cvtph_ps)
#define _mm512_maskz_cvtps_ph(mask, x, rounding) \
  by_halves<__m256i, __m256>(x, [](__m256 half) { return _mm256_cvtps_ph(half, rounding); })
#define _mm512_maskz_cvtepu16_epi32(mask, x) __builtin_convertvector(bits_as<Uint16s>(x), Words)
#define _mm512_maskz_cvtepi8_epi32(mask, x) __builtin_convertvector(bits_as<Int8s>(x), Ints)
#define _mm512_maskz_cvtepi32_epi8(mask, x) __builtin_convertvector(bits_as<Ints>(x), Int8s)

namespace numadeck {
namespace {

using Uint16s = uint16_t __attribute__((vector_size(32)));
using Int8s = int8_t __attribute__((vector_size(16)));

template <class Result, class Half, class Whole, class Convert>
Result by_halves(Whole whole, Convert convert) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(&whole);
  const decltype(convert(Half{})) halves[] = {convert(load<Half>(bytes)),
                                              convert(load<Half>(bytes + sizeof(Half)))};
  return load<Result>(halves);
}

}  // namespace
}  // namespace numadeck
