#pragma once

#include <stdexcept>

namespace numadeck {

// Far above any real model, and low enough that no size computed from them overflows.
inline constexpr int kMaxDimension = 1 << 24;
inline constexpr int kMaxBatch = 1 << 14;

inline void require(bool holds, const char* complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

inline int checked_dimension(int value) {
  require(value >= 1 && value <= kMaxDimension, "a dimension is out of range");
  return value;
}

}  // namespace numadeck
