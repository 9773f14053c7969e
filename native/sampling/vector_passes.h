// Compiled once for each instruction set, under the rules of kernels/shared/.
#pragma once

#include "kernels/shared/vector.h"
#include "sampling/passes.h"

namespace numadeck::sampling {
namespace {

// Unlike the kernels' exponential, this fuses no operations, since not every CPU can. For x <= 0:
// within 2 units in the last place, and exactly 0 below -87.
NUMADECK_INLINE Floats unfused_exponential(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Floats bounded = larger(x, splat(-87.0f));
  const Floats shifted = bounded * kLog2E + kRounder, power = shifted - kRounder;
  const Floats rest = bounded - power * kLn2High - power * kLn2Low, square = rest * rest;
  // Taylor's series in pairs of terms, which do not wait for each other.
  const Floats low = rest * (1.0f / 6) + 0.5f, middle = rest * (1.0f / 120) + 1.0f / 24;
  const Floats high = rest * (1.0f / 5040) + 1.0f / 720;
  const Floats series = ((high * square + middle) * square + low) * square + rest + 1.0f;
  const Words bits = bits_as<Words>(series) + (bits_as<Words>(shifted) << 23);
  return x >= -87.0f ? bits_as<Floats>(bits) : Floats{};
}

// Each lane's bit in a word, for the vector that starts at bit `first`.
NUMADECK_INLINE Words lane_bits(int first) {
  return (Words{} + 1) << bits_as<Words>(lane_numbers() + first);
}

float largest(const float* scores) {
  constexpr int kChains = 4;
  Floats tops[kChains];
  for (Floats& top : tops) top = splat(-kInfinity);
  NUMADECK_UNROLL
  for (int i = 0; i < kChunk / kLanes; ++i) {
    tops[i % kChains] = larger(load(scores + i * kLanes), tops[i % kChains]);
  }
  return largest_of(larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])));
}

void raise(const float* scores, float* tops) {
  NUMADECK_UNROLL
  for (int i = 0; i < kChunk; i += kLanes)
    store(tops + i, larger(load(scores + i), load(tops + i)));
}

// For a memcpy of this size, compilers choose a string instruction that is slow to start.
void copy(const float* scores, float* out) {
  NUMADECK_UNROLL
  for (int i = 0; i < kChunk; i += kLanes) store(out + i, load(scores + i));
}

void copy_allowed(const float* scores, const uint32_t* allowed, float* out) {
  for (int word = 0; word < kChunkWords; ++word, scores += kWordBits, out += kWordBits) {
    const Words bits = Words{} + allowed[word];
    NUMADECK_UNROLL
    for (int i = 0; i < kWordBits; i += kLanes) {
      store(out + i, (bits & lane_bits(i)) == 0 ? splat(-kInfinity) : load(scores + i));
    }
  }
}

void mark(const float* scores, float lowest, uint32_t* marked) {
  for (int word = 0; word < kChunkWords; ++word, scores += kWordBits) {
    Words bits{};
    NUMADECK_UNROLL
    for (int i = 0; i < kWordBits; i += kLanes) {
      bits |= bits_as<Words>(load(scores + i) >= lowest) & lane_bits(i);
    }
    marked[word] = sum_of(bits);
  }
}

void weigh(const float* scores, float top, float scale, float* weights) {
  for (int i = 0; i < kChunk; i += kLanes) {
    store(weights + i, unfused_exponential((load(scores + i) - top) * scale));
  }
}

// Sixteen running sums, however wide a vector is.
float sum(const float* weights) {
  constexpr int kChains = 16 / kLanes;
  Floats sums[kChains] = {};
  NUMADECK_UNROLL
  for (int i = 0; i < kChunk / kLanes; ++i) sums[i % kChains] += load(weights + i * kLanes);
  for (int half = kChains / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sum_of(sums[0]);
}

constexpr Passes kPasses{largest, raise, copy, copy_allowed, mark, weigh, sum};

}  // namespace
}  // namespace numadeck::sampling
