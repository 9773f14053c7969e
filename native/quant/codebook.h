// A codebook as the kernels read it: see Panels::codebook.
#pragma once

#include <span>
#include <vector>

#include "quant/formats.h"

namespace numadeck {

inline std::vector<uint32_t> with_folded_entries(Format format, std::span<const uint32_t> entries) {
  const auto folded = [&](size_t i) {
    return (entries[i] | entries[i] >> rank_bits(format).fold) & 0xffff;
  };
  std::vector<uint32_t> both(entries.begin(), entries.end());
  for (size_t i = 0; i < entries.size(); i += 2) both.push_back(folded(i) | folded(i + 1) << 16);
  return both;
}

}  // namespace numadeck
