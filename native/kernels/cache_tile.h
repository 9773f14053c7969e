// The KV cache's unit: kCacheTile consecutive positions of one head.
//
// Keys are stored [value][position] and values [position][value], so both products of attention
// broadcast one factor against whole vectors. Each position also has a power-of-two gain, 1 unless
// its numbers would overflow fp16.
#pragma once

#include "quant/formats.h"

namespace numadeck {

inline constexpr int kCacheTile = 128;

struct TileLayout {
  Format format;  // fp32, fp16 or q8_0.
  int key_width;
  int value_width;
  int value_stride;  // value_width in whole vectors.
  bool latent;       // The values are the first value_width of each key, and are not stored.
  size_t values_at;
  size_t gains_at;  // kCacheTile for the keys, then kCacheTile for the values.
  size_t bytes;
};

static constexpr TileLayout tile_layout(Format format, int key_width, int value_width,
                                        bool latent) {
  const int stride = (value_width + kRowTile - 1) / kRowTile * kRowTile;
  const size_t values_at = kCacheTile * row_bytes(format, key_width);
  const size_t gains_at = values_at + (latent ? 0 : kCacheTile * row_bytes(format, stride));
  return {format, key_width, value_width, stride,
          latent, values_at, gains_at,    gains_at + 2 * kCacheTile * sizeof(float)};
}

// In whole blocks, and then a gain.
static constexpr size_t entry_bytes(Format format, int width) {
  const size_t bytes = row_bytes(format, (width + kBlock - 1) / kBlock * kBlock);
  return width == 0 ? 0 : (bytes + 3) / 4 * 4 + sizeof(float);
}

// A partial result of attention is value_stride weighted sums, followed by these.
inline constexpr int kTopScore = 0;
inline constexpr int kWeightSum = 1;
inline constexpr int kPartialExtra = 16;

struct TileQuery {
  const float* query;  // Already scaled.
  float* partial;
  int first, last;  // The tile's positions that it sees; never empty.
  int position;
  float slope;  // ALiBi; 0 without.
};

struct TileAttention {
  const TileLayout* layout;
  const uint8_t* tile;
  const uint8_t* next_tile;  // To prefetch.
  int start;                 // The tile's first position.
  float alibi_scale;
  bool alibi_in_bf16;
  float* unpacked;  // Room for kCacheTile * (key_width + value_stride) floats.
};

}  // namespace numadeck
