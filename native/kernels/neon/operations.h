// What the two Arm instruction sets share.
#pragma once

#include <arm_neon.h>

#define NUMADECK_LANES 4
#include "kernels/shared/vector.h"

namespace numadeck {
namespace {

constexpr bool kUnsignedInt8 = false;
constexpr int kQuantizedPanels = 2, kQuantizedTokens = 4, kFloatTokens = 6, kFloatSums = 24;
constexpr int kPrefetchStreams = 1;

NUMADECK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

NUMADECK_INLINE Floats load_fp16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

NUMADECK_INLINE void store_fp16(void* to, Floats values) { store(to, vcvt_f16_f32(values)); }

NUMADECK_INLINE Words load_uint16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }

NUMADECK_INLINE Ints load_int8(const void* from) {
  const int8x8_t bytes = vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(from)));
  return vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
}

NUMADECK_INLINE void store_int8(void* to, Ints values) {
  const int16x4_t halves = vmovn_s32(values);
  store(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0));
}

NUMADECK_INLINE Bytes shuffle_bytes(Bytes bytes, Bytes places) { return vqtbl1q_u8(bytes, places); }

struct Int8Dot : WideSums {
  NUMADECK_INLINE static Ints add(Ints sums, Words weights, Ints inputs) {
    return vdotq_s32(sums, bits_as<int8x16_t>(weights), bits_as<int8x16_t>(inputs));
  }
};

}  // namespace
}  // namespace numadeck
