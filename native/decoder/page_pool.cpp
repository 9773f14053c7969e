#include "decoder/page_pool.h"

#include "decoder/checks.h"

namespace numadeck {

int PagePool::add_layer(const CacheShape& shape) {
  require(layers_ == 0 || shape == shape_, "the layers of a pool must have one cache shape");
  require(format_ == Format::fp32 || format_ == Format::fp16 || format_ == Format::q8_0,
          "the cache cannot have this format");
  shape_ = shape;
  layout_ = tile_layout(format_, shape.key_width, shape.value_width, shape.latent);
  if (shape.stride != 0) {
    require(shape.stride > 0 && kCacheTile % shape.stride == 0, "entries must divide a page");
    layout_.values_at = entry_bytes(format_, shape.key_width);
    entry_bytes_ = layout_.values_at + entry_bytes(format_, shape.latent ? 0 : shape.value_width);
    layout_.bytes = kCacheTile / shape.stride * entry_bytes_;
  }
  return layers_++;
}

void PagePool::allocate(const std::vector<Shard>& shards) {
  require(layers_ > 0, "a pool needs a layer");
  require(std::ssize(plan_.owners) == int64_t{checked_dimension(plan_.pages)} * shape_.kv_heads,
          "each head of each page needs an owner");
  std::vector<int> units(shards.size());
  for (int shard : plan_.owners) {
    require(shard >= 0 && shard < std::ssize(shards), "a page's owner is no shard");
    keeps_heads_whole_ &= shard == plan_.owners[slots_.size() % shape_.kv_heads];
    slots_.push_back(units[shard]++);
  }
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    size_t bytes;
    if (__builtin_mul_overflow(size_t{1} * units[shard] * layers_, layout_.bytes, &bytes)) {
      throw std::bad_alloc();
    }
    arenas_.emplace_back(bytes, shards[shard].memory_node);
  }
}

void PagePool::copy_page(Pool& threads, int source, int target) const {
  require(std::min(source, target) >= 0 && std::max(source, target) < pages(),
          "a page lies outside its pool");
  if (source == target) return;
  std::vector<std::vector<int>> heads(arenas_.size());
  for (int head = 0; head < shape_.kv_heads; ++head) heads[owner(target, head)].push_back(head);
  threads.run([&](Worker& worker) {
    const std::vector<int>& own = heads[worker.shard];
    worker.for_each(static_cast<int>(own.size()) * layers_, [&](int task) {
      const int head = own[task / layers_], layer = task % layers_;
      std::copy_n(tile(layer, source, head), layout_.bytes, tile(layer, target, head));
    });
  });
}

std::vector<Region> PagePool::regions() const { return regions_of(arenas_); }

}  // namespace numadeck
