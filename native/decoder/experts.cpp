// Routed experts. Every shard routes for itself, and holds a slice of every expert.
#include <cmath>
#include <numeric>

#include "decoder/checks.h"
#include "decoder/feed_forward.h"

namespace numadeck {
namespace {

// A slot is one token's visit to one expert. Slots are sorted by expert, so that each expert's
// weights are read once for all its tokens.
struct Assignment {
  int* chosen;  // [token][top_k]
  float* chosen_weights;
  int* slot_tokens;
  float* slot_weights;
  int* starts;  // [experts + 1]: each expert's first slot.
  int* active;  // The experts with a slot, ascending.
  int* active_count;

  Assignment(Carver& carver, size_t slots, int experts)
      : chosen(carver.take<int>(slots)),
        chosen_weights(carver.take<float>(slots)),
        slot_tokens(carver.take<int>(slots)),
        slot_weights(carver.take<float>(slots)),
        starts(carver.take<int>(experts + 1)),
        active(carver.take<int>(experts)),
        active_count(carver.take<int>(1)) {}

  int slots_of(int expert) const { return starts[expert + 1] - starts[expert]; }

  void sort_by_expert(int slots, int top_k, int experts) {
    std::fill_n(starts, experts + 1, 0);
    for (int i = 0; i < slots; ++i) ++starts[chosen[i]];
    *active_count = 0;
    for (int expert = 0; expert < experts; ++expert) {
      if (starts[expert] > 0) active[(*active_count)++] = expert;
    }
    std::partial_sum(starts, starts + experts + 1, starts);
    for (int i = slots - 1; i >= 0; --i) {
      const int slot = --starts[chosen[i]];
      slot_tokens[slot] = i / top_k;
      slot_weights[slot] = chosen_weights[i];
    }
  }
};

constexpr float kTaken = -INFINITY;

// The index of the first highest rank, which it marks as taken.
int take_best(float* ranks, int count) {
  float* best = std::max_element(ranks, ranks + count);
  *best = kTaken;
  return static_cast<int>(best - ranks);
}

// `work` has room for 3 * experts floats.
void route(const RouteExperts::Routing& routing, const float* logits, const float* bias,
           int experts, float* work, int* chosen, float* weights) {
  float *scores = work, *ranks = scores + experts, *group_ranks = ranks + experts;
  const float top = *std::max_element(logits, logits + experts);
  for (int i = 0; i < experts; ++i) {
    scores[i] = routing.sigmoid ? 1 / (1 + std::exp(-logits[i])) : std::exp(logits[i] - top);
  }
  const float total = routing.sigmoid ? 1 : std::accumulate(scores, scores + experts, 0.0f);
  for (int i = 0; i < experts; ++i) {
    scores[i] /= total;
    // A NaN must not be chosen twice; it still reaches the output through its weight.
    ranks[i] = std::isnan(scores[i]) ? 0 : scores[i] + (bias ? bias[i] : 0);
  }

  if (routing.groups > 1) {
    const int size = experts / routing.groups;
    for (int group = 0; group < routing.groups; ++group) {
      float best = kTaken, second = kTaken;
      for (float rank : std::span(ranks + group * size, size)) {
        second = std::max(second, std::min(best, rank));
        best = std::max(best, rank);
      }
      group_ranks[group] = size > 1 ? best + second : best;
    }
    for (int kept = 0; kept < routing.top_groups; ++kept) take_best(group_ranks, routing.groups);
    for (int group = 0; group < routing.groups; ++group) {
      if (group_ranks[group] != kTaken) std::fill_n(ranks + group * size, size, kTaken);
    }
  }

  float sum = 1e-20f;
  for (int i = 0; i < routing.top_k; ++i) {
    chosen[i] = take_best(ranks, experts);
    sum += weights[i] = scores[chosen[i]];
  }
  for (int i = 0; routing.renormalize && i < routing.top_k; ++i) weights[i] /= sum;
}

}  // namespace

void RouteExperts::prepare(Setup& setup) {
  const int count = router_logits->width;
  require(routing.groups >= 1 && count % routing.groups == 0 && routing.top_groups >= 1 &&
              routing.top_groups <= routing.groups && routing.top_k >= 1 &&
              routing.top_k <= count / routing.groups * routing.top_groups,
          "the routing cannot choose that many experts");
  require(!routing.selection_bias || routing.selection_bias->length == count,
          "the selection bias does not match the experts");
  prepare_feed_forward(setup, experts, count, routing.top_k);
  Carver measure;
  Assignment(measure, size_t{1} * setup.batch * routing.top_k, count);
  Needs::raise(setup.needs.shard_bytes, measure.bytes());
  Needs::raise(setup.needs.thread_bytes, 3 * count * sizeof(float));
}

void RouteExperts::run(Step& step) const {
  Worker& worker = step.worker;
  const int tokens = step.batch.tokens, count = router_logits->width, top_k = routing.top_k;
  Carver carver(step.shard.work);
  Assignment slots(carver, tokens * top_k, count);
  const auto route_token = [&](int token) {
    route(routing, router_logits->row(worker.shard, token), step.local(routing.selection_bias),
          count, reinterpret_cast<float*>(step.thread.work), slots.chosen + token * top_k,
          slots.chosen_weights + token * top_k);
  };
  if (tokens > 1) {
    worker.for_each(tokens, route_token);
    worker.shard_barrier();  // Sorting needs every token's choice.
  }
  if (worker.index == 0) {
    if (tokens == 1) route_token(0);
    slots.sort_by_expert(tokens * top_k, top_k, count);
  }
  const Inputs inputs = stage_source(step, experts);
  worker.shard_barrier();  // The slots now exist.

  const int active = *slots.active_count;
  const RowChunks up_chunks(*experts.up.weight, worker, active);
  worker.for_each(active * up_chunks.count(), [&](int task) {
    const int expert = slots.active[task / up_chunks.count()], first = slots.starts[expert];
    fill_inner(step, experts, expert, up_chunks[task % up_chunks.count()], inputs,
               slots.slots_of(expert), first, slots.slot_tokens + first);
  });

  const Inputs inner = stage_inner(step, experts, tokens * top_k);
  const RowChunks down_chunks(*experts.down.weight, worker);
  worker.for_each(down_chunks.count(), [&](int task) {
    const Chunk chunk = down_chunks[task];
    float* totals = step.thread.chunks[1];
    std::fill_n(totals, tokens * kChunkRows, 0.0f);
    // Ascending experts give each token one order of additions, whatever else is in the batch.
    for (int expert : std::span(slots.active, active)) {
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

}  // namespace numadeck
