// Vector types of NUMADECK_LANES lanes, and what compilers do well with them on any CPU.
//
// Everything under shared/ is compiled once for each instruction set, in an unnamed namespace and
// without the standard library, so the linker cannot swap one set's code for another's.
#pragma once

#include "kernels/kernels.h"

#define NUMADECK_INLINE inline __attribute__((always_inline))
#ifndef NUMADECK_UNROLL
#define NUMADECK_UNROLL _Pragma("GCC unroll 32")
#endif

namespace numadeck {
namespace {

constexpr int kLanes = NUMADECK_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class T>
NUMADECK_INLINE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
NUMADECK_INLINE constexpr T larger(T a, T b) {
  return a > b ? a : b;
}

template <class To, class From>
NUMADECK_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T = Floats>
NUMADECK_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
NUMADECK_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// The first `count` lanes; the others read as zero.
NUMADECK_INLINE Floats load_some(const float* from, int count) {
  if (count >= kLanes) return load(from);
  Floats value{};
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

NUMADECK_INLINE void store_some(float* to, Floats value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

NUMADECK_INLINE Floats splat(float value) { return value - Floats{}; }
NUMADECK_INLINE Ints splat(int32_t value) { return value + Ints{}; }
NUMADECK_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
NUMADECK_INLINE Ints truncated(Floats value) { return __builtin_convertvector(value, Ints); }

NUMADECK_INLINE Floats magnitude(Floats value) {
  return bits_as<Floats>(bits_as<Ints>(value) & 0x7fffffff);
}

NUMADECK_INLINE Floats with_sign_of(Floats sign, Floats positive) {
  return bits_as<Floats>((bits_as<Words>(sign) & 0x80000000) | bits_as<Words>(positive));
}

// Adding this leaves the nearest integer in the low bits, for magnitudes below 2^22.
constexpr float kRounder = 12582912.0f;

NUMADECK_INLINE Ints nearest(Floats value) {
  return bits_as<Ints>(value + kRounder) - bits_as<int32_t>(kRounder);
}

NUMADECK_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

template <class Vector, class Combine>
NUMADECK_INLINE auto reduce(Vector v, Combine combine) {
  if constexpr (sizeof v == 64) {
    return reduce(combine(__builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7),
                          __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15)),
                  combine);
  } else if constexpr (sizeof v == 32) {
    return reduce(combine(__builtin_shufflevector(v, v, 0, 1, 2, 3),
                          __builtin_shufflevector(v, v, 4, 5, 6, 7)),
                  combine);
  } else {
    v = combine(v, __builtin_shufflevector(v, v, 2, 3, 0, 1));
    return combine(v, __builtin_shufflevector(v, v, 1, 0, 3, 2))[0];
  }
}

template <class Vector>
NUMADECK_INLINE auto sum_of(Vector v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}

template <class Vector>
NUMADECK_INLINE auto largest_of(Vector v) {
  return reduce(v, [](auto a, auto b) { return a > b ? a : b; });
}

NUMADECK_INLINE Floats from_fp16(Ints half) {
  const Ints size = half & 0x7fff;
  const Ints subnormal = bits_as<Ints>(to_floats(size) * 0x1p-24f);
  const Ints normal = (size << 13) + ((127 - 15) << 23);
  const Ints bits = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
  return bits_as<Floats>(bits_as<Words>(bits) | (bits_as<Words>(half) & 0x8000) << 16);
}

// For dot products that accumulate in 32 bits, and so can begin from their starting value.
struct WideSums {
  NUMADECK_INLINE static Ints begin(int32_t start) { return splat(start); }
  NUMADECK_INLINE static Ints end(Ints sums, int32_t) { return sums; }
};

// Calls a template lambda with `count`, from 1 to kMost, as its argument.
template <int kMost, class Action>
NUMADECK_INLINE void with_count(int count, Action&& action) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, action);
  }
  action.template operator()<kMost>();
}

}  // namespace
}  // namespace numadeck
