// Activations and work space, each shard's in its own node's memory.
#pragma once

#include <deque>
#include <vector>

#include "decoder/weights.h"

namespace numadeck {

// The most rows of a matrix in one task: for several tokens, and for one.
inline constexpr int kChunkRows = 64, kSingleChunkRows = 512;

// The extra line keeps the rows of a power-of-two width out of the same cache sets.
constexpr size_t padded_width(int width) { return round_up<size_t>(width, kRowTile) + kRowTile; }

// Rows of floats. Every shard reads its own copy; whoever computes a value writes it to all.
// The caller's memory stands in as a single copy.
struct Buffer {
  int width = 0;
  size_t stride = 0;
  std::span<float* const> copies;

  float* row(int shard, size_t index) const {
    return copies[copies.size() > 1 ? shard : 0] + index * stride;
  }
  // Copies part of a row from this shard to the others.
  void publish(int shard, size_t index, int first, int count) const {
    for (int other = 0; other < std::ssize(copies) && copies.size() > 1; ++other) {
      if (other != shard) std::copy_n(row(shard, index) + first, count, row(other, index) + first);
    }
  }
  // A chunk's results go to a few lines of every row, which no hardware prefetcher foresees.
  void prefetch_later_row(int shard, size_t index, int first, int count) const {
    const float* later = row(shard, index) + 8 * stride + first;
    for (int i = 0; i < count; i += kCacheLine / sizeof(float)) __builtin_prefetch(later + i, 1);
  }
};

// Rows that whoever computed them has already quantized, with a copy on every shard.
struct BlockRows {
  size_t stride;
  std::span<float* const> copies;

  ActivationBlock* row(int shard, size_t index) const {
    return reinterpret_cast<ActivationBlock*>(copies[shard]) + index * stride;
  }
};

// Room to normalise and quantize the inputs of a product.
struct Staging {
  float* floats;
  ActivationBlock* blocks;
};

// The most that any operation uses, in elements. The `single` figures are for one token.
struct Needs {
  size_t inner_floats = 0;
  size_t staged_floats = 0, single_staged_floats = 0;
  size_t staged_blocks = 0, single_staged_blocks = 0;
  size_t reordered_blocks = 0;
  size_t shard_bytes = 0;   // For an operation to divide as it likes.
  size_t thread_bytes = 0;  // The same, for each thread.

  // Room for `per_token` inputs of `matrix` for each token; for their floats too if `copied`.
  void stage(int batch, int per_token, const Matrix& matrix, bool copied);
  static void raise(size_t& need, size_t value) { need = std::max(need, value); }
};

struct ThreadScratch {
  Staging staging;
  float* chunks[2];  // [batch][kChunkRows], or [kSingleChunkRows]
  const void** inputs;
  ActivationBlock* reordered[2];
  uint8_t* work;
};

struct ShardScratch {
  Staging staging;
  uint8_t* work;
  std::vector<ThreadScratch> threads;
};

// Divides memory into cache-line aligned arrays. Without memory, it only measures them.
class Carver {
 public:
  explicit Carver(uint8_t* memory = nullptr, size_t guard = 0) : memory_(memory), guard_(guard) {}

  template <class T>
  T* take(size_t count) {
    T* start = memory_ ? reinterpret_cast<T*>(memory_ + bytes_) : nullptr;
    bytes_ += round_up(count * sizeof(T), kCacheLine) + guard_;
    if (start && guard_) forbid(start + count, guard_);
    return start;
  }
  size_t bytes() const { return bytes_; }

 private:
  uint8_t* memory_;
  size_t guard_;
  size_t bytes_ = 0;
};

class Scratch {
 public:
  // Gives each buffer its copies.
  Scratch(const std::vector<Shard>& shards, int batch, const Needs& needs,
          std::deque<Buffer>& buffers);

  const ShardScratch& operator[](int shard) const { return shards_[shard]; }
  int shard_count() const { return static_cast<int>(shards_.size()); }
  // The hidden layer of a feed-forward block.
  Buffer inner(int width) const { return {width, padded_width(width), copies_.back()}; }
  // The same memory, which any one pair of phases may use to hand over its rows.
  BlockRows handed(int width) const { return {ceil_div<size_t>(width, kBlock), copies_.back()}; }
  std::vector<Region> regions() const;

 private:
  std::deque<Arena> arenas_;
  std::vector<ShardScratch> shards_;
  std::vector<std::vector<float*>> copies_;  // Of each buffer, then of the inner one.
};

}  // namespace numadeck
