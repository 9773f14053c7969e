#include "decoder/step.h"

#include "decoder/checks.h"

namespace numadeck {
namespace {

void quantize_reordered(const Kernels& kernels, const float* values, const std::vector<int>& order,
                        ActivationBlock* blocks) {
  const int columns = static_cast<int>(order.size());
  for (int first = 0; first < columns; first += kBlock) {
    const int count = std::min(kBlock, columns - first);
    float gathered[kBlock];
    for (int i = 0; i < count; ++i) gathered[i] = values[order[first + i]];
    kernels.quantize_input(gathered, count, blocks++);
  }
}

}  // namespace

RowChunks::RowChunks(const Matrix& matrix, const Worker& worker, int matrices)
    : first_(matrix.row_bounds[worker.shard]), last_(matrix.row_bounds[worker.shard + 1]) {
  // Large chunks reuse the inputs best; small ones let the threads finish together.
  const int64_t rows_each = int64_t{last_ - first_} * matrices / worker.shard_size;
  size_ = rows_each >= 8 * kChunkRows ? kChunkRows : rows_each >= kChunkRows ? 32 : kRowTile;
}

void Step::normalize(const Norm& norm, const float* values, float* out) const {
  kernels.normalize(values, local(norm.weight), local(norm.bias), norm.weight->length, norm.epsilon,
                    norm.centered, out);
}

Inputs Step::stage(const Buffer& source, int rows, const std::optional<Norm>& norm, bool quantize,
                   const int32_t* picked) {
  reordered_for[0] = reordered_for[1] = nullptr;
  const bool copied = norm || picked;
  // For one token, every thread doing all of it is quicker than a barrier.
  const bool alone = batch.tokens == 1;
  const Staging& staging = alone ? thread.staging : shard.staging;
  const Inputs inputs{copied ? staging.floats : source.row(worker.shard, 0),
                      copied ? padded_width(source.width) : source.stride,
                      quantize ? staging.blocks : nullptr, rows};
  if (!copied && !quantize) return inputs;

  const size_t blocks = ceil_div(source.width, kBlock);
  const auto stage_row = [&](int row) {
    const float* values = source.row(worker.shard, picked ? picked[row] : row);
    if (copied) {
      float* copy = staging.floats + row * inputs.stride;
      norm ? normalize(*norm, values, copy) : void(std::copy_n(values, source.width, copy));
      values = copy;
    }
    if (quantize) kernels.quantize_input(values, source.width, staging.blocks + row * blocks);
  };
  if (alone) {
    for (int row = 0; row < rows; ++row) stage_row(row);
  } else {
    worker.for_each(rows, stage_row);
    worker.shard_barrier();  // Every chunk of a product reads all the rows.
  }
  return inputs;
}

void Step::observe(Matrix& matrix, const Inputs& inputs) const {
  if (worker.id != 0 || matrix.input_energy.empty()) return;
  for (int row = 0; row < inputs.rows; ++row) {
    const float* values = inputs.floats + row * inputs.stride;
    for (int i = 0; i < matrix.columns; ++i)
      matrix.input_energy[i] += double{values[i]} * values[i];
  }
  matrix.observed_tokens += inputs.rows;
}

float* Step::multiply(const Linear& linear, int item, Chunk chunk, const Inputs& inputs, int count,
                      int slot, int first, const int* picked) {
  float* out = thread.chunks[slot];
  if (is_stopping()) return out;
  const Matrix& matrix = *linear.weight;
  const size_t blocks = ceil_div(matrix.columns, kBlock);
  const std::vector<int>* order = nullptr;
  if (!matrix.input_orders.empty() && !matrix.input_orders[item].empty()) {
    order = &matrix.input_orders[item];
  }
  for (int i = 0; i < count; ++i) {
    const size_t row = picked ? picked[i] : first + i;
    const float* floats = inputs.floats + row * inputs.stride;
    if (order) {
      ActivationBlock* reordered = thread.reordered[slot] + i * blocks;
      if (reordered_for[slot] != order) quantize_reordered(kernels, floats, *order, reordered);
      thread.inputs[i] = reordered;
    } else if (is_quantized(matrix.format)) {
      thread.inputs[i] = inputs.blocks + row * blocks;
    } else {
      thread.inputs[i] = floats;
    }
  }
  if (order) reordered_for[slot] = order;

  kernels.multiply(matrix.panels(worker.shard, item, chunk.first), round_up(chunk.rows, kRowTile),
                   thread.inputs, count, out, kChunkRows);
  for (int i = 0; linear.bias && i < count; ++i) {
    float* row = out + i * kChunkRows;
    kernels.scale_add(row, 1, local(linear.bias) + chunk.first, chunk.rows, row);
  }
  return out;
}

void Step::write(const Buffer& target, size_t row, int column, int count, const float* values,
                 float scale, bool accumulate) const {
  if (batch.tokens > 8) target.prefetch_later_row(worker.shard, row, column, count);
  float* own = target.row(worker.shard, row) + column;
  kernels.scale_add(values, scale, accumulate ? own : nullptr, count, own);
  target.publish(worker.shard, row, column, count);
}

void check_norm(const std::optional<Norm>& norm, int width) {
  if (!norm) return;
  require(norm->weight->length == width && (!norm->bias || norm->bias->length == width),
          "a norm does not match its input");
}

void check_linear(const Linear& linear, int count, int columns, int rows) {
  const Matrix& matrix = *linear.weight;
  require(matrix.count == count && matrix.columns == columns && matrix.rows == rows,
          "a matrix does not match its input and output");
  require(!linear.bias || linear.bias->length == rows, "a bias does not match its matrix");
}

}  // namespace numadeck
