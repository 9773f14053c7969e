// What the two 256-bit instruction sets share.
#pragma once

#define NUMADECK_LANES 8
#include "kernels/shared/vector.h"
#include "kernels/shared/x86.h"

namespace numadeck {
namespace {

constexpr int kFloatTokens = 6, kFloatSums = 12;

template <class Vector>
NUMADECK_INLINE __m256i raw(Vector value) {
  return bits_as<__m256i>(value);
}

NUMADECK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

NUMADECK_INLINE Floats load_fp16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

NUMADECK_INLINE void store_fp16(void* to, Floats values) {
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

NUMADECK_INLINE Words load_uint16(const void* from) {
  return bits_as<Words>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}

NUMADECK_INLINE Ints load_int8(const void* from) {
  return bits_as<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

NUMADECK_INLINE Bytes shuffle_bytes(Bytes bytes, Bytes places) {
  return bits_as<Bytes>(_mm256_shuffle_epi8(raw(bytes), raw(places)));
}

NUMADECK_INLINE void store_int8(void* to, Ints values) {
  const __m256i low_bytes = raw(values & 0xff);
  const __m128i halves =
      _mm_packus_epi32(_mm256_castsi256_si128(low_bytes), _mm256_extracti128_si256(low_bytes, 1));
  store(to, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}

}  // namespace
}  // namespace numadeck
