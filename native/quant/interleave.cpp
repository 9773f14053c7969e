#include "quant/interleave.h"

#include <cstring>

#include "quant/regroup.h"

namespace numadeck {
namespace {

template <class Field, bool kToPanels>
void move_field(uint8_t* row, uint8_t* panel, Field flip = 0) {
  Field value;
  std::memcpy(&value, kToPanels ? row : panel, sizeof value);
  value ^= flip;
  std::memcpy(kToPanels ? panel : row, &value, sizeof value);
}

// `words` is the row's first word in a panel, whose others follow at `stride`.
template <bool kToPanels>
void move_regrouped(uint8_t* row, uint8_t* words, size_t stride) {
  Q3Words values;
  if constexpr (kToPanels) {
    std::memcpy(&values, row, sizeof values);
    values = regrouped(values);
  }
  for (size_t i = 0; i < values.size(); ++i) {
    move_field<uint32_t, kToPanels>(reinterpret_cast<uint8_t*>(&values[i]), words + i * stride);
  }
  if constexpr (!kToPanels) {
    values = as_stored(values);
    std::memcpy(row, &values, sizeof values);
  }
}

template <bool kToPanels, Format kFormat>
void transpose_as(uint8_t* rows, const Panels& tile, const Kernels& kernels) {
  constexpr BlockLayout kLayout = block_layout(kFormat);
  constexpr bool kIsInt8 = kFormat == Format::q8_0 || kFormat == Format::q8align;
  const uint32_t flip = kIsInt8 && kernels.unsigned_int8 ? 0x80808080 : 0;
  const size_t lanes = kernels.lanes;
  const size_t blocks = row_blocks(kFormat, tile.columns), stride = blocks * kLayout.bytes;
  uint8_t* halves = tile.data;
  auto* scales = reinterpret_cast<uint8_t*>(tile.scales);
  for (size_t first = 0; first < kRowTile; first += lanes) {
    for (size_t block = 0; block < blocks; ++block) {
      uint8_t* leading = halves;
      halves += kLayout.leading_bytes * lanes;
      uint8_t* words = halves + 2 * kLayout.halves * lanes;
      for (size_t lane = 0; lane < lanes; ++lane) {
        uint8_t* row = rows + (first + lane) * stride + block * kLayout.bytes;
        if constexpr (kLayout.leading_bytes > 0)
          move_field<uint8_t, kToPanels>(row, leading + lane);
        for (int i = 0; i < kLayout.halves; ++i) {
          move_field<uint16_t, kToPanels>(row + kLayout.halves_at + 2 * i,
                                          halves + 2 * (i * lanes + lane));
        }
        constexpr int kRegrouped = kFormat == Format::q3_k ? std::tuple_size_v<Q3Words> : 0;
        if constexpr (kRegrouped > 0) move_regrouped<kToPanels>(row, words + 4 * lane, 4 * lanes);
        for (int i = kRegrouped; i < kLayout.words; ++i) {
          move_field<uint32_t, kToPanels>(row + kLayout.words_at + 4 * i,
                                          words + 4 * (i * lanes + lane), flip);
        }
        if constexpr (kFormat == Format::q8align) {
          move_field<uint32_t, kToPanels>(row + kBlock, scales);
          scales += sizeof(float);
        }
      }
      halves = words + 4 * kLayout.words * lanes;
    }
  }
}

template <bool kToPanels>
void transpose(uint8_t* rows, const Panels& tile, const Kernels& kernels) {
  with_format(tile.format,
              [&]<Format kFormat>() { transpose_as<kToPanels, kFormat>(rows, tile, kernels); });
}

}  // namespace

void interleave(const uint8_t* rows, const Panels& tile, const Kernels& kernels) {
  transpose<true>(const_cast<uint8_t*>(rows), tile, kernels);
}

void deinterleave(const Panels& tile, uint8_t* rows, const Kernels& kernels) {
  transpose<false>(rows, tile, kernels);
}

bool has_finite_scales(Format format, const uint8_t* rows, size_t blocks) {
  constexpr uint16_t kExponent = 0x7c00;
  const BlockLayout layout = block_layout(format);
  for (size_t block = 0; block < blocks; ++block) {
    const uint8_t* own = rows + block * layout.bytes;
    if (layout.leading_bytes > 0 && own[0] == 0xff) return false;
    if (format == Format::iq1_m && (own[55] & 0x70) == 0x70 && own[53] >= 0xc0) return false;
    // iq4_xs's second 16-bit field is no float.
    for (int i = 0; i < layout.halves - (format == Format::iq4_xs); ++i) {
      uint16_t half;
      std::memcpy(&half, own + layout.halves_at + 2 * i, sizeof half);
      if ((half & kExponent) == kExponent) return false;
    }
  }
  return true;
}

}  // namespace numadeck
