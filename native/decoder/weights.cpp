#include "decoder/weights.h"

#include <algorithm>

#include "decoder/checks.h"
#include "quant/codebook.h"

namespace numadeck {

std::vector<Region> regions_of(const std::deque<Arena>& arenas) {
  std::vector<Region> found;
  for (int shard = 0; shard < std::ssize(arenas); ++shard) {
    const Arena& arena = arenas[shard];
    if (arena.size() > 0) found.push_back({shard, arena.data(), arena.size()});
  }
  return found;
}

std::vector<Region> Vector::regions() const {
  std::vector<Region> found;
  for (const float* copy : copies) {
    found.push_back(
        {static_cast<int>(found.size()), copy, round_up(length * sizeof(float), kCacheLine)});
  }
  return found;
}

Panels Matrix::panels(int shard, int item, int row) const {
  if (store == Store::first) shard = 0;
  if (store == Store::split) {
    while (row < row_bounds[shard]) --shard;
    while (row >= row_bounds[shard + 1]) ++shard;
  }
  const Slice& slice = slices[shard];
  uint8_t* start = slice.data + item * slice.item_bytes;
  const size_t skipped = row - slice.first_row, stride = panel_row_bytes(format, columns);
  float* scales = nullptr;
  if (format == Format::q8align) {
    scales = reinterpret_cast<float*>(start + slice.rows * stride) +
             skipped * row_blocks(format, columns);
  }
  return {format, columns, start + skipped * stride, scales, codebook};
}

std::vector<Region> Matrix::regions() const {
  std::vector<Region> found;
  for (int shard = 0; shard < std::ssize(slices); ++shard) {
    const Slice& slice = slices[shard];
    if (slice.rows > 0) found.push_back({shard, slice.data, count * slice.item_bytes});
  }
  return found;
}

Weights::Weights(std::shared_ptr<Pool> pool, const Kernels& kernels,
                 const std::vector<size_t>& bytes)
    : pool_(std::move(pool)), kernels_(kernels) {
  require(bytes.size() == pool_->shards().size(), "each shard needs a size");
  for (size_t shard = 0; shard < bytes.size(); ++shard) {
    arenas_.emplace_back(bytes[shard], pool_->shards()[shard].memory_node);
  }
}

Vector& Weights::add_vector(std::span<const float> values) {
  require(!values.empty() && values.size() <= kMaxDimension, "a vector's length is out of range");
  Vector vector{static_cast<int>(values.size()), {}};
  for (Arena& arena : arenas_) {
    vector.copies.push_back(reinterpret_cast<float*>(arena.take(values.size_bytes())));
    std::ranges::copy(values, vector.copies.back());
  }
  own_.insert(&vectors_.emplace_back(std::move(vector)));
  return vectors_.back();
}

Matrix& Weights::add_matrix(Format format, int count, int rows, int columns, Store store,
                            std::vector<int> row_bounds) {
  require(!sealed_, "a decoder already uses these weights");
  require(count >= 1 && count <= kMaxBatch / 2, "a stack's size is out of range");
  require(
      row_bounds.size() == arenas_.size() + 1 && row_bounds.front() == 0 &&
          row_bounds.back() == rows && std::ranges::is_sorted(row_bounds) &&
          std::ranges::all_of(row_bounds, [&](int at) { return at % kRowTile == 0 || at == rows; }),
      "row bounds must divide the rows among the shards in whole tiles");
  Matrix matrix{format,
                count,
                checked_dimension(rows),
                checked_dimension(columns),
                store,
                std::move(row_bounds),
                {},
                {}};
  const std::vector<uint32_t>& codebook = codebooks_[static_cast<int>(format)];
  require(!codebook.empty() || !block_layout(format).codebook, "the format needs its codebook");
  matrix.codebook = codebook.data();
  for (size_t shard = 0; shard < arenas_.size(); ++shard) {
    Matrix::Slice& slice = matrix.slices.emplace_back();
    if (store == Store::first && shard > 0) continue;
    const bool split = store == Store::split;
    slice.first_row = split ? matrix.row_bounds[shard] : 0;
    slice.rows =
        round_up((split ? matrix.row_bounds[shard + 1] : rows) - slice.first_row, kRowTile);
    slice.item_bytes = round_up(slice.rows * row_bytes(format, columns), kCacheLine);
    slice.data = arenas_[shard].take(count * slice.item_bytes);
  }
  own_.insert(&matrices_.emplace_back(std::move(matrix)));
  return matrices_.back();
}

void Weights::set_codebook(Format format, std::span<const uint32_t> entries) {
  const uint32_t ranks = rank_bits(format).mask;
  require(std::ssize(entries) == block_layout(format).codebook &&
              std::ranges::all_of(entries, [&](uint32_t entry) { return (entry & ~ranks) == 0; }),
          "the codebook does not match its format");
  std::vector<uint32_t>& codebook = codebooks_[static_cast<int>(format)];
  if (codebook.empty()) codebook = with_folded_entries(format, entries);
}

void Weights::set_factor(Matrix& matrix, int item, float factor) {
  require(!sealed_ && holds(&matrix) && item >= 0 && item < matrix.count, "no such open matrix");
  matrix.factors.resize(matrix.count, 1);
  matrix.factors[item] = factor;
}

void Weights::reorder_inputs(Matrix& matrix, int item, std::vector<int> order) {
  require(!sealed_ && holds(&matrix) && item >= 0 && item < matrix.count, "no such open matrix");
  require(is_quantized(matrix.format), "only quantized matrices take an input order");
  require(std::ssize(order) == matrix.columns &&
              std::ranges::all_of(order, [&](int at) { return at >= 0 && at < matrix.columns; }),
          "an input order must name one input for each column");
  matrix.input_orders.resize(matrix.count);
  matrix.input_orders[item] = std::move(order);
}

void Weights::use_pool(std::shared_ptr<Pool> pool) {
  require(std::ranges::equal(pool->shards(), pool_->shards(), {}, &Shard::memory_node,
                             &Shard::memory_node),
          "the pool's shards lie on other nodes");
  pool_ = std::move(pool);
}

std::error_code Weights::binding_error() const {
  for (const Arena& arena : arenas_) {
    if (arena.binding_error()) return arena.binding_error();
  }
  return {};
}

}  // namespace numadeck
