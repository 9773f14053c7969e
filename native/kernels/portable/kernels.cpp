// The reference: plain C++, lane by lane, for any CPU.
#define NUMADECK_LANES 4
#include "kernels/shared/vector.h"

namespace numadeck {
namespace {

constexpr bool kUnsignedInt8 = false;
constexpr int kQuantizedPanels = 1, kQuantizedTokens = 2, kFloatTokens = 2, kFloatSums = 8;
constexpr int kPrefetchStreams = 1;

NUMADECK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

template <class Element>
NUMADECK_INLINE Ints load_each(const void* from) {
  Ints lanes{};
  for (int lane = 0; lane < kLanes; ++lane) {
    lanes[lane] = load<Element>(static_cast<const uint8_t*>(from) + lane * sizeof(Element));
  }
  return lanes;
}

template <class Element>
NUMADECK_INLINE void store_each(void* to, Ints lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    store(static_cast<uint8_t*>(to) + lane * sizeof(Element), static_cast<Element>(lanes[lane]));
  }
}

NUMADECK_INLINE Words load_uint16(const void* from) {
  return bits_as<Words>(load_each<uint16_t>(from));
}
NUMADECK_INLINE Ints load_int8(const void* from) { return load_each<int8_t>(from); }
NUMADECK_INLINE void store_int8(void* to, Ints values) { store_each<uint8_t>(to, values); }

NUMADECK_INLINE Floats load_fp16(const void* from) { return from_fp16(load_each<uint16_t>(from)); }

NUMADECK_INLINE void store_fp16(void* to, Floats values) {
  const Floats size = magnitude(values);
  const Ints bits = bits_as<Ints>(size);
  const Ints subnormal = nearest(size * 0x1p24f);
  const Ints normal = (bits - ((127 - 15) << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  const Ints special = size == size ? splat(0x7c00) : splat(0x7e00);
  const Ints half = size < 0x1p-14f ? subnormal : size < 65520.0f ? normal : special;
  store_each<uint16_t>(to, half | ((bits_as<Ints>(values) >> 16) & 0x8000));
}

Bytes shuffle_bytes(Bytes bytes, Bytes places) {
  for (int i = 0; i < 4 * kLanes; ++i) places[i] = bytes[places[i]];
  return places;
}

struct Int8Dot : WideSums {
  static Ints add(Ints sums, Words weights, Ints inputs) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int shift = 0; shift < 32; shift += 8) {
        sums[lane] += static_cast<int8_t>(weights[lane] >> shift) *
                      static_cast<int8_t>(inputs[lane] >> shift);
      }
    }
    return sums;
  }
};

}  // namespace
}  // namespace numadeck

#include "kernels/shared/table.h"

namespace numadeck {
extern const Kernels kPortableKernels = kTable;
}
