// Chooses one reply's tokens from logits, in time linear in the vocabulary.
#pragma once

#include <string>

#include "sampling/shortlist.h"

namespace numadeck::sampling {

struct Options {
  double temperature;  // 0 is greedy.
  int top_k;           // 0 is no limit.
  double top_p;
  float min_p;
  float repetition_penalty;
};

struct Choice {
  int token;
  int draws_used;
};

struct Candidates {
  std::vector<int32_t> tokens;
  std::vector<float> weights;
};

// Applies the mask, penalty, temperature, top-k, top-p and min-p, in that order. Filters keep every
// token that ties with the last one they need. For one thread at a time.
class Sampler {
 public:
  Sampler(const Options& options, std::span<const int32_t> prompt,
          std::span<const int32_t> suppressed, const std::string& isa);

  // The token counts as seen from now on. `draws` are uniform in [0, 1). Greedy choices use none;
  // up to a chunk of candidates use the first; more use one for the chunk and one within it.
  // Empty if no token is left. Throws std::overflow_error for an infinite score.
  std::optional<Choice> sample(std::span<const float> logits, Mask mask,
                               std::array<double, 2> draws);
  // The tokens that `sample` could choose, and their relative probabilities.
  Candidates candidates(std::span<const float> logits, Mask mask) const;

 private:
  bool is_greedy() const { return options_.temperature == 0; }
  float scale() const { return is_greedy() ? 1 : static_cast<float>(1 / options_.temperature); }
  // False if every token passes, and so none was listed.
  bool filter(Shortlist& list) const;
  Choice choose(Shortlist& list, int vocabulary, std::array<double, 2> draws) const;

  Options options_;
  const Passes& passes_;
  Adjustments adjustments_;
};

// The tokens that score at least the `count`-th best, in token order.
std::vector<int32_t> top_tokens(std::span<const float> scores, int count, const std::string& isa);

}  // namespace numadeck::sampling
