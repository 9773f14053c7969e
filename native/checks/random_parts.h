// The weights and buffers of a random model.
#pragma once

#include <climits>

#include "checks/checks.h"
#include "decoder/decoder.h"
#include "decoder/loader.h"
#include "numa/system.h"

namespace numadeck::checks {

struct Layout {
  std::vector<int> threads;  // By shard.
  int batch;
  int wrong_number = -1;     // Which of the model's numbers to spoil.
  bool interrupted = false;  // Every step is first stopped at some point, then run again.
};

// The model depends on the seed alone; its placement also on the layout.
class RandomParts {
 public:
  RandomParts(const Kernels& kernels, unsigned seed, const Layout& layout)
      : model_(seed),
        placing_(seed + layout.batch),
        layout_(layout),
        weights_(start_pool(layout), kernels,
                 std::vector<size_t>(layout.threads.size(), size_t{64} << 20)) {}

 protected:
  static std::shared_ptr<Pool> start_pool(const Layout& layout) {
    std::vector<int> cpus = system::affinity();
    if (cpus.empty()) cpus = {0};
    std::vector<Shard> shards;
    size_t next = 0;
    for (int threads : layout.threads) {
      Shard& shard = shards.emplace_back(Shard{0, {}});
      for (int i = 0; i < threads; ++i) shard.cpus.push_back(cpus[next++ % cpus.size()]);
    }
    return std::make_shared<Pool>(shards);
  }

  // Every number that crosses the boundary passes through here.
  int number(int value) {
    if (numbers_++ != layout_.wrong_number) return value;
    return placing_.one_of(
        {0, -1, value - 1, value + 1, value + kRowTile, 2 * value, INT_MAX, INT_MIN});
  }

  int shards() const { return static_cast<int>(layout_.threads.size()); }
  void add(Operation operation) { program_.operations.push_back(std::move(operation)); }
  const Buffer* buffer(int width) { return program_.add_buffer(number(width)); }

  const Vector* vector(int length) {
    return &weights_.add_vector(model_.normal(std::clamp(number(length), 0, 4096)));
  }

  Norm norm(int width) {
    return {vector(width), model_.coin() ? vector(width) : nullptr, 1e-5f, model_.coin()};
  }

  std::vector<int> row_bounds(int rows) {
    std::vector<int> bounds{0};
    while (std::ssize(bounds) < shards()) {
      bounds.push_back(std::min(rows, round_up(placing_.between(bounds.back(), rows), kRowTile)));
    }
    bounds.push_back(rows);
    return bounds;
  }

  Matrix* matrix(int rows, int columns, int count = 1, bool may_reorder = true,
                 std::vector<int> bounds = {}) {
    const Format format{model_.between(0, kFormatCount - 1)};
    weights_.set_codebook(format, codebook_for(format));
    if (bounds.empty()) bounds = row_bounds(rows);
    bounds[1] = number(bounds[1]);
    Matrix& result =
        weights_.add_matrix(format, number(count), number(rows), number(columns),
                            placing_.one_of({Store::split, Store::mirror, Store::first}), bounds);
    for (int item = 0; item < count; ++item) {
      const Format encoding = is_encodable(format) ? Format::bf16 : format;
      const std::vector<uint8_t> bytes = model_.rows(encoding, rows, columns);
      const int cut = model_.between(0, rows), stride = static_cast<int>(bytes.size()) / rows;
      const RowSource source{
          encoding, {{number(cut * stride), number(rows - cut)}, {0, cut}}, -1, bytes, {}};
      load_rows(weights_, result, number(item), number(0), source);
      if (format == Format::nvfp4) weights_.set_factor(result, number(item), 0.7f);
      if (may_reorder && is_quantized(format) && model_.between(0, 3) == 0) {
        std::vector<int> order(columns);
        for (int& input : order) input = model_.between(0, columns - 1);
        order[0] = number(order[0]);
        weights_.reorder_inputs(result, number(item), order);
      }
    }
    return &result;
  }

  Linear linear(int rows, int columns, int count = 1, const std::vector<int>& bounds = {}) {
    return {matrix(rows, columns, count, true, bounds),
            model_.coin() ? vector(count * rows) : nullptr};
  }

  PoolPlan scattered_pool(int pages, int kv_heads) {
    PoolPlan pool{number(pages), {}};
    for (int unit = 0; unit < kv_heads * pages; ++unit) {
      pool.owners.push_back(number(placing_.between(0, shards() - 1)));
    }
    return pool;
  }

  // A new buffer, filled from the hidden state.
  const Buffer* projected(int width) {
    const Buffer *hidden = &program_.buffers[0], *target = buffer(width);
    add(Project{
        hidden, {{target, linear(width, hidden_width_)}}, norm(hidden_width_), 0.2f, false});
    return target;
  }

  void add_to_hidden(const Buffer* source, int width) {
    add(Project{source, {{&program_.buffers[0], linear(hidden_width_, width)}}, {}, 0.1f, true});
  }

  // In sequence_layers.cpp.
  void add_recurrences();
  void add_streams();
  void add_sparse_attention(CachePlan& cache, int pages);

  Random model_, placing_;
  Layout layout_;
  Weights weights_;
  Program program_;
  int numbers_ = 0, rope_width_ = 0, hidden_width_ = 0;
};

}  // namespace numadeck::checks
