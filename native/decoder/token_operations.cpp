// Operations that work on each token's row alone. Every shard computes its own copy.
#include <cmath>

#include "decoder/checks.h"
#include "decoder/step.h"

namespace numadeck {
namespace {

void read_row(const Step& step, const Matrix& table, int row, float* values) {
  const int tile = row / kRowTile * kRowTile;
  step.kernels.decode_row(table.panels(step.worker.shard, 0, tile), row - tile, values);
  if (!table.factors.empty())
    step.kernels.scale_add(values, table.factors[0], nullptr, table.columns, values);
}

}  // namespace

void Embed::prepare(Setup& setup) {
  for (const Matrix* each : {table, positions}) {
    require(!each || (each->columns == target->width && each->input_orders.empty()),
            "an embedding does not match its output");
  }
  require(!positions || positions->rows >= setup.context,
          "the context is longer than the learned positions");
  Needs::raise(setup.needs.thread_bytes, target->width * sizeof(float));
}

void Embed::run(Step& step) const {
  float* position = positions ? reinterpret_cast<float*>(step.thread.work) : nullptr;
  step.share(step.batch.tokens, [&](int token) {
    float* values = target->row(step.worker.shard, token);
    read_row(step, *table, step.batch.token_ids[token], values);
    if (position) read_row(step, *positions, step.batch.positions[token], position);
    step.kernels.scale_add(values, scale, position, target->width, values);
  });
}

void Normalize::prepare(Setup& setup) {
  const int width = source->width, group = norm.width();
  Norm whole = norm;
  if (norm.weight && norm.weight->length == width) whole.group = width;
  check_norm(whole, whole.width());
  require(group > 0 && width % group == 0 && target->width == width,
          "a norm does not match its input");
  Needs::raise(setup.needs.thread_bytes, group * sizeof(float));
}

void Normalize::run(Step& step) const {
  float* normed = reinterpret_cast<float*>(step.thread.work);
  const int group = norm.width(), groups = source->width / group;
  const bool has_own_weights = norm.weight && norm.weight->length > group;
  step.share(int64_t{step.batch.tokens} * groups, [&](int task) {
    const int token = task / groups, first = task % groups * group;
    float* out = target->row(step.worker.shard, token) + first;
    step.normalize(norm, source->row(step.worker.shard, token) + first, normed,
                   has_own_weights ? first : 0);
    step.kernels.scale_add(normed, 1, accumulate ? out : nullptr, group, out);
  });
}

void Multiply::prepare(Setup& setup) {
  const int gates = gate ? gate->width : fixed_gate ? fixed_gate->length : 1;
  width = std::max({target->width, gates, values ? values->width : 1});
  require(width % target->width == 0 && width % gates == 0 &&
              (!values || width % values->width == 0) && (values || gate || fixed_gate),
          "the factors of a product do not match");
  Needs::raise(setup.needs.thread_bytes, 2 * sizeof(float) * width);
}

void Multiply::run(Step& step) const {
  const int shard = step.worker.shard;
  const int gates = gate ? gate->width : fixed_gate ? fixed_gate->length : 0;
  float *product = reinterpret_cast<float*>(step.thread.work), *factors = product + width;
  step.share(step.batch.tokens, [&](int token) {
    if (!values) std::fill_n(product, width, 1.0f);
    for (int at = 0; values && at < width; at += values->width) {
      std::copy_n(values->row(shard, token), values->width, product + at);
    }
    const float* raw = gate ? gate->row(shard, token) : step.local(fixed_gate);
    if (gates == width) {
      step.kernels.activate(activation, raw, product, width, product);
    } else if (gates > 0) {
      step.kernels.activate(activation, raw, nullptr, gates, factors);
      for (int i = 0, size = width / gates; i < gates; ++i) {
        step.kernels.scale_add(product + i * size, factors[i], nullptr, size, product + i * size);
      }
    }
    float* out = target->row(shard, token);
    for (int at = 0; at < width; at += target->width) {
      step.kernels.scale_add(product + at, scale, accumulate || at > 0 ? out : nullptr,
                             target->width, out);
    }
  });
}

void Match::prepare(Setup&) {
  require(left->width == right->width && left->width % target->width == 0 && target != left &&
              target != right,
          "the rows to match do not fit");
}

void Match::run(Step& step) const {
  const int shard = step.worker.shard, size = left->width / target->width;
  step.share(int64_t{step.batch.tokens} * target->width, [&](int task) {
    const int token = task / target->width, part = task % target->width;
    const float product = scale * step.kernels.dot(left->row(shard, token) + part * size,
                                                   right->row(shard, token) + part * size, size);
    const float root = std::sqrt(std::max(std::abs(product), 1e-6f));
    target->row(shard, token)[part] = product == 0 ? 0 : std::copysign(root, product);
  });
}

}  // namespace numadeck
