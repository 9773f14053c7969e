#include <algorithm>
#include <cmath>

#include "checks/checks.h"
#include "numa/arena.h"
#include "quant/codebook.h"
#include "quant/interleave.h"

namespace numadeck::checks {
namespace {

constexpr double kRounding = 0x1p-24;

const Kernels& reference() { return kernels_for("portable"); }

class PackedRows {
 public:
  PackedRows(const Kernels& kernels, Format format, int rows, int columns,
             const std::vector<uint8_t>& source)
      : data_(rows * panel_row_bytes(format, columns)),
        scales_(rows * row_blocks(format, columns)),
        codebook_(with_folded_entries(format, codebook_for(format))),
        panels{format, columns, data_.data(), scales_.data(), codebook_.data()} {
    for (int row = 0; row < rows; row += kRowTile) {
      interleave(&source[row * row_bytes(format, columns)],
                 {format, columns, &data_[row * panel_row_bytes(format, columns)],
                  &scales_[row * row_blocks(format, columns)]},
                 kernels);
    }
  }

 private:
  std::vector<uint8_t> data_;
  std::vector<float> scales_;
  std::vector<uint32_t> codebook_;

 public:
  const Panels panels;
};

void check_encoding(const InstructionSet& set, Random& random) {
  for (Format format : kFormats) {
    if (!is_encodable(format)) continue;
    for (float spread : {0.0f, 1e-7f, 1e-4f, 1.0f, 5000.0f}) {
      const int columns = 200 + random.between(0, 40);
      std::vector<float> values = random.normal(columns, spread + 1e-45f);
      values[3] = -(values[20] = 6 * spread);  // A tie for the extreme.
      values.resize(256);
      std::vector<uint8_t> ours(row_bytes(format, columns)), expected(ours.size());
      set.kernels->encode_row(format, values.data(), nullptr, columns, ours.data());
      reference().encode_row(format, values.data(), nullptr, columns, expected.data());
      expect(ours == expected, set.name + " encode_row");
      std::vector<float> importance = random.normal(values.size());
      for (float& each : importance) each *= each;
      set.kernels->encode_row(format, values.data(), importance.data(), columns, ours.data());
      reference().encode_row(format, values.data(), importance.data(), columns, expected.data());
      expect(ours == expected, set.name + " encode_row, weighted");
      if (is_quantized(format)) continue;
      std::vector<float> widened(columns), expected_values(columns);
      expect(set.kernels->widen(format, ours.data(), columns, widened.data()) ==
                     reference().widen(format, ours.data(), columns, expected_values.data()) &&
                 widened == expected_values,
             set.name + " widen");
    }
  }
}

void check_product(const InstructionSet& set, Random& random, Format format, int tokens) {
  const int rows = kRowTile * random.between(1, 5), columns = random.between(1, 700);
  const std::vector<uint8_t> source = random.rows(format, rows, columns);
  const PackedRows ours(*set.kernels, format, rows, columns, source);
  const PackedRows expected(reference(), format, rows, columns, source);

  std::vector<std::vector<float>> inputs;
  std::vector<std::vector<ActivationBlock>> blocks;
  std::vector<const void*> pointers;
  for (int token = 0; token < tokens; ++token) {
    auto& values = inputs.emplace_back(random.normal(columns));
    if (token == 1) std::ranges::fill(values, -1e5f);  // The largest sums.
    auto& quantized = blocks.emplace_back(ceil_div(columns, kBlock));
    set.kernels->quantize_input(values.data(), columns, quantized.data());
    for (int i = 0; is_quantized(format) && i < columns; ++i) {
      const ActivationBlock& block = quantized[i / kBlock];
      const float rounded = block.scale * block.values[i % kBlock];
      expect(std::abs(rounded - values[i]) <= 0.501f * block.scale, set.name + " quantize_input");
      values[i] = rounded;
    }
    pointers.push_back(is_quantized(format) ? static_cast<void*>(quantized.data()) : values.data());
  }
  std::vector<float> out(tokens * rows), alone(rows), weights(columns), own_weights(columns);
  set.kernels->multiply(ours.panels, rows, pointers.data(), tokens, out.data(), rows);
  set.kernels->multiply(ours.panels, rows, &pointers.back(), 1, alone.data(), rows);
  expect(std::equal(alone.begin(), alone.end(), out.end() - rows), set.name + " multiply, alone");

  for (int row = 0; row < rows; ++row) {
    reference().decode_row(expected.panels, row, weights.data());
    set.kernels->decode_row(ours.panels, row, own_weights.data());
    expect(weights == own_weights, set.name + " decode_row");
    for (int token = 0; token < tokens; ++token) {
      double sum = 0, size = 0;
      for (int i = 0; i < columns; ++i) {
        sum += double{weights[i]} * inputs[token][i];
        size += std::abs(double{weights[i]} * inputs[token][i]);
      }
      expect(std::abs(out[token * rows + row] - sum) <= (columns + 64) * kRounding * size + 1e-8,
             set.name + " multiply, format " + std::to_string(static_cast<int>(format)));
    }
  }
}

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::gelu:
      return x / 2 * (1 + std::erf(x / std::sqrt(2.0)));
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case Activation::relu:
      return std::max(0.0, x);
    case Activation::relu2:
      return std::max(0.0, x) * x;
    case Activation::sigmoid:
      return 1 / (1 + std::exp(-x));
    case Activation::softplus:
      return std::max(0.0, x) + std::log1p(std::exp(-std::abs(x)));
    case Activation::tanh:
      return std::tanh(x);
    default:
      return x;
  }
}

