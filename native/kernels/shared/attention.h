// Attention over one cache tile, and the online softmax that joins tiles.
#pragma once

#include "kernels/shared/cache.h"
#include "kernels/shared/float_tile.h"

namespace numadeck {
namespace {

NUMADECK_INLINE Floats alibi_bias(const TileAttention& attention, const TileQuery& query,
                                  Ints positions) {
  // Distances give the same softmax as positions, and stay small.
  const Floats bias = attention.alibi_in_bf16
                          ? rounded_to_bf16(rounded_to_bf16(to_floats(positions)) *
                                            rounded_to_bf16(splat(query.slope)))
                          : to_floats(positions - query.position) * query.slope;
  return bias * attention.alibi_scale;
}

// Turns scores [first, last) into weights. Unseen positions get exactly 0, so the range, which
// depends on the other queries, cannot change the result.
NUMADECK_INLINE void soften(const TileAttention& attention, const TileQuery& query, int first,
                            int last, float* scores) {
  const TileLayout& layout = *attention.layout;
  const float* gains = reinterpret_cast<const float*>(attention.tile + layout.gains_at);
  const bool sees_all = query.first <= first && query.last >= last;
  Floats top = splat(-kInfinity);
  for (int at = first; at < last; at += kLanes) {
    const Ints positions = lane_numbers() + at;
    Floats score = load(scores + at) * load(gains + at);
    if (query.slope != 0) score += alibi_bias(attention, query, positions + attention.start);
    if (!sees_all) {
      score = positions >= query.first ? score : splat(-kInfinity);
      score = positions < query.last ? score : splat(-kInfinity);
    }
    top = larger(top, score);
    store(scores + at, score);
  }
  const float top_score = largest_of(top);
  Floats sum{};
  for (int at = first; at < last; at += kLanes) {
    const Floats weight = exponential(load(scores + at) - top_score);
    sum += weight;
    store(scores + at, weight * load(gains + kCacheTile + at));
  }
  query.partial[layout.value_stride + kTopScore] = top_score;
  query.partial[layout.value_stride + kWeightSum] = sum_of(sum);
}

// Up to kFloatTokens queries, and the part of the tile that any of them sees.
struct QueryRows {
  int count, first, last;
  const float* queries[kFloatTokens];
  float *scores[kFloatTokens], *partials[kFloatTokens];

  int first_vector() const { return first / kLanes; }
  int last_vector() const { return (last + kLanes - 1) / kLanes; }
};

// q8_0 levels are multiplied as they are, a block at a time, so their scales cost one operation
// for each score instead of one for each level.
struct BlockScores {
  alignas(64) float values[kFloatTokens][kCacheTile];
  float* rows[kFloatTokens];

