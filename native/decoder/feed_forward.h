// What dense feed-forward blocks and experts share.
#pragma once

#include "decoder/step.h"

namespace numadeck {

// Normalises and quantizes the source of a feed-forward block, and later its hidden layer.
Inputs stage_source(Step& step, const FeedForward& block);
Inputs stage_inner(Step& step, const FeedForward& block, int rows);

// Writes a chunk of a feed-forward block's hidden layer, to rows from `first_slot` on.
void fill_inner(Step& step, const FeedForward& block, int item, Chunk chunk, const Inputs& inputs,
                int count, int first_slot = 0, const int* picked = nullptr);
void prepare_feed_forward(Setup& setup, const FeedForward& block, int count, int per_token);

}  // namespace numadeck
