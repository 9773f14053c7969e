#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>

namespace numadeck::sampling {

// Ordered as the floats are.
inline int32_t rank_of(float value) {
  const auto bits = std::bit_cast<int32_t>(value);
  return bits ^ ((bits >> 31) & INT32_MAX);
}

// Goes down from the highest value, adding up `amount(value)`, and returns the value at which
// `needed` is reached, or else the lowest. `spare` has room for all values, and may be their own
// memory. Each round settles eight bits, so the time is linear whatever the values.
template <class Amount>
float value_reaching(double needed, std::span<const float> values, float* spare, Amount amount) {
  constexpr int kBinBits = 8;
  for (;;) {
    int32_t low = INT32_MAX, high = INT32_MIN;
    for (float value : values) {
      low = std::min(low, rank_of(value));
      high = std::max(high, rank_of(value));
    }
    if (low == high) return values[0];

    const auto above_low = [low](int32_t rank) { return uint32_t(rank) - uint32_t(low); };
    const int shift = std::max(0, static_cast<int>(std::bit_width(above_low(high))) - kBinBits);
    const auto bin_of = [&](float value) { return above_low(rank_of(value)) >> shift; };
    std::array<double, 1 << kBinBits> amounts{};
    for (float value : values) amounts[bin_of(value)] += amount(value);
    uint32_t bin = above_low(high) >> shift;
    for (; bin > 0 && amounts[bin] < needed; --bin) needed -= amounts[bin];

    size_t kept = 0;
    for (float value : values) {
      if (bin_of(value) == bin) spare[kept++] = value;
    }
    values = {spare, kept};
  }
}

inline float kth_largest(int k, std::span<const float> values, float* spare) {
  return value_reaching(k, values, spare, [](float) { return 1.0; });
}

}  // namespace numadeck::sampling
