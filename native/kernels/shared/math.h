// Functions built on the instruction set's own operations.
#pragma once

#include "kernels/shared/vector.h"

namespace numadeck {
namespace {

// Within 2 units in the last place; exactly 0 below -87.
NUMADECK_INLINE Floats exponential(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Floats bounded = smaller(splat(88.0f), larger(splat(-87.0f), x));
  const Floats shifted = multiply_add(bounded, splat(kLog2E), splat(kRounder));
  const Floats power = shifted - kRounder;
  Floats rest = multiply_add(power, splat(-kLn2High), bounded);
  rest = multiply_add(power, splat(-kLn2Low), rest);
  constexpr float kTaylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Floats series = splat(1.0f / 720);
  NUMADECK_UNROLL
  for (float term : kTaylor) series = multiply_add(series, rest, splat(term));
  const Floats scale = bits_as<Floats>((bits_as<Words>(shifted) + 127) << 23);
  return x < -87.0f ? Floats{} : series * scale;
}

// Abramowitz and Stegun 7.1.26: within 1.5e-7.
NUMADECK_INLINE Floats error_function(Floats x) {
  const Floats t = 1.0f / multiply_add(magnitude(x), splat(0.3275911f), splat(1.0f));
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Floats series = splat(1.061405429f);
  NUMADECK_UNROLL
  for (float term : kTerms) series = multiply_add(series, t, splat(term));
  return with_sign_of(x, magnitude(1.0f - series * t * exponential(-x * x)));
}

// log(1 + e) is twice the inverse tanh of e / (2 + e), which is at most a third.
NUMADECK_INLINE Floats softplus(Floats x) {
  const Floats e = exponential(-magnitude(x)), z = e / (2.0f + e);
  Floats series = splat(1.0f / 15);
  NUMADECK_UNROLL
  for (int n = 13; n > 0; n -= 2) series = multiply_add(series, z * z, splat(1.0f / n));
  return (x < 0.0f ? Floats{} : x) + 2.0f * z * series;
}

NUMADECK_INLINE Floats rounded_to_bf16(Floats x) {
  const Words bits = bits_as<Words>(x);
  return bits_as<Floats>((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000);
}

// For q8_0, the levels without their scale.
template <Format kFormat>
NUMADECK_INLINE Floats load_plain(const uint8_t* from) {
  if constexpr (kFormat == Format::q8_0) return to_floats(load_int8(from));
  if constexpr (kFormat == Format::fp16) return load_fp16(from);
  if constexpr (kFormat == Format::bf16) return bits_as<Floats>(load_uint16(from) << 16);
  if constexpr (kFormat == Format::fp32) return load(from);
}

NUMADECK_INLINE uint16_t to_fp16(float value) {
  uint16_t halves[kLanes];
  store_fp16(halves, splat(value));
  return halves[0];
}

// Magnitudes as integers, which order NaNs above infinity instead of ignoring them.
NUMADECK_INLINE Ints size_bits(Floats x) { return bits_as<Ints>(magnitude(x)); }

// Infinity if a value was not finite.
NUMADECK_INLINE float largest_size(Ints sizes) {
  return bits_as<float>(smaller(largest_of(sizes), bits_as<int32_t>(kInfinity)));
}

NUMADECK_INLINE float largest_magnitude(const float* values, int count) {
  Ints top{};
  for (int i = 0; i < count; i += kLanes)
    top = larger(top, size_bits(load_some(values + i, count - i)));
  return largest_size(top);
}

}  // namespace
}  // namespace numadeck