void check_rows(const InstructionSet& set, Random& random, int count, float spread) {
  const auto x = random.normal(count, spread), a = random.normal(count), b = random.normal(count);
  std::vector<float> out(count);
  const auto compare = [&](const char* kernel, double size, auto&& exact) {
    for (int i = 0; i < count; ++i) {
      expect(std::abs(out[i] - exact(i)) <= 2e-6 * (size + std::abs(exact(i))),
             set.name + " " + kernel);
    }
  };
  for (Activation activation : kActivations) {
    set.kernels->activate(activation, x.data(), a.data(), count, out.data());
    compare("activate", 1, [&](int i) { return activated(activation, x[i]) * a[i]; });
  }
  set.kernels->scale_add(x.data(), 0.3f, a.data(), count, out.data());
  compare("scale_add", 1, [&](int i) { return 0.3 * x[i] + a[i]; });
  for (bool centered : {false, true}) {
    double mean = 0, variance = 0;
    for (float value : x) mean += centered ? double{value} / count : 0;
    for (float value : x) variance += (value - mean) * (value - mean) / count;
    const RowScale scale = set.kernels->measure_row(x.data(), count, 1e-5f, centered);
    set.kernels->normalize(x.data(), scale, a.data(), b.data(), count, out.data());
    compare("normalize", 4,
            [&](int i) { return (x[i] - mean) / std::sqrt(variance + 1e-5) * a[i] + b[i]; });
  }
  const int pairs = count / 2;
  for (bool adjacent : {false, true}) {
    out = x;
    set.kernels->rotate(out.data(), a.data(), count, adjacent);
    compare("rotate", 4 * spread, [&](int i) {
      const int pair = adjacent ? i / 2 : i % pairs;
      const bool second = adjacent ? i % 2 : i >= pairs;
      const int partner = adjacent ? i ^ 1 : (i + pairs) % count;
      return double{x[i]} * a[pair] + (second ? 1.0 : -1.0) * x[partner] * a[pairs + pair];
    });
  }
}

