// Kernels over one row of activations.
#pragma once

#include "kernels/shared/math.h"

namespace numadeck {
namespace {

void quantize_input(const float* values, int count, ActivationBlock* blocks) {
  constexpr int kVectors = kBlock / kLanes;
  for (; count > 0; count -= kBlock, values += kBlock, ++blocks) {
    Floats x[kVectors];
    Ints top{};
    NUMADECK_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      x[i] = load_some(values + i * kLanes, count - i * kLanes);
      top = larger(top, size_bits(x[i]));
    }
    const float largest = bits_as<float>(largest_of(top));
    const float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
    // One reduction sums both halves: the first half's sum, at most 2,032, rides in the high bits.
    Words sums{};
    NUMADECK_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const Ints rounded = nearest(x[i] * inverse);
      store_int8(blocks->values + i * kLanes, rounded);
      sums += bits_as<Words>(rounded);
      if (i < kVectors / 2) sums += bits_as<Words>(rounded) << 16;
    }
    const uint32_t both = sum_of(sums);
    const int sum = static_cast<int16_t>(both);
    blocks->scale = largest * (1.0f / 127);
    blocks->minus_8_sum = -8 * sum;
    blocks->minus_128_sum = -128 * sum;
    const int first_half = static_cast<int16_t>((both - sum) >> 16);
#ifdef NUMADECK_HAS_SHORT_SUMS
    blocks->short_starts = FiveBitDot::starts_of(blocks->values);
    blocks->half_sums = (sum - first_half) << 16 | (first_half & 0xffff);
#else
    blocks->minus_8_first_half = -8.0f * first_half;
#endif
  }
}

float dot(const float* left, const float* right, int count) {
  Floats sums{};
  for (int i = 0; i < count; i += kLanes) {
    sums = multiply_add(load_some(left + i, count - i), load_some(right + i, count - i), sums);
  }
  return sum_of(sums);
}

RowScale measure_row(const float* values, int count, float epsilon, bool centered) {
  float mean = 0;
  double squares = 0;
  if (centered) {
    Floats sums{};
    for (int i = 0; i < count; i += kLanes) sums += load_some(values + i, count - i);
    mean = sum_of(sums) / static_cast<float>(count);
    float means[kLanes];
    store(means, splat(mean));
    sums = Floats{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats x = load_some(values + i, count - i) - load_some(means, count - i);
      sums = multiply_add(x, x, sums);
    }
    squares = sum_of(sums);
  } else {
    squares = dot(values, values, count);
  }
  if (squares == kInfinity) {
    squares = 0;
    for (int i = 0; i < count; ++i) squares += double{values[i] - mean} * (values[i] - mean);
  }
  return {mean, static_cast<float>(1 / __builtin_sqrt(squares / count + epsilon))};
}

void normalize(const float* values, RowScale scale, const float* weight, const float* bias,
               int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    const Floats x = load_some(values + i, left) - scale.mean;
    Floats y = x * scale.inverse_size;
    if (weight) y *= load_some(weight + i, left);
    if (bias) y += load_some(bias + i, left);
    store_some(out + i, y, left);
  }
}

NUMADECK_INLINE Floats activated(Activation activation, Floats x) {
  switch (activation) {
    case Activation::silu:
      return x / (1.0f + exponential(-x));
    case Activation::gelu:
      return 0.5f * x * (1.0f + error_function(x * 0.70710678f));
    case Activation::gelu_tanh:  // 1 + tanh(u) = 2 / (1 + exp(-2u))
      return x / (1.0f + exponential(-1.59576912f * x * (1.0f + 0.044715f * x * x)));
    case Activation::relu:
      return x < 0.0f ? Floats{} : x;
    case Activation::relu2:
      return x < 0.0f ? Floats{} : x * x;
    case Activation::sigmoid:
      return 1.0f / (1.0f + exponential(-x));
    case Activation::softplus:
      return softplus(x);
    case Activation::tanh:
      return 2.0f / (1.0f + exponential(-2.0f * x)) - 1.0f;
    case Activation::exponential:
      return exponential(x);
    case Activation::identity:
      break;
  }
  return x;
}

void clamp(const Clamp& clamp, float* gate, float* up, int count) {
  const Floats limit = splat(clamp.limit);
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    const Floats clipped = larger(-limit, smaller(limit, load_some(up + i, left)));
    store_some(gate + i, smaller(limit, load_some(gate + i, left)) * clamp.sharpness, left);
    store_some(up + i, (clipped + clamp.offset) * (1 / clamp.sharpness), left);
  }
}

void activate(Activation activation, const float* values, const float* factors, int count,
              float* out) {
  for (int i = 0; i < count; i += kLanes) {
    Floats y = activated(activation, load_some(values + i, count - i));
    if (factors) y *= load_some(factors + i, count - i);
    store_some(out + i, y, count - i);
  }
}

void scale_add(const float* values, float scale, const float* addend, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    Floats y = load_some(values + i, count - i) * scale;
    if (addend) y += load_some(addend + i, count - i);
    store_some(out + i, y, count - i);
  }
}

void rotate(float* values, const float* angles, int count, bool adjacent_pairs) {
  const int pairs = count / 2;
  const float* sines = angles + pairs;
  if (adjacent_pairs) {
    for (int i = 0; i < pairs; ++i) {
      const float x = values[2 * i], y = values[2 * i + 1];
      values[2 * i] = x * angles[i] - y * sines[i];
      values[2 * i + 1] = y * angles[i] + x * sines[i];
    }
    return;
  }
  for (int i = 0; i < pairs; i += kLanes) {
    const int left = pairs - i;
    const Floats x = load_some(values + i, left), y = load_some(values + pairs + i, left);
    const Floats cosine = load_some(angles + i, left), sine = load_some(sines + i, left);
    store_some(values + i, x * cosine - y * sine, left);
    store_some(values + pairs + i, y * cosine + x * sine, left);
  }
}

void read_all(const uint8_t* memory, size_t bytes) {
  constexpr int kStreams = 4;
  const size_t length = bytes / kStreams;
  Words seen{};
  for (size_t at = 0; at < length; at += 64) {
    NUMADECK_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const uint8_t* line = memory + stream * length + at;
      __builtin_prefetch(line + 1024);
      NUMADECK_UNROLL
      for (size_t part = 0; part < 64; part += sizeof seen) seen ^= load<Words>(line + part);
    }
  }
  [[maybe_unused]] volatile uint32_t keep_the_loads = sum_of(seen);
}

}  // namespace
}  // namespace numadeck
