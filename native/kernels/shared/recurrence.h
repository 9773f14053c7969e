// Convolutions, and the state of linear attention.
#pragma once

#include "kernels/shared/elementwise.h"

namespace numadeck {
namespace {

void convolve(const float* const* rows, int taps, const float* weights, size_t stride,
              const float* bias, Activation activation, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    Floats sum = bias ? load_some(bias + i, left) : Floats{};
    for (int tap = 0; tap < taps; ++tap) {
      const Floats x = rows[tap] ? load_some(rows[tap] + i, left) : Floats{};
      sum = multiply_add(x, load_some(weights + tap * stride + i, left), sum);
    }
    store_some(out + i, activated(activation, sum), left);
  }
}

constexpr int kStripVectors = kStateStrip / kLanes;

// A strip stays in the first cache for all the tokens. One pass over it applies a token, reads its
// output, and probes for the next, so a prompt does the very sums that single tokens do.
template <bool kCorrects>
void update_strip(const StateUpdate& update, int strip, const float* before, float* after) {
  const size_t width = update.key_width, value_stride = update.strips * kStateStrip;
  Floats known[kStripVectors] = {};
  for (size_t i = 0; kCorrects && i < width; ++i) {
    const Floats probe = splat(update.probes[i]);
    for (int line = 0; line < kStateStrip; line += 16) {
      __builtin_prefetch(before + i * kStateStrip + line + 1024);
      __builtin_prefetch(after + i * kStateStrip + line, 1);
    }
    NUMADECK_UNROLL
    for (int n = 0; n < kStripVectors; ++n) {
      known[n] = multiply_add(probe, load(before + i * kStateStrip + n * kLanes), known[n]);
    }
  }
  for (int token = 0; token < update.tokens; ++token, before = after) {
    const size_t at = token * value_stride + strip * kStateStrip;
    const float *queries = update.queries + token * width, *keys = update.keys + token * width;
    const float* decays = update.decays + token * width;
    const float* probes =
        kCorrects ? update.probes + smaller(token + 1, update.tokens - 1) * width : nullptr;
    Floats change[kStripVectors], output[kStripVectors] = {};
    NUMADECK_UNROLL
    for (int n = 0; n < kStripVectors; ++n) {
      change[n] = (load(update.values + at + n * kLanes) - known[n]) * update.strengths[token];
      known[n] = Floats{};
    }
    for (size_t i = 0; i < width; ++i) {
      const Floats decay = splat(decays[i]), key = splat(keys[i]), query = splat(queries[i]);
      const Floats probe = kCorrects ? splat(probes[i]) : Floats{};
      NUMADECK_UNROLL
      for (int n = 0; n < kStripVectors; ++n) {
        const size_t cell = i * kStateStrip + n * kLanes;
        const Floats state = multiply_add(key, change[n], load(before + cell) * decay);
        store(after + cell, state);
        output[n] = multiply_add(query, state, output[n]);
        if constexpr (kCorrects) known[n] = multiply_add(probe, state, known[n]);
      }
    }
    NUMADECK_UNROLL
    for (int n = 0; n < kStripVectors; ++n) store(update.outputs + at + n * kLanes, output[n]);
  }
}

void update_state(const StateUpdate& update, const float* before, float* after) {
  const auto run = update.probes ? update_strip<true> : update_strip<false>;
  for (int strip = 0; strip < update.strips; ++strip) {
    const size_t at = size_t{1} * strip * update.key_width * kStateStrip;
    run(update, strip, before + at, after + at);
  }
}

}  // namespace
}  // namespace numadeck
