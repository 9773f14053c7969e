// How the formats whose scales are searched for write a block in GGUF's layout.
//
// put_scales stores the scales and offsets of the block's groups, and leaves in their place what
// it has rounded them to. put_codes writes every other byte.
#pragma once

#include "kernels/shared/scale_search.h"

namespace numadeck {
namespace {

float put_half(float value, uint8_t* at) {
  const uint16_t half = to_fp16(value);
  store(at, half);
  return from_fp16(splat(int32_t{half}))[0];
}

// Whole numbers from kLow to kHigh, under one 16-bit scale.
template <int kLow, int kHigh, int kCount>
void put_factors(float* scales, uint8_t* half, uint8_t (&factors)[kCount], float sign = 1) {
  float extreme = 0;
  for (int i = 0; i < kCount; ++i) {
    if (__builtin_fabsf(scales[i]) > __builtin_fabsf(extreme)) extreme = scales[i];
  }
  const float unit = sign * put_half(sign * extreme / (kLow < 0 ? kLow : kHigh), half);
  for (int i = 0; i < kCount; ++i) {
    const int code = EvenLevels<kLow, kHigh>::code(splat(unit != 0 ? scales[i] / unit : 0))[0];
    factors[i] = static_cast<uint8_t>(code);
    scales[i] = unit * static_cast<float>(code + kLow);
  }
}

// Each byte takes kBits, from bit `shift` on, of codes that lie kBytes apart.
template <int kBits, int kBytes>
NUMADECK_INLINE void put_bits(const uint8_t* codes, int shift, uint8_t* out) {
  uint8_t bytes[kBytes] = {};
  for (int turn = 0; turn < 8 / kBits; ++turn) {
    for (int i = 0; i < kBytes; ++i) {
      bytes[i] |= (codes[turn * kBytes + i] >> shift & ((1 << kBits) - 1)) << turn * kBits;
    }
  }
  __builtin_memcpy(out, bytes, kBytes);
}

template <class Grid, int kValues>
struct Symmetric {
  using Levels = Grid;
  static constexpr int kGroup = kValues;
  static Scales search(const Groups<kValues>& groups) {
    return groups.template around_zero<Grid>();
  }
};

template <class Grid>
struct OneScale : Symmetric<Grid, 32> {
  static void put_scales(float* scales, float*, uint8_t* block) {
    *scales = put_half(*scales, block);
  }
  static void put_codes(const uint8_t* codes, uint8_t* block) {
    put_bits<4, 16>(codes, 0, block + 2);
  }
};

template <Format kFormat>
struct Packing;

template <>
struct Packing<Format::q4_0> : OneScale<EvenLevels<-8, 7>> {};

template <>
struct Packing<Format::iq4_nl> : OneScale<CurveLevels> {};

template <>
struct Packing<Format::q5_0> : OneScale<EvenLevels<-16, 15>> {
  static void put_codes(const uint8_t* codes, uint8_t* block) {
    for (int i = 0; i < 4; ++i) put_bits<1, 1>(codes + 8 * i, 4, block + 2 + i);
    put_bits<4, 16>(codes, 0, block + 6);
  }
};

template <>
struct Packing<Format::mxfp4> {
  using Levels = Float4Levels;
  static constexpr int kGroup = 32;
  static Scales search(const Groups<32>& groups) { return groups.power_of_two(); }
  static void put_scales(float* scales, float*, uint8_t* block) {
    *block = static_cast<uint8_t>((bits_as<uint32_t>(*scales) >> 23) + 1);
  }
  static void put_codes(const uint8_t* codes, uint8_t* block) {
    put_bits<4, 16>(codes, 0, block + 1);
  }
};

template <>
struct Packing<Format::iq4_xs> : Symmetric<CurveLevels, 32> {
  static void put_scales(float* scales, float*, uint8_t* block) {
    uint8_t factors[8];
    put_factors<-32, 31>(scales, block, factors);
    for (int i = 0; i < 2; ++i) put_bits<2, 1>(factors + 4 * i, 4, block + 2 + i);
    for (int i = 0; i < 4; ++i) put_bits<4, 1>(factors + 2 * i, 0, block + 4 + i);
  }
  static void put_codes(const uint8_t* codes, uint8_t* block) {
    for (int i = 0; i < 8; ++i) put_bits<4, 16>(codes + 32 * i, 0, block + 8 + 16 * i);
  }
};

template <>
struct Packing<Format::q6_k> : Symmetric<EvenLevels<-32, 31>, 16> {
  static void put_scales(float* scales, float*, uint8_t* block) {
    uint8_t factors[16];
    put_factors<-128, 127>(scales, block + 208, factors);
    for (int i = 0; i < 16; ++i) block[192 + i] = factors[i] ^ 128;
  }
  static void put_codes(const uint8_t* codes, uint8_t* block) {
    for (int side = 0; side < 2; ++side) {
      put_bits<4, 64>(codes + 128 * side, 0, block + 64 * side);
      put_bits<2, 32>(codes + 128 * side, 4, block + 128 + 32 * side);
    }
  }
};

template <>
struct Packing<Format::q3_k> : Symmetric<EvenLevels<-4, 3>, 16> {
  static void put_scales(float* scales, float*, uint8_t* block) {
    uint8_t factors[16];
    put_factors<-32, 31>(scales, block + 108, factors);
    put_bits<4, 8>(factors, 0, block + 96);
    put_bits<2, 4>(factors, 4, block + 104);
  }
  static void put_codes(const uint8_t* codes, uint8_t* block) {
    put_bits<1, 32>(codes, 2, block);
    for (int side = 0; side < 2; ++side)
      put_bits<2, 32>(codes + 128 * side, 0, block + 32 + 32 * side);
  }
};

template <int kTop>
struct WithOffsets {
  using Levels = EvenLevels<0, kTop>;
  static constexpr int kGroup = 32;
  static Scales search(const Groups<32>& groups) { return groups.with_offset<Levels>(); }
  static void put_scales(float* scales, float* offsets, uint8_t* block) {
    uint8_t factors[2][8];
    put_factors<0, 63>(scales, block, factors[0]);
    put_factors<0, 63>(offsets, block + 2, factors[1], -1);
    for (int i = 0; i < 4; ++i) {
      for (int kind = 0; kind < 2; ++kind) {
        block[4 + 4 * kind + i] =
            static_cast<uint8_t>(factors[kind][i] | factors[kind][i + 4] >> 4 << 6);
      }
      block[12 + i] = static_cast<uint8_t>((factors[0][i + 4] & 15) | factors[1][i + 4] << 4);
    }
  }
  static void put_codes(const uint8_t* codes, uint8_t* block) {
    if constexpr (kTop > 15) put_bits<1, 32>(codes, 4, block + 16);
    for (int i = 0; i < 4; ++i)
      put_bits<4, 32>(codes + 64 * i, 0, block + (kTop > 15 ? 48 : 16) + 32 * i);
  }
};

template <>
struct Packing<Format::q5_k> : WithOffsets<31> {};

template <>
struct Packing<Format::q4_k> : WithOffsets<15> {};

}  // namespace
}  // namespace numadeck
