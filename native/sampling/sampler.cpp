#include "sampling/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "kernels/dispatch.h"

namespace numadeck::sampling {
namespace {

const Passes& passes_for(const std::string& isa) {
  kernels_for(isa);  // Refuses a set that this CPU lacks.
#if defined(__x86_64__)
  if (isa != "portable") return kAvx2Passes;
#endif
  return kPortablePasses;
}

bool has_a_token(const Shortlist& list) {
  if (list.top_score() == INFINITY) throw std::overflow_error("a score is infinite");
  return list.top_score() > -INFINITY;
}

int pick(std::span<const float> weights, double draw) {
  // A point in (0, total] can land on no entry of weight zero.
  const double point = (1 - draw) * std::accumulate(weights.begin(), weights.end(), 0.0);
  int index = 0;
  for (double sum = weights[0]; sum < point && index + 1 < std::ssize(weights);) {
    sum += weights[++index];
  }
  return index;
}

}  // namespace

Sampler::Sampler(const Options& options, std::span<const int32_t> prompt,
                 std::span<const int32_t> suppressed, const std::string& isa)
    : options_(options), passes_(passes_for(isa)), adjustments_(options.repetition_penalty) {
  const auto is_share = [](double value) { return value >= 0 && value <= 1; };
  if (!(std::isnormal(scale()) && scale() > 0 && is_share(options.top_p) &&
        is_share(options.min_p) && std::isnormal(options.repetition_penalty) &&
        options.repetition_penalty > 0)) {
    throw std::invalid_argument("a sampling option is out of range");
  }
  for (int token : prompt) adjustments_.penalise(token);
  for (int token : suppressed) adjustments_.suppress(token);
}

std::optional<Choice> Sampler::sample(std::span<const float> logits, Mask mask,
                                      std::array<double, 2> draws) {
  Scores scores(passes_, logits, adjustments_, mask);
  Shortlist list(passes_, scores, scale());
  if (!has_a_token(list)) return std::nullopt;
  const Choice choice = choose(list, scores.size(), draws);
  adjustments_.penalise(choice.token);
  return choice;
}

Choice Sampler::choose(Shortlist& list, int vocabulary, std::array<double, 2> draws) const {
  if (is_greedy()) return {list.first_best_token(), 0};
  if (!filter(list)) {
    if (vocabulary <= kChunk) return {pick(list.chunk_weights(0), draws[0]), 1};
    const int chunk = pick(list.chunk_sums(), draws[0]);
    return {chunk * kChunk + pick(list.chunk_weights(chunk), draws[1]), 2};
  }
  const auto weights = list.values();
  if (weights.size() <= kChunk) return {list.tokens()[pick(weights, draws[0])], 1};
  const size_t first = kChunk * pick(list.listed_sums(), draws[0]);
  const auto chunk = weights.subspan(first, std::min<size_t>(kChunk, weights.size() - first));
  return {list.tokens()[first + pick(chunk, draws[1])], 2};
}

bool Sampler::filter(Shortlist& list) const {
  if (list.list_top(options_.top_k)) {
    list.weigh();
    if (options_.top_p < 1) list.keep_nucleus(options_.top_p);
    if (options_.min_p > 0) list.keep_at_least(options_.min_p);
  } else if (options_.top_p < 1) {
    list.list_nucleus(options_.top_p, options_.min_p);
  } else if (options_.min_p > 0) {
    list.list_heavy(options_.min_p);
  } else {
    return false;
  }
  return true;
}

Candidates Sampler::candidates(std::span<const float> logits, Mask mask) const {
  Scores scores(passes_, logits, adjustments_, mask);
  Shortlist list(passes_, scores, scale());
  if (!has_a_token(list)) return {};
  if (is_greedy()) return {{list.first_best_token()}, {1}};
  if (!filter(list)) list.list_heavy(0);
  return {{list.tokens().begin(), list.tokens().end()},
          {list.values().begin(), list.values().end()}};
}

std::vector<int32_t> top_tokens(std::span<const float> values, int count, const std::string& isa) {
  if (count < 1) throw std::invalid_argument("the count of tokens must be positive");
  const Passes& passes = passes_for(isa);
  const Adjustments none;
  Scores scores(passes, values, none, std::nullopt);
  Shortlist list(passes, scores);
  if (list.list_top(count)) return {list.tokens().begin(), list.tokens().end()};
  std::vector<int32_t> all(values.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

}  // namespace numadeck::sampling
