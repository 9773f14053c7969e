// The recurrent state of all sequences. A slot holds one copy of it, for all layers.
#pragma once

#include <deque>
#include <vector>

#include "decoder/weights.h"

namespace numadeck {

inline constexpr int kNoSlot = -1;

// Where one operation's parts lie in every slot.
struct StatePlace {
  size_t floats = 0;            // Of one part, in whole cache lines.
  std::vector<int> bounds;      // Shard i keeps, and computes, parts [bounds[i], bounds[i + 1]).
  std::vector<size_t> offsets;  // Of each shard's first part.

  int parts_of(int shard) const { return bounds[shard + 1] - bounds[shard]; }
};

// Lower slots lie first in each shard's memory, which appears as they are written.
class StatePool {
 public:
  StatePool(const std::vector<Shard>& shards, int slots);

  // Divides the parts among the shards, in proportion to their threads.
  StatePlace add(int parts, size_t floats);
  // Once everything has been added.
  void allocate();

  bool is_empty() const { return is_empty_; }
  int slots() const { return slots_; }
  // Null for kNoSlot.
  float* part(const StatePlace& place, int slot, int shard, int index) const {
    if (slot == kNoSlot) return nullptr;
    return reinterpret_cast<float*>(arenas_[shard].data()) + slot * slot_floats_[shard] +
           place.offsets[shard] + (index - place.bounds[shard]) * place.floats;
  }
  std::vector<Region> regions() const;

 private:
  std::vector<Shard> shards_;
  int slots_;
  bool is_empty_ = true;
  std::vector<size_t> slot_floats_;
  std::deque<Arena> arenas_;
};

}  // namespace numadeck
