// Routed experts. Every shard holds a slice of every expert.
//
// A token's experts are added in ascending order, whatever else is in the batch and however the
// work is shared out.
#include "decoder/feed_forward.h"
#include "decoder/routing.h"

namespace numadeck {
namespace {

// A shard's rows of `down`, if each expert's are tasks of their own; otherwise 0. They are when
// rows alone would be too few tasks, and for one token, which then reads each matrix in one
// stretch.
int rows_by_expert(const Matrix& down, int shard, int64_t threads, int tokens) {
  const int rows = down.row_bounds[shard + 1] - down.row_bounds[shard];
  return tokens == 1 || ceil_div(rows, kRowTile) < 2 * threads ? round_up(rows, kRowTile) : 0;
}

// One of the tasks that take each chosen expert's chunks in turn. Its prefetching runs on into the
// next expert.
Chunk chunk_of(int task, const RowChunks& chunks, const Assignment& slots) {
  Chunk chunk = chunks[task % chunks.count()];
  const int next = task / chunks.count() + 1;
  if (next < *slots.active_count) chunk.next_item = slots.active[next];
  return chunk;
}

// Each task takes some rows through all the experts.
void narrow_by_rows(Step& step, const FeedForward& experts, const Assignment& slots,
                    const Inputs& inner) {
  const int tokens = step.batch.tokens;
  const RowChunks chunks(*experts.down.weight, step);
  step.share(chunks.count(), [&](int task) {
    const Chunk chunk = chunks[task];
    float* totals = step.thread.chunks[1];
    std::fill_n(totals, tokens * kChunkRows, 0.0f);
    for (int expert : std::span(slots.active, *slots.active_count)) {
      const int first = slots.starts[expert], visits = slots.slots_of(expert);
      const float* values = step.multiply(experts.down, expert, chunk, inner, visits, 0, first);
      for (int i = 0; i < visits; ++i) {
        float* total = totals + slots.slot_tokens[first + i] * kChunkRows;
        step.kernels.scale_add(values + i * kChunkRows, slots.slot_weights[first + i], total,
                               chunk.rows, total);
      }
    }
    for (int token = 0; token < tokens; ++token) {
      step.write(*experts.target, token, chunk.first, chunk.rows, totals + token * kChunkRows,
                 experts.scale, experts.accumulate);
    }
  });
}

// Each task takes some rows of one expert into `results`, which is [slot][stride]. Sums follow.
void narrow_by_expert(Step& step, const RouteExperts& op, const Assignment& slots,
                      const Inputs& inner, float* results, size_t stride) {
  const FeedForward& experts = op.experts;
  const Matrix& down = *experts.down.weight;
  const int first_row = down.row_bounds[step.worker.shard], top_k = op.routing.top_k;
  const auto result = [&](int slot, Chunk chunk) {
    return results + slot * stride + (chunk.first - first_row);
  };
  const RowChunks chunks(down, step, *slots.active_count);
  step.share(*slots.active_count * chunks.count(), [&](int task) {
    const Chunk chunk = chunk_of(task, chunks, slots);
    const int expert = slots.active[task / chunks.count()];
    const int first = slots.starts[expert], visits = slots.slots_of(expert);
    const float* values = step.multiply(experts.down, expert, chunk, inner, visits, 0, first);
    for (int i = 0; i < visits; ++i) {
      std::copy_n(values + i * kChunkRows, chunk.rows, result(first + i, chunk));
    }
  });
  step.barrier(Reach::shard);

  const RowChunks sums(down, step, step.batch.tokens);
  step.share(step.batch.tokens * sums.count(), [&](int task) {
    const Chunk chunk = sums[task % sums.count()];
    const int token = task / sums.count();
    alignas(kCacheLine) float total[kSingleChunkRows];
    std::fill_n(total, chunk.rows, 0.0f);
    for (int slot : std::span(slots.token_slots + token * top_k, top_k)) {
      step.kernels.scale_add(result(slot, chunk), slots.slot_weights[slot], total, chunk.rows,
                             total);
    }
    step.write(*experts.target, token, chunk.first, chunk.rows, total, experts.scale,
               experts.accumulate);
  });
}

}  // namespace

void RouteExperts::prepare(Setup& setup) {
  prepare_routing(setup, *this);
  prepare_feed_forward(setup, experts, count(), routing.top_k);
  for (int shard = 0; shard < std::ssize(setup.shards); ++shard) {
    for (int tokens : {1, setup.batch}) {
      const size_t rows =
          rows_by_expert(*experts.down.weight, shard, setup.shards[shard].cpus.size(), tokens);
      Carver measure;
      Assignment(measure, *this, tokens);
      measure.take<float>(rows * tokens * routing.top_k);
      Needs::raise(setup.needs.shard_bytes, measure.bytes());
    }
  }
}

void RouteExperts::run(Step& step) const {
  Carver carver(step.shard.work);
  const Assignment slots(carver, *this, step.batch.tokens);
  const Inputs inputs = stage_source(step, experts, router.weight);
  assign(step, *this, inputs, slots);
  if (step.choices) {
    const int visits = step.batch.tokens * routing.top_k;
    if (step.worker.id == 0) std::copy_n(slots.chosen, visits, step.choices);
    step.choices += visits;
  }

  const InnerLayer layer(step, experts, *slots.active_count);
  const int chunks = layer.chunks().count();
  step.share(*slots.active_count * chunks, [&](int task) {
    const int expert = slots.active[task / chunks], first = slots.starts[expert];
    layer.fill(expert, chunk_of(task, layer.chunks(), slots), inputs, slots.slots_of(expert), first,
               slots.slot_tokens + first);
  });

  const Inputs inner = layer.gather(step.batch.tokens * routing.top_k);
  const size_t rows = rows_by_expert(*experts.down.weight, step.worker.shard,
                                     step.worker.shard_size, step.batch.tokens);
  if (rows == 0) return narrow_by_rows(step, experts, slots, inner);
  narrow_by_expert(step, *this, slots, inner, carver.take<float>(rows * inner.rows), rows);
}

}  // namespace numadeck
