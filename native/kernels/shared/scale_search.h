// Finds the scales that round groups of weights best. Each lane takes one group, and nothing is
// fused, so every instruction set finds the same ones.
#pragma once

#include "kernels/shared/bytes.h"
#include "kernels/shared/math.h"
#include "quant/levels.h"

namespace numadeck {
namespace {

NUMADECK_INLINE Floats reciprocal(Floats scales) {
  return magnitude(scales) > 1e-37f ? 1.0f / scales : Floats{};
}

// Whole numbers from kLow to kHigh.
template <int kLow, int kHigh>
struct EvenLevels {
  static constexpr float kFarthest = kLow < 0 ? kLow : kHigh, kOtherEnd = 0, kStep = 0.125f;
  NUMADECK_INLINE static Floats level(Floats x) {
    return smaller(larger(x, splat(float{kLow})), splat(float{kHigh})) + kRounder - kRounder;
  }
  NUMADECK_INLINE static Ints code(Floats x) { return truncated(level(x)) - kLow; }
};

constexpr Table curve_thresholds() {
  int above[16] = {-128};
  for (int i = 1; i < 16; ++i) above[i] = (kCurveLevels[i - 1] + kCurveLevels[i] + 257) / 2 - 128;
  return Table(above, 128);
}

struct CurveLevels {
  static constexpr float kFarthest = kCurveLevels[0], kOtherEnd = kCurveLevels[15], kStep = 2;
  NUMADECK_INLINE static Ints code(Floats x) {
    constexpr Table kThresholds = curve_thresholds();
    const Ints at = truncated(smaller(larger(x + 128, Floats{}), splat(255.0f)));
    Ints found{};
    NUMADECK_UNROLL
    for (int step = 8; step > 0; step /= 2) {
      found |= step & ~(bits_as<Ints>(look_up(kThresholds, bits_as<Words>(found | step))) > at);
    }
    return found;
  }
  NUMADECK_INLINE static Floats level(Floats x) {
    constexpr Table kLevels(kCurveLevels, 127);
    return to_floats(bits_as<Ints>(look_up(kLevels, bits_as<Words>(code(x))))) - 127;
  }
};

struct Float4Levels {
  NUMADECK_INLINE static Ints code(Floats x) {
    Ints found = (x < 0) & 8;
    NUMADECK_UNROLL
    for (int i = 1; i < 8; ++i)
      found -= magnitude(x) > 0.5f * (kFloat4Levels[i - 1] + kFloat4Levels[i]);
    return found;
  }
  NUMADECK_INLINE static Floats level(Floats x) {
    constexpr Table kSizes(kFloat4Levels, 0);
    return with_sign_of(x, to_floats(bits_as<Ints>(look_up(kSizes, bits_as<Words>(code(x) & 7)))));
  }
};

struct Scales {
  Floats scale, offset;
};

// Value i of kLanes groups, and how much an error in it counts.
template <int kValues>
struct Groups {
  Floats values[kValues], weights[kValues];
  int stride;  // Between the roundings that are tried: more is quicker.

  // Tries several roundings, fits each one's scale by least squares, and keeps the best.
  template <class Levels>
  Scales around_zero() const {
    Floats extreme{};
    for (const Floats& x : values) extreme = magnitude(x) > magnitude(extreme) ? x : extreme;
    const Floats inverse = reciprocal(extreme);
    Floats best = extreme / Levels::kFarthest, best_fit{};
    const float ends[] = {Levels::kFarthest, Levels::kOtherEnd};
    for (float end : ends) {
      for (int step = -12; end != 0 && step <= 12; step += stride) {
        const Floats factor = inverse * (end + Levels::kStep * static_cast<float>(step));
        Floats cross{}, square{};
        for (int i = 0; i < kValues; ++i) {
          const Floats level = Levels::level(values[i] * factor), weighted = weights[i] * level;
          cross += weighted * values[i];
          square += weighted * level;
        }
        const Floats scale = cross * reciprocal(square), fit = scale * cross;
        const Ints is_better = fit > best_fit && magnitude(scale) < 65504.0f;
        best = is_better ? scale : best;
        best_fit = is_better ? fit : best_fit;
      }
    }
    return {best, Floats{}};
  }

  // The same with an offset, which is never above zero.
  template <class Levels>
  Scales with_offset() const {
    Floats low{}, high = values[0], total{}, sum{};
    for (int i = 0; i < kValues; ++i) {
      low = smaller(low, values[i]);
      high = larger(high, values[i]);
      total += weights[i];
      sum += weights[i] * values[i];
    }
    const Floats inverse = reciprocal(high - low), share = reciprocal(total), mean = sum * share;
    Scales best{(high - low) / Levels::kFarthest, low};
    Floats best_fit{};
    for (int step = -12; step <= 12; step += stride) {
      const Floats factor =
          inverse * (Levels::kFarthest + Levels::kStep * static_cast<float>(step));
      Floats levels{}, cross{}, square{};
      for (int i = 0; i < kValues; ++i) {
        const Floats level = Levels::level((values[i] - low) * factor);
        const Floats weighted = weights[i] * level;
        levels += weighted;
        cross += weighted * values[i];
        square += weighted * level;
      }
      const Floats middle = levels * share;
      Floats scale = (cross - levels * mean) * reciprocal(square - levels * middle);
      const Floats offset = smaller(mean - scale * middle, Floats{});
      scale = offset < 0 ? scale : cross * reciprocal(square);
      const Floats fit = scale * cross + offset * sum;
      const Ints is_better = fit > best_fit && scale > 0;
      best = {is_better ? scale : best.scale, is_better ? offset : best.offset};
      best_fit = is_better ? fit : best_fit;
    }
    return best;
  }

  // The better of the powers of two on either side of the largest value.
  Scales power_of_two() const {
    Ints top{};
    for (const Floats& x : values) top = larger(top, size_bits(x));
    const Floats lower = bits_as<Floats>(larger(top & 0x7f800000, splat(8 << 23))) * 0.125f;
    Floats errors[2] = {};
    for (int up = 0; up < 2; ++up) {
      const Floats factor = (up ? 0.5f : 1.0f) / lower;
      for (int i = 0; i < kValues; ++i) {
        const Floats error = Float4Levels::level(values[i] * factor) - values[i] * factor;
        errors[up] += weights[i] * error * error;
      }
    }
    return {4 * errors[1] < errors[0] ? 2 * lower : lower, Floats{}};
  }
};

}  // namespace
}  // namespace numadeck
