#define NUMADECK_LANES 16
#include "kernels/shared/vector.h"
#include "kernels/shared/x86.h"

#ifdef NUMADECK_SIMDE
#include "kernels/avx512_vnni/simde_gaps.h"
#endif

namespace numadeck {
namespace {

constexpr bool kUnsignedInt8 = true;
constexpr int kQuantizedPanels = 2, kQuantizedTokens = 6, kFloatTokens = 6, kFloatSums = 24;
constexpr int kPrefetchStreams = 1;

template <class Vector>
NUMADECK_INLINE __m512i raw(Vector value) {
  return bits_as<__m512i>(value);
}

NUMADECK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

// The masked forms compile to the plain instructions, whose intrinsics make GCC 12 warn.
[[maybe_unused]] constexpr uint16_t kAll = 0xffff;

NUMADECK_INLINE Floats load_fp16(const void* from) {
  return _mm512_maskz_cvtph_ps(kAll, load<__m256i>(from));
}

NUMADECK_INLINE void store_fp16(void* to, Floats values) {
  store(to, _mm512_maskz_cvtps_ph(kAll, values, _MM_FROUND_TO_NEAREST_INT));
}

NUMADECK_INLINE Words load_uint16(const void* from) {
  return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(kAll, load<__m256i>(from)));
}

NUMADECK_INLINE Ints load_int8(const void* from) {
  return bits_as<Ints>(_mm512_maskz_cvtepi8_epi32(kAll, load<__m128i>(from)));
}

NUMADECK_INLINE void store_int8(void* to, Ints values) {
  store(to, _mm512_maskz_cvtepi32_epi8(kAll, raw(values)));
}

NUMADECK_INLINE Bytes shuffle_bytes(Bytes bytes, Bytes places) {
  return bits_as<Bytes>(_mm512_shuffle_epi8(raw(bytes), raw(places)));
}

#define NUMADECK_HAS_SHORT_TABLES
NUMADECK_INLINE Shorts pick_of_64(const void* shorts, Shorts places) {
  const auto* bytes = static_cast<const uint8_t*>(shorts);
  return bits_as<Shorts>(
      _mm512_permutex2var_epi16(load<__m512i>(bytes), raw(places), load<__m512i>(bytes + 64)));
}

struct Int8Dot : WideSums {
  NUMADECK_INLINE static Ints add(Ints sums, Words weights, Ints inputs) {
    return bits_as<Ints>(_mm512_dpbusd_epi32(raw(sums), raw(weights), raw(inputs)));
  }
};

}  // namespace
}  // namespace numadeck

#include "kernels/shared/table.h"

namespace numadeck {
extern const Kernels kAvx512VnniKernels = kTable;
}
