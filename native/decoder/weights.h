// A model's weights, placed on the shards of a pool.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <unordered_set>
#include <vector>

#include "kernels/kernels.h"
#include "numa/arena.h"
#include "numa/pool.h"

namespace numadeck {

enum class Store { split, mirror, first };

struct Region {
  int shard;
  const void* address;
  size_t bytes;
};

// Of arenas by shard, without the empty ones.
std::vector<Region> regions_of(const std::deque<Arena>& arenas);

// fp32, with a copy on every shard.
struct Vector {
  int length;
  std::vector<float*> copies;

  std::vector<Region> regions() const;
};

// `count` matrices of one shape, such as a layer's experts.
struct Matrix {
  // The rows that one shard keeps of every matrix.
  struct Slice {
    int first_row = 0;
    int rows = 0;  // A multiple of kRowTile.
    uint8_t* data = nullptr;
    size_t item_bytes = 0;
  };

  Format format;
  int count, rows, columns;
  Store store;
  std::vector<int> row_bounds;  // Shard i computes [row_bounds[i], row_bounds[i + 1]).
  std::vector<Slice> slices;
  // For each matrix, the input that each stored column multiplies. Empty means in order.
  std::vector<std::vector<int>> input_orders;
  // For each matrix, a factor on all its values. Empty means 1.
  std::vector<float> factors = {};
  const uint32_t* codebook = nullptr;
  // While observed: for each matrix, the rows that it has been given, one after another.
  std::vector<std::vector<float>> observed = {};

  // The panels from `row`, a multiple of kRowTile, in the copy nearest to `shard`.
  Panels panels(int shard, int item, int row) const;
  std::vector<Region> regions() const;
};

class Weights {
 public:
  Weights(std::shared_ptr<Pool> pool, const Kernels& kernels, const std::vector<size_t>& bytes);
  Weights(const Weights&) = delete;

  Vector& add_vector(std::span<const float> values);
  Matrix& add_matrix(Format format, int count, int rows, int columns, Store store,
                     std::vector<int> row_bounds);

  // Before the first matrix in a format that has one.
  void set_codebook(Format format, std::span<const uint32_t> entries);
  void set_factor(Matrix& matrix, int item, float factor);
  void reorder_inputs(Matrix& matrix, int item, std::vector<int> order);
  // Refuses further changes of shape, which a decoder's scratch was not sized for.
  void seal() { sealed_ = true; }
  bool holds(const void* weight) const { return own_.contains(weight); }

  // Other threads for the same memory. Decoders made earlier keep theirs.
  void use_pool(std::shared_ptr<Pool> pool);

  const std::shared_ptr<Pool>& pool() const { return pool_; }
  const Kernels& kernels() const { return kernels_; }
  std::deque<Matrix>& matrices() { return matrices_; }
  std::error_code binding_error() const;

 private:
  std::shared_ptr<Pool> pool_;
  const Kernels& kernels_;
  std::deque<Arena> arenas_;
  std::deque<Vector> vectors_;
  std::deque<Matrix> matrices_;
  std::vector<uint32_t> codebooks_[kFormatCount];
  std::unordered_set<const void*> own_;
  bool sealed_ = false;
};

}  // namespace numadeck
