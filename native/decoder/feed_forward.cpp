#include "decoder/feed_forward.h"

#include <cmath>

#include "decoder/checks.h"

namespace numadeck {
namespace {

bool can_hand_over(const FeedForward& block) {
  const Matrix& up = *block.up.weight;
  return reads_only_blocks(*block.down.weight) && std::ranges::all_of(up.row_bounds, [&](int at) {
           return at % kBlock == 0 || at == up.rows;
         });
}

}  // namespace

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

Inputs stage_source(Step& step, const FeedForward& block, Matrix* router) {
  Matrix* const readers[] = {block.up.weight, block.gate ? block.gate->weight : nullptr, router};
  const bool quantize = std::ranges::any_of(
      readers, [](const Matrix* each) { return each && is_quantized(each->format); });
  return step.stage(*block.source, step.batch.tokens, block.norm, quantize);
}

InnerLayer::InnerLayer(Step& step, const FeedForward& block, int matrices)
    : step_(step),
      block_(block),
      width_(block.up.weight->rows),
      is_handed_(can_hand_over(block)),
      chunks_(*block.up.weight, step, matrices, is_handed_ ? kBlock : kRowTile) {}

void InnerLayer::fill(int item, Chunk chunk, const Inputs& inputs, int count, int first_slot,
                      const int* picked) const {
  const Buffer inner = step_.scratch.inner(width_);
  const int shard = step_.worker.shard;
  float* gate = block_.gate ? step_.multiply(*block_.gate, item, chunk, inputs, count, 0, 0, picked)
                            : nullptr;
  float* up = step_.multiply(block_.up, item, chunk, inputs, count, 1, 0, picked);
  for (int i = 0; i < count; ++i) {
    const int at = i * kChunkRows, slot = first_slot + i;
    if (gate && block_.clamp) step_.kernels.clamp(*block_.clamp, gate + at, up + at, chunk.rows);
    const auto activate = [&](float* out) {
      step_.kernels.activate(block_.activation, (gate ? gate : up) + at, gate ? up + at : nullptr,
                             chunk.rows, out);
    };
    if (is_handed_) {
      alignas(kCacheLine) float values[kSingleChunkRows];
      activate(values);
      step_.hand_over(width_, slot, chunk.first, chunk.rows, values);
    } else {
      if (count > 8) inner.prefetch_later_row(shard, slot, chunk.first, chunk.rows);
      activate(inner.row(shard, slot) + chunk.first);
      inner.publish(shard, slot, chunk.first, chunk.rows);
    }
  }
}

Inputs InnerLayer::gather(int rows) const {
  step_.barrier(Reach::all);
  if (is_handed_) return step_.take_over(width_, rows);
  return step_.stage(step_.scratch.inner(width_), rows, {},
                     is_quantized(block_.down.weight->format));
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
  const InnerLayer layer(step, *this);
  step.share(layer.chunks().count(),
             [&](int task) { layer.fill(0, layer.chunks()[task], inputs, tokens); });

  const Inputs inner = layer.gather(tokens);
  const RowChunks down_chunks(*down.weight, step);
  step.share(down_chunks.count(), [&](int task) {
    const Chunk chunk = down_chunks[task];
    const float* values = step.multiply(down, 0, chunk, inner, tokens, 0);
    for (int token = 0; token < tokens; ++token) {
      step.write(*target, token, chunk.first, chunk.rows, values + token * kChunkRows,
                 output_gate ? scale * openings[token] : scale, accumulate);
    }
  });
}

}  // namespace numadeck
