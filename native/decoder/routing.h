// Sends tokens to experts, and sorts their visits by expert.
#pragma once

#include "decoder/step.h"

namespace numadeck {

// A slot is one token's visit to one expert. Slots are sorted by expert, so that each expert's
// weights are read once for all its tokens. All of it lies in a shard's work space.
struct Assignment {
  int* chosen;  // [token][top_k]
  float* chosen_weights;
  int* token_slots;  // [token][top_k], ascending.
  int* slot_tokens;
  float* slot_weights;
  int* starts;  // [experts + 1]: each expert's first slot.
  int* active;  // The experts with a slot, ascending.
  int* active_count;
  float* partial_logits;  // [token][slice of the router's columns][expert]

  Assignment(Carver& carver, const RouteExperts& op, int tokens);
  int slots_of(int expert) const { return starts[expert + 1] - starts[expert]; }
};

void prepare_routing(Setup& setup, const RouteExperts& op);
// Every thread must call it. It returns once this shard's `slots` are complete.
void assign(Step& step, const RouteExperts& op, const Inputs& inputs, const Assignment& slots);

}  // namespace numadeck
