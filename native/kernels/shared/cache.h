// Writing positions into a cache tile, and unpacking tiles that attention cannot read directly.
//
// In q8_0, keys and values each keep all their int8 first and their fp16 scales after them.
#pragma once

#include "kernels/shared/encode.h"

namespace numadeck {
namespace {

// Value i goes to element i * step of `elements`, and block b's scale to element b * step of
// `scales`. Returns the gain that was divided out.
float store_strided(Format format, const float* values, int count, uint8_t* elements,
                    uint8_t* scales, size_t step) {
  float gain = 1;
  if (format != Format::fp32) {
    const float largest = largest_magnitude(values, count);
    while (largest > 65504.0f * gain) gain *= 2;
  }
  for (int first = 0; first < count; first += kBlock) {
    const int size = smaller(kBlock, count - first);
    float block[kBlock];
    for (int i = 0; i < kBlock; i += kLanes) {
      store(block + i, load_some(values + first + i, size - i) * (1 / gain));
    }
    const auto scatter = [&]<class T>(const T* encoded) {
      for (int i = 0; i < size; ++i) store(elements + (first + i) * step * sizeof(T), encoded[i]);
    };
    if (format == Format::fp32) {
      scatter(block);
    } else if (format == Format::fp16) {
      uint16_t halves[kBlock];
      for (int i = 0; i < kBlock; i += kLanes) store_fp16(halves + i, load(block + i));
      scatter(halves);
    } else {
      int8_t levels[kBlock];
      const float scale = largest_magnitude(block, kBlock) / 127.0f;
      round_to_int8(block, reciprocal(scale), levels);
      store(scales + 2 * (first / kBlock) * step, to_fp16(scale));
      scatter(levels);
    }
  }
  return gain;
}

NUMADECK_INLINE size_t q8_blocks(int width) { return row_blocks(Format::q8_0, width); }

void store_position(const TileLayout& layout, uint8_t* tile, int position, const float* key,
                    const float* value) {
  const size_t element = layout.format == Format::q8_0 ? 1 : row_bytes(layout.format, 1);
  float* gains = reinterpret_cast<float*>(tile + layout.gains_at);
  uint8_t* key_scales = tile + q8_blocks(layout.key_width) * kBlock * kCacheTile;
  gains[position] = store_strided(layout.format, key, layout.key_width, tile + position * element,
                                  key_scales + 2 * position, kCacheTile);
  gains[kCacheTile + position] = gains[position];
  if (layout.latent) return;
  uint8_t* values = tile + layout.values_at;
  const size_t blocks = q8_blocks(layout.value_stride);
  gains[kCacheTile + position] = store_strided(
      layout.format, value, layout.value_width, values + position * layout.value_stride * element,
      values + blocks * (kBlock * kCacheTile + 2 * position), 1);
}

// Positions up to `last`, as floats in the same arrangement.
void unpack_keys(const TileLayout& layout, const uint8_t* tile, int last, float* keys) {
  const uint8_t* scales = tile + q8_blocks(layout.key_width) * kBlock * kCacheTile;
  for (int i = 0; i < layout.key_width; ++i) {
    for (int position = 0; position < last; position += kLanes) {
      const int at = i * kCacheTile + position;
      if (layout.format == Format::q8_0) {
        store(keys + at, to_floats(load_int8(tile + at)) *
                             load_fp16(scales + 2 * (i / kBlock * kCacheTile + position)));
      } else {
        store(keys + at,
              layout.format == Format::fp16 ? load_fp16(tile + 2 * at) : load(tile + 4 * at));
      }
    }
  }
}

void unpack_values(const TileLayout& layout, const uint8_t* tile, const float* keys, int last,
                   float* values) {
  const uint8_t* levels = tile + layout.values_at;
  const size_t blocks = q8_blocks(layout.value_stride);
  for (int position = 0; position < last; ++position) {
    float* row = values + position * layout.value_stride;
    if (layout.latent) {
      for (int i = 0; i < layout.value_stride; ++i) {
        row[i] = i < layout.value_width ? keys[i * kCacheTile + position] : 0;
      }
      continue;
    }
    // Loading a whole vector of scales is safe, because the gains follow them.
    const uint8_t* scales = levels + blocks * (kBlock * kCacheTile + 2 * position);
    for (int i = 0; i < layout.value_stride; i += kLanes) {
      store(row + i, to_floats(load_int8(levels + position * layout.value_stride + i)) *
                         load_fp16(scales + 2 * (i / kBlock))[0]);
    }
  }
}

}  // namespace
}  // namespace numadeck
