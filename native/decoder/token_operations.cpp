// Operations that work on each token's row alone. Every shard computes its own copy.
#include "decoder/checks.h"
#include "decoder/step.h"

namespace numadeck {
namespace {

void read_row(const Step& step, const Matrix& table, int row, float* values) {
  const int tile = row / kRowTile * kRowTile;
  step.kernels.decode_row(table.panels(step.worker.shard, 0, tile), row - tile, values);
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
  check_norm(norm, source->width);
  check_norm(norm, target->width);
  Needs::raise(setup.needs.thread_bytes, target->width * sizeof(float));
}

void Normalize::run(Step& step) const {
  float* normed = reinterpret_cast<float*>(step.thread.work);
  step.share(step.batch.tokens, [&](int token) {
    float* out = target->row(step.worker.shard, token);
    step.normalize(norm, source->row(step.worker.shard, token), normed);
    step.kernels.scale_add(normed, 1, accumulate ? out : nullptr, target->width, out);
  });
}

}  // namespace numadeck
