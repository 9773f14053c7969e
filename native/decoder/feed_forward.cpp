#include "decoder/feed_forward.h"

#include <cmath>

#include "decoder/checks.h"

namespace numadeck {

void prepare_feed_forward(Setup& setup, const FeedForward& block, int count, int per_token) {
  const int width = block.source->width, inner = block.up.weight->rows;
  check_norm(block.norm, width);
  check_linear(block.up, count, width, inner);
  check_linear(block.down, count, inner, block.target->width);
  setup.needs.stage(setup.batch, 1, *block.up.weight, block.norm.has_value());
  setup.needs.stage(setup.batch, per_token, *block.down.weight, false);
  if (block.gate) {
    check_linear(*block.gate, count, width, inner);
    require(block.gate->weight->row_bounds == block.up.weight->row_bounds,
            "gate and up must be divided alike");
    setup.needs.stage(setup.batch, 1, *block.gate->weight, block.norm.has_value());
  }
  Needs::raise(setup.needs.inner_floats, padded_width(inner) * setup.batch * per_token);
}

Inputs stage_source(Step& step, const FeedForward& block) {
  const bool quantize = is_quantized(block.up.weight->format) ||
                        (block.gate && is_quantized(block.gate->weight->format));
  const Inputs inputs = step.stage(*block.source, step.batch.tokens, block.norm, quantize);
  step.observe(*block.up.weight, inputs);
  if (block.gate) step.observe(*block.gate->weight, inputs);
  return inputs;
}

void fill_inner(Step& step, const FeedForward& block, int item, Chunk chunk, const Inputs& inputs,
                int count, int first_slot, const int* picked) {
  const Buffer inner = step.scratch.inner(block.up.weight->rows);
  const float* gate =
      block.gate ? step.multiply(*block.gate, item, chunk, inputs, count, 0, 0, picked) : nullptr;
  const float* up = step.multiply(block.up, item, chunk, inputs, count, 1, 0, picked);
  for (int i = 0; i < count; ++i) {
    const int at = i * kChunkRows;
    if (count > 8)
      inner.prefetch_later_row(step.worker.shard, first_slot + i, chunk.first, chunk.rows);
    step.kernels.activate(block.activation, (gate ? gate : up) + at, gate ? up + at : nullptr,
                          chunk.rows, inner.row(step.worker.shard, first_slot + i) + chunk.first);
    inner.publish(step.worker.shard, first_slot + i, chunk.first, chunk.rows);
  }
}

Inputs stage_inner(Step& step, const FeedForward& block, int rows) {
  step.worker.global_barrier();  // `down` reads the rows of every shard.
  Matrix& down = *block.down.weight;
  const Inputs inputs =
      step.stage(step.scratch.inner(down.columns), rows, {}, is_quantized(down.format));
  step.observe(down, inputs);
  return inputs;
}

void FeedForward::prepare(Setup& setup) {
  prepare_feed_forward(setup, *this, 1, 1);
  require(!output_gate || output_gate->length == source->width,
          "an output gate does not match its input");
  Needs::raise(setup.needs.shard_bytes, setup.batch * sizeof(float));
}

void FeedForward::run(Step& step) const {
  const int tokens = step.batch.tokens;
  const Inputs inputs = stage_source(step, *this);
  float* openings = reinterpret_cast<float*>(step.shard.work);
  for (int token = step.worker.index; output_gate && token < tokens;
       token += step.worker.shard_size) {
    const float logit = step.kernels.dot(inputs.floats + token * inputs.stride,
                                         step.local(output_gate), source->width);
    openings[token] = 1 / (1 + std::exp(-logit));
  }
  const RowChunks up_chunks(*up.weight, step.worker);
  step.worker.for_each(up_chunks.count(), [&](int task) {
    fill_inner(step, *this, 0, up_chunks[task], inputs, tokens);
  });

  const Inputs inner = stage_inner(step, *this, tokens);
  const RowChunks down_chunks(*down.weight, step.worker);
  step.worker.for_each(down_chunks.count(), [&](int task) {
    const Chunk chunk = down_chunks[task];
    const float* values = step.multiply(down, 0, chunk, inner, tokens, 0);
    for (int token = 0; token < tokens; ++token) {
      step.write(*target, token, chunk.first, chunk.rows, values + token * kChunkRows,
                 output_gate ? scale * openings[token] : scale, accumulate);
    }
  });
}

}  // namespace numadeck
