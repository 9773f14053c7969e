#include "decoder/step.h"

#include "decoder/checks.h"

namespace numadeck {
namespace {

constexpr int kLeastPiece = 4 * kBlock;  // Values, whose blocks fill whole cache lines.

void normalize_part(const Step& step, const Norm& norm, const float* values, int first, int count,
                    float* out, int skip = 0) {
  const auto part_of = [&](const Vector* vector) {
    return vector ? step.local(vector) + skip + first : nullptr;
  };
  const RowScale scale =
      step.kernels.measure_row(values, norm.width(), norm.epsilon, norm.centered);
  step.kernels.normalize(values + first, scale, part_of(norm.weight), part_of(norm.bias), count,
                         out + first);
}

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

RowChunks::RowChunks(const Matrix& matrix, const Step& step, int matrices, int least)
    : RowChunks(matrix.row_bounds[step.worker.shard], matrix.row_bounds[step.worker.shard + 1],
                step, matrices, least) {}

RowChunks::RowChunks(int first, int last, const Step& step, int matrices, int least)
    : first_(first), last_(last) {
  // Large chunks reuse the inputs best; small ones let the threads finish together.
  const int64_t rows_each = int64_t{last_ - first_} * matrices / step.worker.shard_size;
  size_ = rows_each >= 8 * kChunkRows ? kChunkRows : rows_each >= kChunkRows ? 32 : least;
  // For one token, memory gives a long stretch faster than short ones of gate and up by turns.
  while (step.batch.tokens == 1 && size_ < kSingleChunkRows && rows_each >= 16 * size_) size_ *= 2;
}

void Step::normalize(const Norm& norm, const float* values, float* out, int skip) const {
  normalize_part(*this, norm, values, 0, norm.width(), out, skip);
}

float Step::position_head(const float* head, int width, const std::optional<Norm>& norm,
                          const std::optional<Rotation>& rotation, int token, float* out) const {
  std::copy_n(head, width, out);
  if (norm) normalize(*norm, out, out);
  if (!rotation) return 1;
  const float* angles = batch.rope_angles[rotation->table] + token * (size_t{1} + rotation->width);
  kernels.rotate(out + rotation->offset, angles, rotation->width, rotation->adjacent_pairs);
  return angles[rotation->width];
}

bool Step::can_hand_over(const Project* reader, int piece) const {
  return reader && !is_last && piece % kBlock == 0 &&
         std::ranges::all_of(reader->outputs, [](const Project::Output& output) {
           return reads_only_blocks(*output.linear.weight);
         });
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
  const auto stage_piece = [&](int row, int first, int count) {
    const float* values = source.row(worker.shard, picked ? picked[row] : row);
    if (copied) {
      float* copy = staging.floats + row * inputs.stride;
      norm ? normalize_part(*this, *norm, values, first, count, copy)
           : void(std::copy_n(values + first, count, copy + first));
      values = copy;
    }
    if (quantize) {
      kernels.quantize_input(values + first, count, staging.blocks + row * blocks + first / kBlock);
    }
  };
  if (alone) {
    for (int row = 0; row < rows; ++row) stage_piece(row, 0, source.width);
  } else {
    // With fewer rows than threads, they share each row.
    const int wanted = std::max(1, worker.shard_size / rows);
    const int size = round_up(ceil_div(source.width, wanted), kLeastPiece);
    const int pieces = ceil_div(source.width, size);
    share(rows * pieces, [&](int task) {
      const int first = task % pieces * size;
      stage_piece(task / pieces, first, std::min(size, source.width - first));
    });
    barrier(Reach::shard);  // Every chunk of a product reads all the rows.
  }
  return inputs;
}

float* Step::multiply(const Linear& linear, int item, Chunk chunk, const Inputs& inputs, int count,
                      int slot, int first, const int* picked) {
  float* out = thread.chunks[slot];
  if (is_stopping()) return out;
  Matrix& matrix = *linear.weight;
  const size_t blocks = ceil_div(matrix.columns, kBlock);
  const std::vector<int>* order = nullptr;
  if (!matrix.input_orders.empty() && !matrix.input_orders[item].empty()) {
    order = &matrix.input_orders[item];
  }
  for (int i = 0; i < count; ++i) {
    const size_t row = picked ? picked[i] : first + i;
    const float* floats = inputs.floats + row * inputs.stride;
    // One thread alone has a matrix's first rows.
    if (!matrix.observed.empty() && chunk.first == 0) {
      matrix.observed[item].insert(matrix.observed[item].end(), floats, floats + matrix.columns);
    }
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

  Panels panels = matrix.panels(worker.shard, item, chunk.first);
  if (chunk.next_item >= 0) {
    const int first_row = matrix.row_bounds[worker.shard];
    const auto start_of = [&](int each) {
      return reinterpret_cast<uintptr_t>(matrix.panels(worker.shard, each, first_row).data);
    };
    const int own_rows = round_up(matrix.row_bounds[worker.shard + 1] - first_row, kRowTile);
    panels.end = start_of(item) + own_rows * panel_row_bytes(matrix.format, matrix.columns);
    panels.jump = start_of(chunk.next_item) - panels.end;
  }
  const int rows = round_up(chunk.rows, kRowTile);
  if (chunk.columns == 0) {
    kernels.multiply(panels, rows, thread.inputs, count, out, kChunkRows);
  } else {
    kernels.multiply_columns(panels, rows, chunk.first_column, chunk.first_column + chunk.columns,
                             thread.inputs, count, out, kChunkRows);
  }
  for (int i = 0; !matrix.factors.empty() && i < count; ++i) {
    kernels.scale_add(out + i * kChunkRows, matrix.factors[item], nullptr, chunk.rows,
                      out + i * kChunkRows);
  }
  for (int i = 0; linear.bias && chunk.first_column == 0 && i < count; ++i) {
    float* row = out + i * kChunkRows;
    const float* bias = local(linear.bias) + size_t{1} * item * matrix.rows;
    kernels.scale_add(row, 1, bias + chunk.first, chunk.rows, row);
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

void Step::hand_over(int width, size_t row, int column, int count, const float* values) const {
  const BlockRows rows = scratch.handed(width);
  ActivationBlock* own = rows.row(worker.shard, row) + column / kBlock;
  if (batch.tokens > 8) __builtin_prefetch(own + 8 * rows.stride, 1);
  kernels.quantize_input(values, count, own);
  for (int other = 0; other < std::ssize(rows.copies); ++other) {
    if (other == worker.shard) continue;
    std::copy_n(own, ceil_div(count, kBlock), rows.row(other, row) + column / kBlock);
  }
}

Inputs Step::take_over(int width, int rows) const {
  return {nullptr, 0, scratch.handed(width).row(worker.shard, 0), rows};
}

bool reads_only_blocks(const Matrix& matrix) {
  return is_quantized(matrix.format) && matrix.input_orders.empty() && matrix.observed.empty();
}

void check_norm(const std::optional<Norm>& norm, int width) {
  if (!norm) return;
  const auto covers = [&](const Vector* vector) { return !vector || vector->length == width; };
  require(width > 0 && norm->width() == width && covers(norm->weight) && covers(norm->bias),
          "a norm does not match its input");
}

void check_head(Setup& setup, int width, const std::optional<Norm>& norm,
                const std::optional<Rotation>& rotation) {
  if (norm) check_norm(norm, std::min(width, norm->width()));
  if (!rotation) return;
  require(rotation->table >= 0 && rotation->table < std::ssize(setup.rope_widths) &&
              rotation->width > 0 && rotation->width % 2 == 0 && rotation->offset >= 0 &&
              rotation->offset <= width - rotation->width,
          "a rotation lies outside its head");
  int& used = setup.rope_widths[rotation->table];
  require(used == 0 || used == rotation->width, "a rope table is used at two widths");
  used = rotation->width;
}

void reserve_handing(Setup& setup, const Buffer& target) {
  Needs::raise(setup.needs.inner_floats, size_t{1} * setup.batch * ceil_div(target.width, kBlock) *
                                             sizeof(ActivationBlock) / sizeof(float));
}

void check_linear(const Linear& linear, int count, int columns, int rows) {
  const Matrix& matrix = *linear.weight;
  require(matrix.count == count && matrix.columns == columns && matrix.rows == rows,
          "a matrix does not match its input and output");
  require(!linear.bias || linear.bias->length == int64_t{count} * rows,
          "a bias does not match its matrix");
}

}  // namespace numadeck
