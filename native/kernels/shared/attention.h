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

template <Format kFormat>
void attend_stored(const TileAttention& attention, const uint8_t* keys, const uint8_t* values,
                   const TileQuery* queries, int count) {
  constexpr size_t kBytes = row_bytes(kFormat, 1);
  const TileLayout& layout = *attention.layout;
  // Reading the keys prefetches the values, and reading those the next tile's keys.
  const VectorGrid key_grid{keys, kCacheTile * kBytes, kLanes * kBytes, values - keys};
  const VectorGrid value_grid{
      values, layout.value_stride * kBytes, kLanes * kBytes,
      reinterpret_cast<intptr_t>(attention.next_tile) - reinterpret_cast<intptr_t>(values)};
  alignas(64) float scores[kFloatTokens][kCacheTile];
  for (; count > 0; count -= kFloatTokens, queries += kFloatTokens) {
    const int rows = smaller(kFloatTokens, count);
    const float* query_rows[kFloatTokens];
    float *score_rows[kFloatTokens], *partials[kFloatTokens];
    int first = kCacheTile, last = 0;
    for (int r = 0; r < rows; ++r) {
      query_rows[r] = queries[r].query;
      score_rows[r] = scores[r];
      partials[r] = queries[r].partial;
      first = smaller(first, queries[r].first);
      last = larger(last, queries[r].last);
    }
    const int first_vector = first / kLanes, last_vector = (last + kLanes - 1) / kLanes;
    float_product<kFormat>(key_grid, first_vector, last_vector, query_rows, rows, 0,
                           layout.key_width, score_rows);
    for (int r = 0; r < rows; ++r) {
      soften(attention, queries[r], first_vector * kLanes, last_vector * kLanes, scores[r]);
    }
    float_product<kFormat>(value_grid, 0, layout.value_stride / kLanes, score_rows, rows, first,
                           last, partials);
  }
}

void attend_tile(const TileAttention& attention, const TileQuery* queries, int count) {
  const TileLayout& layout = *attention.layout;
  const uint8_t* tile = attention.tile;
  if (layout.format == Format::fp16 && !layout.latent) {
    return attend_stored<Format::fp16>(attention, tile, tile + layout.values_at, queries, count);
  }
  if (layout.format == Format::fp32 && !layout.latent) {
    return attend_stored<Format::fp32>(attention, tile, tile + layout.values_at, queries, count);
  }
  int last = 0;
  for (int i = 0; i < count; ++i) last = larger(last, queries[i].last);
  float *keys = attention.unpacked, *values = keys + kCacheTile * layout.key_width;
  unpack_keys(layout, tile, last, keys);
  unpack_values(layout, tile, keys, last, values);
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
