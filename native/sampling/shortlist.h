// Narrows one row of scores down to the tokens that pass the filters.
#pragma once

#include "sampling/scores.h"

namespace numadeck::sampling {

// One pass finds each chunk's best score; after that, most chunks are never read again. The lists
// lie in memory that the thread keeps, so a thread may have only one shortlist at a time.
class Shortlist {
 public:
  Shortlist(const Passes& passes, Scores& scores, float temperature_scale = 1);

  float top_score() const { return top_; }
  int first_best_token();

  // Lists the tokens that score at least the k-th best. Lists nothing, and returns false, if that
  // is every token. The values are scores until `weigh` is called.
  bool list_top(int k);
  void weigh();
  // These list tokens with their weights, of which the largest is 1.
  void list_heavy(float lowest_weight);
  // The heaviest tokens that reach `share` of all weight, less those below `lowest_weight`.
  void list_nucleus(double share, float lowest_weight);

  // These shorten a list of weights.
  void keep_nucleus(double share);
  void keep_at_least(float lowest);

  // In token order.
  std::span<const int32_t> tokens() const { return {tokens_, count_}; }
  std::span<const float> values() const { return {values_, count_}; }
  // The sum of each chunk of the list.
  std::span<const float> listed_sums();

  // For all tokens, without listing them.
  std::span<const float> chunk_sums();
  std::span<const float> chunk_weights(int chunk);

 private:
  void list_scores(float lowest);
  // Returns how many chunks the list fills.
  int pad(float filler);
  float bound_on_top(int k);
  void keep_reaching(double needed);

  const Passes& passes_;
  Scores& scores_;
  const float scale_;
  float top_;
  size_t count_ = 0;
  int32_t* tokens_;
  float *values_, *spare_, *chunk_tops_, *sums_;
};

}  // namespace numadeck::sampling
