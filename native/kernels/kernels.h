// The arithmetic of one instruction set.
//
// Within one set, a result depends on its own inputs alone, never on which other rows or tokens
// were computed with it. That is what makes logits independent of threads, shards and batches.
#pragma once

#include "kernels/cache_tile.h"
#include "quant/formats.h"

namespace numadeck {

enum class Activation {
  silu,
  gelu,
  gelu_tanh,
  relu,
  relu2,
  sigmoid,
  softplus,
  tanh,
  identity,
  exponential
};

// As in operations.py.
struct Clamp {
  float limit, sharpness, offset;
};

inline constexpr int kMostTaps = 16;
inline constexpr int kStateStrip = 32;  // A head's state is stored as [strip][key][kStateStrip].

// Some tokens of one head of linear attention. Each array has a row for each token.
struct StateUpdate {
  int tokens, key_width, strips;
  const float *queries, *keys, *decays;
  const float* probes;  // keys * decays for the delta rule; otherwise null.
  const float* strengths;
  const float* values;  // In whole strips, as are the outputs.
  float* outputs;
};

// What a norm measures of a whole row, so that its parts can then be scaled apart.
struct RowScale {
  float mean, inverse_size;
};

inline constexpr int kGridRun = 16;

// For every kGridRun values of a row: each becomes scale * level + offset.
struct RowGrid {
  float *scales, *offsets;
};

inline constexpr int kMostFedBack = 128;

// Some columns of a matrix, each [rows] with `rows` a multiple of kRowTile.
struct Feedback {
  int columns, rows;
  const float *weights, *scales, *offsets;
  const float* shares;  // [j][k]: how much of column j's error a later column k makes up for.
  float* values;        // What to aim for in place of the weights, and then the rounded ones.
};

struct Kernels {
  int lanes;           // Rows in a panel.
  bool unsigned_int8;  // int8 weights are stored plus 128.

  // Loading. `widen` returns the largest magnitude, or infinity if a value is not finite.
  float (*widen)(Format plain, const uint8_t* source, int count, float* values);
  // `values` and `importance` (which may be null) are finite, and padded to whole blocks.
  void (*encode_row)(Format format, const float* values, const float* importance, int count,
                     uint8_t* row);
  // Its two halves, for whole blocks of a searched format: one writes the scales and fills in the
  // grid, and the other writes the codes of any values on that grid.
  void (*fit_row)(Format format, const float* values, const float* importance, int count,
                  uint8_t* row, RowGrid grid);
  void (*round_row)(Format format, const float* values, int count, uint8_t* row, RowGrid grid);
  // Rounds one column after another, each time moving the later ones to make up for it.
  void (*feed_back)(Format format, const Feedback& work);
  void (*decode_row)(const Panels& weights, int row, float* values);

  // Fills ceil(count / kBlock) blocks.
  void (*quantize_input)(const float* values, int count, ActivationBlock* blocks);
  // out[token * stride + row] for `rows` rows, a multiple of kRowTile. Each input is floats, or
  // ActivationBlocks if the format is quantized.
  void (*multiply)(const Panels& weights, int rows, const void* const* inputs, int tokens,
                   float* out, size_t stride);
  // The same over columns [first, last) alone, for a format that is not quantized.
  void (*multiply_columns)(const Panels& weights, int rows, int first, int last,
                           const void* const* inputs, int tokens, float* out, size_t stride);

  RowScale (*measure_row)(const float* values, int count, float epsilon, bool centered);
  // `weight` and `bias` may be null.
  void (*normalize)(const float* values, RowScale scale, const float* weight, const float* bias,
                    int count, float* out);
  // out = activation(values) * factors; `factors` may be null.
  void (*activate)(Activation activation, const float* values, const float* factors, int count,
                   float* out);
  // Prepares both for `activate`, in place.
  void (*clamp)(const Clamp& clamp, float* gate, float* up, int count);
  // out = scale * values + addend; `addend` may be null.
  void (*scale_add)(const float* values, float scale, const float* addend, int count, float* out);
  float (*dot)(const float* left, const float* right, int count);
  // `angles` holds count / 2 cosines, then as many sines.
  void (*rotate)(float* values, const float* angles, int count, bool adjacent_pairs);

  // out = activation(bias + sum of rows[tap] * weights[tap * stride]). A null row counts as zeros.
  void (*convolve)(const float* const* rows, int taps, const float* weights, size_t stride,
                   const float* bias, Activation activation, int count, float* out);
  // `before` may be `after`.
  void (*update_state)(const StateUpdate& update, const float* before, float* after);

  // One key or value of a cache that is read entry by entry: `entry_bytes` of them.
  void (*store_entry)(Format format, const float* values, int count, uint8_t* entry);
  void (*load_entry)(Format format, const uint8_t* entry, int count, float* values);
  void (*store_position)(const TileLayout& layout, uint8_t* tile, int position, const float* key,
                         const float* value);
  void (*attend_tile)(const TileAttention& attention, const TileQuery* queries, int count);
  void (*merge_partial)(float* total, const float* partial, int value_stride);

  // Reads a multiple of 1 KiB as fast as possible.
  void (*read_all)(const uint8_t* memory, size_t bytes);
};

}  // namespace numadeck
