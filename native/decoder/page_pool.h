// The keys and values of all sequences, for the layers that share one kind of cache.
#pragma once

#include <deque>
#include <vector>

#include "decoder/weights.h"

namespace numadeck {

struct PoolPlan {
  int pages;
  std::vector<int> owners;  // The shard of each KV head of each page.
};

struct CachePlan {
  Format format = Format::fp16;
  int context = 0;  // The longest sequence.
  std::vector<PoolPlan> pools;
  int slots = 0;
};

struct CacheShape {
  int kv_heads, key_width, value_width;
  bool latent;
  int window;      // 0 sees everything.
  int stride = 0;  // For a pool of entries instead of tiles, the positions that make one.

  bool operator==(const CacheShape&) const = default;
  int first_seen(int position) const { return window > 0 ? std::max(0, position - window + 1) : 0; }
};

// A page is one tile of every head in every layer. Lower pages lie first in each shard's memory,
// which appears as they are written.
class PagePool {
 public:
  PagePool(Format format, PoolPlan plan) : format_(format), plan_(std::move(plan)) {}

  // Returns the new layer's index.
  int add_layer(const CacheShape& shape);
  // Once all layers have been added.
  void allocate(const std::vector<Shard>& shards);

  int pages() const { return plan_.pages; }
  int layers() const { return layers_; }
  const CacheShape& shape() const { return shape_; }
  const TileLayout& layout() const { return layout_; }
  int owner(int page, int head) const { return plan_.owners[unit(page, head)]; }
  // Whether each head is on one shard, in every page.
  bool keeps_heads_whole() const { return keeps_heads_whole_; }
  uint8_t* tile(int layer, int page, int head) const {
    const size_t index = static_cast<size_t>(slots_[unit(page, head)]) * layers_ + layer;
    return arenas_[owner(page, head)].data() + index * layout_.bytes;
  }
  // In a pool of entries: a key, and its value from `layout().values_at` on.
  uint8_t* entry(int layer, const int* pages, int head, int index) const {
    const int per_page = kCacheTile / shape_.stride;
    return tile(layer, pages[index / per_page], head) + index % per_page * entry_bytes_;
  }

  // Each shard's threads copy their own heads.
  void copy_page(Pool& threads, int source, int target) const;
  std::vector<Region> regions() const;

 private:
  size_t unit(int page, int head) const { return size_t{1} * page * shape_.kv_heads + head; }

  Format format_;
  PoolPlan plan_;
  CacheShape shape_{};
  TileLayout layout_{};
  size_t entry_bytes_ = 0;
  int layers_ = 0;
  bool keeps_heads_whole_ = true;
  std::vector<int> slots_;  // Each unit's place among those of its owner.
  std::deque<Arena> arenas_;
};

}  // namespace numadeck
