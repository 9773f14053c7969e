// Writing positions into a cache tile, and unpacking the latent tiles, whose values are not stored.
//
// In q8_0, keys and values each keep all their int8 first, then fp16 scales as [block][position].
#pragma once

#include "kernels/shared/encode.h"

namespace numadeck {
namespace {

constexpr size_t element_bytes(Format format) {
  return format == Format::q8_0 ? 1 : row_bytes(format, 1);
}

// From the first level of a tile's keys or values, `width` wide, to the scale of a block.
constexpr size_t scale_at(int width, int block, int position) {
  return row_blocks(Format::q8_0, width) * kBlock * kCacheTile +
         2 * (block * kCacheTile + position);
}

// Value i goes to element i * step of `elements`, and block b's scale to scales[b * scale_step].
// Returns the gain that was divided out.
float store_strided(Format format, const float* values, int count, uint8_t* elements,
                    uint8_t* scales, size_t step, size_t scale_step = kCacheTile) {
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
      store(scales + 2 * (first / kBlock) * scale_step, to_fp16(scale));
      scatter(levels);
    }
  }
  return gain;
}

void store_entry(Format format, const float* values, int count, uint8_t* entry) {
  uint8_t* scales = entry + row_blocks(Format::q8_0, count) * kBlock;
  const float gain = store_strided(format, values, count, entry, scales, 1, 1);
  store(entry + entry_bytes(format, count) - sizeof gain, gain);
}

void load_entry(Format format, const uint8_t* entry, int count, float* values) {
  const uint8_t* scales = entry + row_blocks(Format::q8_0, count) * kBlock;
  const float gain = load<float>(entry + entry_bytes(format, count) - sizeof gain);
  for (int i = 0; i < count; i += kLanes) {
    Floats x;
    if (format == Format::q8_0) {
      uint16_t halves[kLanes] = {load<uint16_t>(scales + 2 * (i / kBlock))};
      x = to_floats(load_int8(entry + i)) * load_fp16(halves)[0];
    } else {
      x = format == Format::fp16 ? load_fp16(entry + 2 * i) : load(entry + 4 * i);
    }
    store_some(values + i, x * gain, count - i);
  }
}

void store_position(const TileLayout& layout, uint8_t* tile, int position, const float* key,
                    const float* value) {
  const size_t element = element_bytes(layout.format);
  float* gains = reinterpret_cast<float*>(tile + layout.gains_at);
  gains[position] = store_strided(layout.format, key, layout.key_width, tile + position * element,
                                  tile + scale_at(layout.key_width, 0, position), kCacheTile);
  gains[kCacheTile + position] = gains[position];
  if (layout.latent) return;
  uint8_t* values = tile + layout.values_at;
  gains[kCacheTile + position] = store_strided(
      layout.format, value, layout.value_width, values + position * layout.value_stride * element,
      values + scale_at(layout.value_stride, 0, position), 1);
}

// Positions up to `last`, as floats in the same arrangement.
void unpack_keys(const TileLayout& layout, const uint8_t* tile, int last, float* keys) {
  for (int i = 0; i < layout.key_width; ++i) {
    for (int position = 0; position < last; position += kLanes) {
      const int at = i * kCacheTile + position;
      if (layout.format == Format::q8_0) {
        store(keys + at, to_floats(load_int8(tile + at)) *
                             load_fp16(tile + scale_at(layout.key_width, i / kBlock, position)));
      } else {
        store(keys + at,
              layout.format == Format::fp16 ? load_fp16(tile + 2 * at) : load(tile + 4 * at));
      }
    }
  }
}

void values_from_keys(const TileLayout& layout, const float* keys, int last, float* values) {
  for (int position = 0; position < last; ++position) {
    float* row = values + position * layout.value_stride;
    for (int i = 0; i < layout.value_stride; ++i) {
      row[i] = i < layout.value_width ? keys[i * kCacheTile + position] : 0;
    }
  }
}

}  // namespace
}  // namespace numadeck
