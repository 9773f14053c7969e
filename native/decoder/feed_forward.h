// What dense feed-forward blocks and experts share.
#pragma once

#include "decoder/step.h"

namespace numadeck {

// Normalises and quantizes the source of a feed-forward block, which `router` may read too.
Inputs stage_source(Step& step, const FeedForward& block, Matrix* router = nullptr);

// A feed-forward block's hidden layer. Where `down` allows it, each thread quantizes what it has
// computed; otherwise all of `down`'s threads would, from floats that are fresh on other cores.
class InnerLayer {
 public:
  // Of `matrices` experts.
  InnerLayer(Step& step, const FeedForward& block, int matrices = 1);

  const RowChunks& chunks() const { return chunks_; }
  // Writes a chunk of `count` rows, from `first_slot` on.
  void fill(int item, Chunk chunk, const Inputs& inputs, int count, int first_slot = 0,
            const int* picked = nullptr) const;
  // Waits for every shard's chunks.
  Inputs gather(int rows) const;

 private:
  Step& step_;
  const FeedForward& block_;
  int width_;
  bool is_handed_;
  RowChunks chunks_;
};

void prepare_feed_forward(Setup& setup, const FeedForward& block, int count, int per_token);

}  // namespace numadeck
