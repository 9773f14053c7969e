#include "decoder/state_pool.h"

#include "decoder/checks.h"

namespace numadeck {

StatePool::StatePool(const std::vector<Shard>& shards, int slots)
    : shards_(shards), slots_(slots), slot_floats_(shards.size()) {
  require(slots >= 0 && slots <= kMaxBatch * 4, "the number of slots is out of range");
}

StatePlace StatePool::add(int parts, size_t floats) {
  require(slots_ >= 2, "recurrent state needs two slots");
  require(floats <= kMaxDimension, "a part of the state is too large");
  is_empty_ = false;
  int64_t threads = 0, passed = 0;
  for (const Shard& shard : shards_) threads += std::ssize(shard.cpus);
  StatePlace place{round_up(floats, kCacheLine / sizeof(float)), {0}, slot_floats_};
  for (int shard = 0; shard < std::ssize(shards_); ++shard) {
    passed += std::ssize(shards_[shard].cpus);
    place.bounds.push_back(static_cast<int>(checked_dimension(parts) * passed / threads));
    slot_floats_[shard] += place.parts_of(shard) * place.floats;
  }
  return place;
}

void StatePool::allocate() {
  for (size_t shard = 0; shard < shards_.size() && !is_empty_; ++shard) {
    size_t bytes;
    if (__builtin_mul_overflow(slot_floats_[shard], slots_ * sizeof(float), &bytes)) {
      throw std::bad_alloc();
    }
    arenas_.emplace_back(bytes, shards_[shard].memory_node);
  }
}

std::vector<Region> StatePool::regions() const { return regions_of(arenas_); }

}  // namespace numadeck
