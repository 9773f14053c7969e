#include "kernels/avx2/conversions.h"

#ifdef NUMADECK_SIMDE
// SIMDe knows the instruction only by its AVX-512 name.
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#endif

namespace numadeck {
namespace {

constexpr bool kUnsignedInt8 = true;
constexpr int kQuantizedPanels = 2, kQuantizedTokens = 4;
constexpr int kPrefetchStreams = 1;

struct Int8Dot : WideSums {
  NUMADECK_INLINE static Ints add(Ints sums, Words weights, Ints inputs) {
    return bits_as<Ints>(_mm256_dpbusd_avx_epi32(raw(sums), raw(weights), raw(inputs)));
  }
};

}  // namespace
}  // namespace numadeck

#include "kernels/shared/table.h"

namespace numadeck {
extern const Kernels kAvxVnniKernels = kTable;
}
