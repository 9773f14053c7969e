// Small tables and bit fields, for each byte of a vector.
#pragma once

#include "kernels/shared/vector.h"

namespace numadeck {
namespace {

constexpr uint32_t kEachByte = 0x01010101, kLowNibbles = 15 * kEachByte;

struct Table {
  uint32_t words[4] = {};

  // Each level plus `zero`.
  constexpr Table(const int (&levels)[16], int zero) {
    for (int i = 0; i < 16; ++i) words[i / 4] |= ((levels[i] + zero) & 0xffu) << i % 4 * 8;
  }
};

NUMADECK_INLINE Words look_up(const Table& table, Words indices) {
  Words repeated{};
  _Pragma("GCC unroll 16") for (int lane = 0; lane < kLanes; ++lane) {
    repeated[lane] = table.words[lane % 4];
  }
  return bits_as<Words>(shuffle_bytes(bits_as<Bytes>(repeated), bits_as<Bytes>(indices)));
}

// Bits [first, first + 4) of each lane, one in each of its bytes: `value` if it is set.
NUMADECK_INLINE Words spread_bits(Words bits, int first, uint8_t value) {
  const Words places = bits_as<Words>((lane_numbers() & 3) * 4 + first / 8) * kEachByte;
  const Bytes masks = bits_as<Bytes>(Words{} + (0x08040201u << first % 8));
  const Bytes bytes = shuffle_bytes(bits_as<Bytes>(bits), bits_as<Bytes>(places));
  return bits_as<Words>((bytes & masks) == masks) & (value * kEachByte);
}

// In each byte, the bits of `mask` from bit `from` on, moved to bit `to`. If both are known to the
// compiler, that is one shift at most.
NUMADECK_INLINE Words moved_bits(Words bytes, unsigned from, unsigned to, uint32_t mask) {
  const unsigned down = from > to ? from - to : 0, up = from > to ? 0 : to - from;
  return bytes >> down << up & (mask << to) * kEachByte;
}

// Bytes `first` and `second` of each lane, each filling one of its 16-bit halves.
NUMADECK_INLINE Shorts doubled_bytes(Words bytes, unsigned first, unsigned second) {
  const Words places = bits_as<Words>((lane_numbers() & 3) * 4) * kEachByte;
  const uint32_t within = first * 0x0101 + second * 0x01010000;
  return bits_as<Shorts>(shuffle_bytes(bits_as<Bytes>(bytes), bits_as<Bytes>(places + within)));
}

NUMADECK_INLINE Shorts doubled_short(Shorts pairs, int place) {
  const Words places = bits_as<Words>((lane_numbers() & 3) * 4 + 2 * place) * kEachByte;
  return bits_as<Shorts>(shuffle_bytes(bits_as<Bytes>(pairs), bits_as<Bytes>(places + 0x01000100)));
}

NUMADECK_INLINE Ints short_at(Shorts pairs, int place) {
  return bits_as<Ints>(bits_as<Words>(pairs) << (16 - 16 * place)) >> 16;
}

NUMADECK_INLINE Floats field(Words bits, unsigned first, int count) {
  return to_floats(bits_as<Ints>(bits >> first & ((1 << count) - 1)));
}

}  // namespace
}  // namespace numadeck
