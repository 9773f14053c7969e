// q3_k keeps each value's third bit apart from its other two, and joining them would be half the
// work of decoding. So its 24 words of values are regrouped in memory, three for each 32 columns.
//
// A byte of the first two holds two values, and two bits of another; the third has two values, and
// the third bits of those others.
#pragma once

#include <array>
#include <cstdint>

namespace numadeck {

using Q3Words = std::array<uint32_t, 24>;

inline Q3Words regrouped(const Q3Words& stored) {
  constexpr uint32_t kEach = 0x01010101;
  Q3Words result;
  for (int part = 0; part < 8; ++part) {
    const auto low = [&](int k) {
      return stored[8 + part / 4 * 8 + k] >> part % 4 * 2 & 3 * kEach;
    };
    const auto high = [&](int k) { return stored[k] >> part & kEach; };
    const uint32_t tops[] = {low(6), low(7), high(6) | high(7) << 1};
    for (int i = 0; i < 3; ++i) {
      result[3 * part + i] =
          low(2 * i) | high(2 * i) << 2 | low(2 * i + 1) << 3 | high(2 * i + 1) << 5 | tops[i] << 6;
    }
  }
  return result;
}

inline Q3Words as_stored(const Q3Words& grouped) {
  constexpr uint32_t kEach = 0x01010101;
  Q3Words result{};
  for (int part = 0; part < 8; ++part) {
    const uint32_t* own = &grouped[3 * part];
    for (int k = 0; k < 8; ++k) {
      const uint32_t low = k < 6 ? own[k / 2] >> k % 2 * 3 : own[k - 6] >> 6;
      const uint32_t high = k < 6 ? low >> 2 : own[2] >> k;
      result[8 + part / 4 * 8 + k] |= (low & 3 * kEach) << part % 4 * 2;
      result[k] |= (high & kEach) << part;
    }
  }
  return result;
}

}  // namespace numadeck