  BlockScores() {
    for (int r = 0; r < kFloatTokens; ++r) rows[r] = values[r];
  }
};

template <Format kFormat>
void score_keys(const VectorGrid& keys, int width, const QueryRows& rows) {
  const auto multiply = [&](int first, int last, float* const* out) {
    float_product<kFormat>(keys, rows.first_vector(), rows.last_vector(), rows.queries, rows.count,
                           first, last, out);
  };
  if constexpr (kFormat != Format::q8_0) return multiply(0, width, rows.scores);
  BlockScores unscaled;
  for (int first = 0; first < width; first += kBlock) {
    multiply(first, smaller(first + kBlock, width), unscaled.rows);
    for (int at = rows.first_vector() * kLanes; at < rows.last; at += kLanes) {
      const Floats scale = load_fp16(keys.data + scale_at(width, first / kBlock, at));
      for (int r = 0; r < rows.count; ++r) {
        const Floats so_far = first > 0 ? load(rows.scores[r] + at) : Floats{};
        store(rows.scores[r] + at, multiply_add(load(unscaled.values[r] + at), scale, so_far));
      }
    }
  }
}

template <Format kFormat>
void weigh_values(const VectorGrid& values, int width, const QueryRows& rows) {
  const auto multiply = [&](int first, int last, float* const* weights) {
    float_product<kFormat>(values, first / kLanes, last / kLanes, weights, rows.count, rows.first,
                           rows.last, rows.partials);
  };
  if constexpr (kFormat != Format::q8_0) return multiply(0, width, rows.scores);
  BlockScores scaled;
  for (int first = 0; first < width; first += kBlock) {
    for (int at = rows.first_vector() * kLanes; at < rows.last; at += kLanes) {
      const Floats scale = load_fp16(values.data + scale_at(width, first / kBlock, at));
      for (int r = 0; r < rows.count; ++r) {
        store(scaled.values[r] + at, load(rows.scores[r] + at) * scale);
      }
    }
    multiply(first, smaller(first + kBlock, width), scaled.rows);
  }
}

template <Format kFormat>
void attend_stored(const TileAttention& attention, const uint8_t* keys, const uint8_t* values,
                   const TileQuery* queries, int count) {
  constexpr size_t kBytes = element_bytes(kFormat);
  const TileLayout& layout = *attention.layout;
  // Reading the keys prefetches the values, and reading those the next tile's keys.
  const VectorGrid key_grid{keys, kCacheTile * kBytes, kLanes * kBytes, values - keys};
  const VectorGrid value_grid{
      values, layout.value_stride * kBytes, kLanes * kBytes,
      reinterpret_cast<intptr_t>(attention.next_tile) - reinterpret_cast<intptr_t>(values)};
  alignas(64) float scores[kFloatTokens][kCacheTile];
  for (; count > 0; count -= kFloatTokens, queries += kFloatTokens) {
    QueryRows rows{smaller(kFloatTokens, count), kCacheTile, 0, {}, {}, {}};
    for (int r = 0; r < rows.count; ++r) {
      rows.queries[r] = queries[r].query;
      rows.scores[r] = scores[r];
      rows.partials[r] = queries[r].partial;
      rows.first = smaller(rows.first, queries[r].first);
      rows.last = larger(rows.last, queries[r].last);
    }
    score_keys<kFormat>(key_grid, layout.key_width, rows);
    for (int r = 0; r < rows.count; ++r) {
      soften(attention, queries[r], rows.first_vector() * kLanes, rows.last_vector() * kLanes,
             scores[r]);
    }
    weigh_values<kFormat>(value_grid, layout.value_stride, rows);
  }
}

void attend_tile(const TileAttention& attention, const TileQuery* queries, int count) {
  const TileLayout& layout = *attention.layout;
  const uint8_t* tile = attention.tile;
  if (!layout.latent) {
    const auto attend = layout.format == Format::fp16   ? attend_stored<Format::fp16>
                        : layout.format == Format::q8_0 ? attend_stored<Format::q8_0>
                                                        : attend_stored<Format::fp32>;
    return attend(attention, tile, tile + layout.values_at, queries, count);
  }
  int last = 0;
  for (int i = 0; i < count; ++i) last = larger(last, queries[i].last);
  float *keys = attention.unpacked, *values = keys + kCacheTile * layout.key_width;
  unpack_keys(layout, tile, last, keys);
  values_from_keys(layout, keys, last, values);
  attend_stored<Format::fp32>(attention, reinterpret_cast<uint8_t*>(keys),
                              reinterpret_cast<uint8_t*>(values), queries, count);
}

void merge_partial(float* total, const float* partial, int value_stride) {
  float* own = total + value_stride;
  const float* other = partial + value_stride;
  const float gap = own[kTopScore] - other[kTopScore];
  const float shrink = exponential(splat(-__builtin_fabsf(gap)))[0];
  const float own_share = gap >= 0 ? 1 : shrink, other_share = gap >= 0 ? shrink : 1;
  for (int i = 0; i < value_stride; i += kLanes) {
    store(total + i,
          multiply_add(load(total + i), splat(own_share), load(partial + i) * other_share));
  }
  own[kTopScore] = larger(own[kTopScore], other[kTopScore]);
  own[kWeightSum] = own[kWeightSum] * own_share + other[kWeightSum] * other_share;
}

}  // namespace
}  // namespace numadeck
