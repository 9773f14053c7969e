#include "decoder/kv_cache.h"

#include "decoder/checks.h"

namespace numadeck {

int CachePlan::add_layer(int heads, int key_width, int value_width, bool latent, int shards) {
  if (layers > 0) {
    require(heads == kv_heads && key_width == layout.key_width &&
                value_width == layout.value_width && latent == layout.latent,
            "every layer must have the same cache shape");
    return layers++;
  }
  require(format == Format::fp32 || format == Format::fp16 || format == Format::q8_0,
          "the cache cannot have this format");
  require(std::ssize(owners) == int64_t{tiles()} * heads, "each cache tile needs an owner");
  kv_heads = heads;
  layout = tile_layout(format, key_width, value_width, latent);
  units.resize(shards);
  for (int owner : owners) {
    require(owner >= 0 && owner < shards, "a cache tile's owner is no shard");
    units[owner].push_back(static_cast<int>(slots.size()));
    slots.push_back(static_cast<int>(units[owner].size()) - 1);
  }
  return layers++;
}

KvCache::KvCache(std::shared_ptr<const CachePlan> plan, const std::vector<Shard>& shards)
    : plan_(std::move(plan)) {
  for (size_t shard = 0; shard < plan_->units.size(); ++shard) {
    size_t bytes;
    if (__builtin_mul_overflow(plan_->units[shard].size() * plan_->layers, plan_->layout.bytes,
                               &bytes)) {
      throw std::bad_alloc();
    }
    arenas_.emplace_back(bytes, shards[shard].memory_node);
  }
}

std::vector<Region> KvCache::regions() const {
  std::vector<Region> found;
  for (int shard = 0; shard < std::ssize(arenas_); ++shard) {
    const Arena& arena = arenas_[shard];
    if (arena.size() > 0) found.push_back({shard, arena.data(), arena.size()});
  }
  return found;
}

}  // namespace numadeck
