#include "decoder/routing.h"

#include <cmath>
#include <numeric>

#include "decoder/checks.h"

namespace numadeck {
namespace {

// Up to here, every shard routing every token is quicker than a barrier across nodes.
constexpr int kFewTokens = 16;
constexpr int kMostSlices = 16, kLeastSlice = 128;

// A router has too few rows for many threads, so its columns are cut too. The cut depends on the
// shape alone, which keeps the order of additions.
int slice_columns(const Matrix& router) {
  if (is_quantized(router.format)) return router.columns;
  return round_up(ceil_div(router.columns, kMostSlices), kLeastSlice);
}

int slice_count(const Matrix* router) {
  return router ? ceil_div(router->columns, slice_columns(*router)) : 1;
}

constexpr float kTaken = -INFINITY;

// The index of the first highest rank, which it marks as taken.
int take_best(float* ranks, int count) {
  float* best = std::max_element(ranks, ranks + count);
  *best = kTaken;
  return static_cast<int>(best - ranks);
}

// Turns logits into scores, in place.
void score(const Kernels& kernels, const RouteExperts::Routing& routing, float* values, int count) {
  using Scoring = RouteExperts::Scoring;
  for (int i = 0; routing.softcap > 0 && i < count; ++i) {
    values[i] = routing.softcap * std::tanh(values[i] / routing.softcap);
  }
  if (routing.scoring == Scoring::sigmoid) {
    kernels.activate(Activation::sigmoid, values, nullptr, count, values);
  } else if (routing.scoring == Scoring::root_softplus) {
    kernels.activate(Activation::softplus, values, nullptr, count, values);
    for (int i = 0; i < count; ++i) values[i] = std::sqrt(values[i]);
  } else {
    const float top = *std::max_element(values, values + count);
    for (int i = 0; i < count; ++i) values[i] -= top;
    kernels.activate(Activation::exponential, values, nullptr, count, values);
    kernels.scale_add(values, 1 / std::accumulate(values, values + count, 0.0f), nullptr, count,
                      values);
  }
}

// An expert that is named twice takes both shares, and another fills its place with no weight.
void take_named(const float* named, int top_k, const float* scores, float* ranks, int experts,
                int* chosen, float* weights) {
  int count = 0;
  for (float name : std::span(named, top_k)) {
    const int expert = name >= 0 && name < experts ? static_cast<int>(name) : 0;
    const int at = static_cast<int>(std::find(chosen, chosen + count, expert) - chosen);
    if (at == count) weights[count++] = 0;
    chosen[at] = expert;
    weights[at] += scores[expert];
    ranks[expert] = kTaken;
  }
  for (; count < top_k; weights[count++] = 0) chosen[count] = take_best(ranks, experts);
}

// Overwrites the logits.
void route(const Step& step, const RouteExperts::Routing& routing, int token, float* scores,
           int experts, int* chosen, float* weights) {
  float *ranks = reinterpret_cast<float*>(step.thread.work), *group_ranks = ranks + experts;
  const float* bias = step.local(routing.selection_bias);
  score(step.kernels, routing, scores, experts);
  for (int i = 0; i < experts; ++i) {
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

  if (routing.chosen) {
    take_named(routing.chosen->row(step.worker.shard, token), routing.top_k, scores, ranks, experts,
               chosen, weights);
  }
  for (int i = 0; !routing.chosen && i < routing.top_k; ++i) {
    chosen[i] = take_best(ranks, experts);
    weights[i] = scores[chosen[i]];
  }
  const float sum = std::accumulate(weights, weights + routing.top_k, 1e-20f);
  for (int i = 0; i < routing.top_k; ++i) {
    if (routing.renormalize) weights[i] /= sum;
    if (routing.expert_scales) weights[i] *= step.local(routing.expert_scales)[chosen[i]];
  }
}

void sort_by_expert(const Assignment& slots, int tokens, int top_k, int experts) {
  std::fill_n(slots.starts, experts + 1, 0);
  for (int i = 0; i < tokens * top_k; ++i) ++slots.starts[slots.chosen[i]];
  *slots.active_count = 0;
  for (int expert = 0; expert < experts; ++expert) {
    if (slots.starts[expert] > 0) slots.active[(*slots.active_count)++] = expert;
  }
  std::partial_sum(slots.starts, slots.starts + experts + 1, slots.starts);
  for (int i = tokens * top_k - 1; i >= 0; --i) {
    const int slot = slots.token_slots[i] = --slots.starts[slots.chosen[i]];
    slots.slot_tokens[slot] = i / top_k;
    slots.slot_weights[slot] = slots.chosen_weights[i];
    if (i % top_k == 0) std::sort(slots.token_slots + i, slots.token_slots + i + top_k);
  }
}

void multiply_router(Step& step, const Linear& router, const Inputs& inputs, int first, int count,
                     float* partials) {
  const Matrix& matrix = *router.weight;
  const int slices = slice_count(&matrix), columns = slice_columns(matrix);
  const RowChunks chunks(0, matrix.rows, step, slices);
  step.share(chunks.count() * slices, [&](int task) {
    const int slice = task % slices;
    Chunk chunk = chunks[task / slices];
    chunk.first_column = slice * columns;
    if (slices > 1) chunk.columns = std::min(columns, matrix.columns - chunk.first_column);
    const float* values = step.multiply(router, 0, chunk, inputs, count, 0, first);
    for (size_t i = 0; i < static_cast<size_t>(count); ++i) {
      std::copy_n(values + i * kChunkRows, chunk.rows,
                  partials + ((first + i) * slices + slice) * matrix.rows + chunk.first);
    }
  });
  step.reordered_for[0] = nullptr;
}

}  // namespace

Assignment::Assignment(Carver& carver, const RouteExperts& op, int tokens) {
  const size_t visits = size_t{1} * tokens * op.routing.top_k, experts = op.count();
  chosen = carver.take<int>(visits);
  chosen_weights = carver.take<float>(visits);
  token_slots = carver.take<int>(visits);
  slot_tokens = carver.take<int>(visits);
  slot_weights = carver.take<float>(visits);
  starts = carver.take<int>(experts + 1);
  active = carver.take<int>(experts);
  active_count = carver.take<int>(1);
  partial_logits = carver.take<float>(experts * tokens * slice_count(op.router.weight));
}

void prepare_routing(Setup& setup, const RouteExperts& op) {
  const RouteExperts::Routing& routing = op.routing;
  const int count = op.count();
  if (op.router.weight) {
    check_linear(op.router, 1, op.experts.source->width, count);
    setup.needs.stage(setup.batch, 1, *op.router.weight, op.experts.norm.has_value());
  }
  require(op.router.weight ? !op.logits : op.logits && op.logits->width == count,
          "experts need a router, or its logits");
  require(!routing.chosen || (routing.chosen->width == routing.top_k && routing.groups == 1),
          "the named experts do not match the routing");
  require(routing.groups >= 1 && count % routing.groups == 0 && routing.top_groups >= 1 &&
              routing.top_groups <= routing.groups && routing.top_k >= 1 &&
              routing.top_k <= count / routing.groups * routing.top_groups,
          "the routing cannot choose that many experts");
  for (const Vector* each : {routing.selection_bias, routing.expert_scales}) {
    require(!each || each->length == count, "a bias or scale does not match the experts");
  }
  Needs::raise(setup.needs.thread_bytes, 2 * count * sizeof(float));
}

void assign(Step& step, const RouteExperts& op, const Inputs& inputs, const Assignment& slots) {
  const int tokens = step.batch.tokens, experts = op.count(), top_k = op.routing.top_k;
  const int own = step.worker.shard, shards = step.scratch.shard_count();
  const bool is_divided = tokens > kFewTokens && shards > 1;
  const int first = is_divided ? tokens * own / shards : 0;
  const int count = is_divided ? tokens * (own + 1) / shards - first : tokens;
  if (!op.logits) {
    multiply_router(step, op.router, inputs, first, count, slots.partial_logits);
    step.barrier(Reach::shard);
  }

  const int slices = slice_count(op.router.weight);
  const auto route_token = [&](size_t token) {
    float* logits = slots.partial_logits + token * slices * experts;
    if (op.logits) std::copy_n(op.logits->row(own, token), experts, logits);
    for (int slice = 1; slice < slices; ++slice) {
      step.kernels.scale_add(logits + slice * experts, 1, logits, experts, logits);
    }
    const size_t at = token * top_k;
    route(step, op.routing, static_cast<int>(token), logits, experts, slots.chosen + at,
          slots.chosen_weights + at);
    for (int shard = 0; is_divided && shard < shards; ++shard) {
      if (shard == own) continue;
      Carver carver(step.scratch[shard].work);
      const Assignment other(carver, op, tokens);
      std::copy_n(slots.chosen + at, top_k, other.chosen + at);
      std::copy_n(slots.chosen_weights + at, top_k, other.chosen_weights + at);
    }
  };
  if (tokens > 1) {
    step.share(count, [&](int task) { route_token(first + task); });
    step.barrier(is_divided ? Reach::all : Reach::shard);
  }
  if (step.worker.index == 0) {
    if (tokens == 1) route_token(0);
    sort_by_expert(slots, tokens, top_k, experts);
  }
  step.barrier(Reach::shard);
}

}  // namespace numadeck