void check_attention(const InstructionSet& set, Random& random, Format format, bool latent) {
  const int key_width = random.between(20, 80), value_width = random.between(1, 20 + 60 * !latent);
  const int length = kCacheTile + random.between(1, kCacheTile), first = random.between(0, 100);
  const float slope = random.coin() ? 0.05f : 0;
  const float size = random.coin() ? 1 : 1e6f;  // Beyond fp16.
  const TileLayout layout = tile_layout(format, key_width, value_width, latent);
  std::vector<float> tiles(2 * layout.bytes / sizeof(float));
  const auto tile = [&](int index) {
    return reinterpret_cast<uint8_t*>(tiles.data()) + index * layout.bytes;
  };
  const std::vector<float> query = random.normal(key_width, 0.2f / size);
  std::vector<double> exact(value_width);
  double total = 0;
  for (int at = 0; at < length; ++at) {
    const auto key = random.normal(key_width, size);
    const auto value = latent ? key : random.normal(value_width, size);
    set.kernels->store_position(layout, tile(at / kCacheTile), at % kCacheTile, key.data(),
                                value.data());
    const double weight = at < first
                              ? 0
                              : std::exp(std::inner_product(key.begin(), key.end(), query.begin(),
                                                            double{slope} * at));
    total += weight;
    for (int i = 0; i < value_width; ++i) exact[i] += weight * value[i];
  }

  std::vector<float> unpacked(kCacheTile * (key_width + layout.value_stride)), partials[2];
  for (int index = 0; index < 2; ++index) {
    partials[index].resize(layout.value_stride + kPartialExtra);
    const TileQuery row{query.data(),      partials[index].data(),
                        index ? 0 : first, index ? length - kCacheTile : kCacheTile,
                        length - 1,        slope};
    set.kernels->attend_tile(
        {&layout, tile(index), tile(1), index * kCacheTile, 1, false, unpacked.data()}, &row, 1);
  }
  set.kernels->merge_partial(partials[0].data(), partials[1].data(), layout.value_stride);
  const double bound = format == Format::fp32 ? 1e-5 : format == Format::fp16 ? 2e-3 : 4e-2;
  for (int i = 0; i < value_width; ++i) {
    const double ours = partials[0][i] / partials[0][layout.value_stride + kWeightSum];
    expect(std::abs(ours - exact[i] / total) <= bound * size, set.name + " attention");
  }
}

void check_state(const InstructionSet& set, Random& random, bool corrects) {
  const int tokens = random.between(1, 5), width = random.between(1, 20), values = 2 * kStateStrip;
  const auto queries = random.normal(tokens * width), keys = random.normal(tokens * width, 0.2f);
  const auto inputs = random.normal(tokens * values), strengths = random.normal(tokens, 0.5f);
  auto decays = random.normal(tokens * width, 0.5f), probes = keys;
  for (size_t i = 0; i < keys.size(); ++i) probes[i] *= decays[i];
  std::vector<float> state = random.normal(width * values), outputs(inputs.size());
  std::vector<double> exact(state.begin(), state.end());
  set.kernels->update_state(
      {tokens, width, 2, queries.data(), keys.data(), decays.data(),
       corrects ? probes.data() : nullptr, strengths.data(), inputs.data(), outputs.data()},
      state.data(), state.data());
  for (int at = 0; at < tokens * values; ++at) {
    const int token = at / values, value = at % values, row = token * width;
    double* cells = &exact[value / kStateStrip * width * kStateStrip + value % kStateStrip];
    double known = 0, output = 0;
    for (int i = 0; i < width; ++i)
      known += keys[row + i] * (cells[i * kStateStrip] *= decays[row + i]);
    const double change = strengths[token] * (inputs[at] - corrects * known);
    for (int i = 0; i < width; ++i)
      output += queries[row + i] * (cells[i * kStateStrip] += keys[row + i] * change);
    expect(std::abs(outputs[at] - output) <= 1e-5, set.name + " update_state");
  }
}

}  // namespace

void check_kernels(const InstructionSet& set) {
  Random random(0);
  check_encoding(set, random);
  for (Format format : kFormats) {
    for (int tokens : {1, 2, 3, 4, 5, 6, 13}) check_product(set, random, format, tokens);
  }
  for (int count : {6, 16, 70, 258}) {
    for (float spread : {3.0f, 1e5f}) check_rows(set, random, count, spread);
  }
  for (int repeat = 0; repeat < 8; ++repeat) check_state(set, random, repeat % 2);
  for (Format format : kCacheFormats) {
    for (int repeat = 0; repeat < 8; ++repeat) check_attention(set, random, format, repeat % 2);
  }
}

}  // namespace numadeck::checks
