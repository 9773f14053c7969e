#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "decoder/weights.h"

namespace numadeck {

// Which shard keeps each tile of each KV head. Unit `tile * kv_heads + head` covers every layer.
struct CachePlan {
  Format format = Format::fp16;
  int context = 0;
  std::vector<int> owners;

  // Filled in by the attention operations.
  TileLayout layout{};
  int kv_heads = 0;
  int layers = 0;
  std::vector<std::vector<int>> units;  // By shard, ascending.
  std::vector<int> slots;               // Each unit's index in its owner's list.

  int tiles() const { return ceil_div(context, kCacheTile); }
  int owner(int tile, int head) const { return owners[tile * kv_heads + head]; }
  // Returns the new layer's index.
  int add_layer(int kv_heads, int key_width, int value_width, bool latent, int shards);
};

// One sequence's keys and values. Earlier tiles come first, so memory grows with the sequence.
class KvCache {
 public:
  KvCache(std::shared_ptr<const CachePlan> plan, const std::vector<Shard>& shards);
  KvCache(const KvCache&) = delete;

  uint8_t* tile(int layer, int unit) const {
    const size_t index = static_cast<size_t>(plan_->slots[unit]) * plan_->layers + layer;
    return arenas_[plan_->owners[unit]].data() + index * plan_->layout.bytes;
  }
  const CachePlan& plan() const { return *plan_; }
  std::vector<Region> regions() const;

 private:
  std::shared_ptr<const CachePlan> plan_;
  std::deque<Arena> arenas_;
};

}  // namespace numadeck
