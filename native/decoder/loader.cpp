#include "decoder/loader.h"

#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <cstring>
#include <limits>

#include "decoder/checks.h"
#include "quant/interleave.h"

namespace numadeck {
namespace {

// The largest weight for which the value, or its block's fp16 scale, stays finite.
float largest_storable(Format format) {
  constexpr float kLargestFp16 = 65504.0f, kLargestBf16 = 3.3895314e38f;
  switch (format) {
    case Format::fp16:
      return kLargestFp16;
    case Format::bf16:
      return kLargestBf16;
    case Format::q8_0:
      return 127 * kLargestFp16;
    default:
      return is_searched(format) ? 8 * kLargestFp16 : std::numeric_limits<float>::max();
  }
}

LoadResult read_bytes(const RowSource& source, int64_t offset, size_t bytes, uint8_t* out) {
  if (source.file < 0) {
    std::memcpy(out, source.memory.data() + offset, bytes);
    return LoadResult::done;
  }
  while (bytes > 0) {
    const ssize_t got = pread(source.file, out, bytes, offset);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return got == 0 ? LoadResult::cut_short : LoadResult::unreadable;
    out += got;
    offset += got;
    bytes -= got;
  }
  return LoadResult::done;
}

// One thread's buffers.
class TileLoader {
 public:
  TileLoader(const Kernels& kernels, const Matrix& matrix, const RowSource& source)
      : kernels_(kernels),
        source_(source),
        format_(matrix.format),
        source_stride_(row_bytes(source.encoding, matrix.columns)),
        stride_(row_bytes(matrix.format, matrix.columns)),
        encoder_(kernels, matrix.format, matrix.columns, source.importance),
        read_(std::make_unique_for_overwrite<uint8_t[]>(kRowTile * source_stride_)),
        encoded_(std::make_unique_for_overwrite<uint8_t[]>(kRowTile * stride_)) {}

  // Rows [first, first + count) of the source.
  LoadResult load(int first, int count, const Panels& tile) {
    const bool has_blocks = is_quantized(source_.encoding);
    LoadResult result = read_rows(first, count, has_blocks ? encoded_.get() : read_.get());
    if (result == LoadResult::done && has_blocks &&
        !has_finite_scales(format_, encoded_.get(), count * row_blocks(format_, tile.columns))) {
      result = LoadResult::not_finite;
    }
    for (int row = 0; row < count && result == LoadResult::done && !has_blocks; ++row) {
      result =
          encoder_.encode(source_.encoding, &read_[row * source_stride_], &encoded_[row * stride_]);
    }
    if (result != LoadResult::done) return result;
    std::fill_n(encoded_.get() + count * stride_, (kRowTile - count) * stride_, 0);
    interleave(encoded_.get(), tile, kernels_);
    return result;
  }

 private:
  LoadResult read_rows(int skip, int count, uint8_t* out) const {
    for (const RowRun& run : source_.runs) {
      const int rows = std::min(count, run.rows - skip);
      if (rows > 0) {
        const LoadResult result =
            read_bytes(source_, run.offset + skip * source_stride_, rows * source_stride_, out);
        if (result != LoadResult::done) return result;
        out += rows * source_stride_;
        count -= rows;
      }
      skip = std::max(0, skip - run.rows);
    }
    return LoadResult::done;
  }

  const Kernels& kernels_;
  const RowSource& source_;
  Format format_;
  size_t source_stride_, stride_;
  RowEncoder encoder_;
  // Left untouched, so that their pages appear on the node of the thread that uses them.
  std::unique_ptr<uint8_t[]> read_, encoded_;
};

int checked_row_count(const Matrix& matrix, int first_row, const RowSource& source) {
  const int64_t room = source.file < 0 ? std::ssize(source.memory) : INT64_MAX;
  const int64_t stride = row_bytes(source.encoding, matrix.columns);
  require(first_row >= 0 && first_row % kRowTile == 0, "rows must start at a whole tile");
  int rows = 0;
  for (const RowRun& run : source.runs) {
    require(run.rows >= 0 && run.rows <= matrix.rows - first_row - rows, "too many rows");
    require(run.offset >= 0 && run.offset <= room - run.rows * stride,
            "rows lie outside the source");
    rows += run.rows;
  }
  require(rows % kRowTile == 0 || first_row + rows == matrix.rows, "rows must end at a whole tile");
  return rows;
}

}  // namespace

RowEncoder::RowEncoder(const Kernels& kernels, Format format, int columns,
                       std::span<const float> importance)
    : kernels_(kernels),
      format_(format),
      columns_(columns),
      values_(round_up(columns, std::max(kBlock, block_layout(format).values))),
      importance_(importance.begin(), importance.end()) {
  require(importance.empty() || std::ssize(importance) == columns,
          "importance needs one value for each column");
  if (!importance.empty()) importance_.resize(values_.size());
}

LoadResult RowEncoder::encode(Format encoding, const uint8_t* source, uint8_t* row) {
  const float largest = kernels_.widen(encoding, source, columns_, values_.data());
  if (!std::isfinite(largest)) return LoadResult::not_finite;
  if (largest > largest_storable(format_)) return LoadResult::too_large;
  kernels_.encode_row(format_, values_.data(), importance_.empty() ? nullptr : importance_.data(),
                      columns_, row);
  return LoadResult::done;
}

LoadResult load_rows(Weights& weights, Matrix& matrix, int item, int first_row,
                     const RowSource& source, StopPoll poll) {
  require(weights.holds(&matrix) && item >= 0 && item < matrix.count, "no such matrix");
  require(is_quantized(source.encoding)
              ? source.encoding == matrix.format && source.encoding != Format::q8align
              : is_encodable(matrix.format),
          "these rows cannot be turned into the matrix's format");
  const int last_row = first_row + checked_row_count(matrix, first_row, source);
  // Made here, because workers may not throw.
  std::deque<TileLoader> loaders;
  for (int id = 0; id < weights.pool()->worker_count(); ++id) {
    loaders.emplace_back(weights.kernels(), matrix, source);
  }

  std::atomic<LoadResult> outcome{LoadResult::done};
  weights.pool()->run([&](Worker& worker) {
    const Matrix::Slice& slice = matrix.slices[worker.shard];
    const int first = std::max(first_row, slice.first_row);
    const int last = std::min(last_row, slice.first_row + slice.rows);
    worker.for_each(ceil_div(std::max(0, last - first), kRowTile), [&](int tile) {
      if (outcome.load(std::memory_order_relaxed) != LoadResult::done) return;
      const int row = first + tile * kRowTile;
      LoadResult result = loaders[worker.id].load(row - first_row, std::min(kRowTile, last - row),
                                                  matrix.panels(worker.shard, item, row));
      if (worker.id == 0 && poll.wants_stop()) result = LoadResult::stopped;
      if (result != LoadResult::done) outcome = result;
    });
  });
  return outcome;
}

void save_rows(const Weights& weights, const Matrix& matrix, int item, int first_row,
               std::span<uint8_t> rows) {
  require(weights.holds(&matrix) && item >= 0 && item < matrix.count, "no such matrix");
  const size_t stride = row_bytes(matrix.format, matrix.columns);
  require(first_row >= 0 && first_row % kRowTile == 0 &&
              first_row * stride + rows.size() <= matrix.rows * stride,
          "rows must start at a whole tile and lie within the matrix");
  std::vector<uint8_t> tile(kRowTile * stride);
  for (size_t done = 0; done < rows.size(); done += tile.size(), first_row += kRowTile) {
    deinterleave(matrix.panels(0, item, first_row), tile.data(), weights.kernels());
    std::memcpy(&rows[done], tile.data(), std::min(tile.size(), rows.size() - done));
  }
}

void save_stack(Weights& weights, const Matrix& matrix, int first_item, std::span<uint8_t> rows) {
  require(weights.holds(&matrix), "no such matrix");
  const size_t stride = row_bytes(matrix.format, matrix.columns), size = matrix.rows * stride;
  require(first_item >= 0 && rows.size() % size == 0 &&
              first_item + rows.size() / size <= static_cast<size_t>(matrix.count),
          "the rows must be whole matrices of the stack");
  const int items = static_cast<int>(rows.size() / size);
  std::vector<uint8_t> last_tiles(items * kRowTile * stride * (matrix.rows % kRowTile > 0));
  weights.pool()->run([&](Worker& worker) {
    const int first = matrix.row_bounds[worker.shard], stop = matrix.row_bounds[worker.shard + 1];
    const int tiles = (stop - first + kRowTile - 1) / kRowTile;
    worker.for_each(items * tiles, [&](int task) {
      const int item = task / tiles, row = first + task % tiles * kRowTile;
      uint8_t* const target = &rows[item * size + row * stride];
      const bool is_whole = row + kRowTile <= matrix.rows;
      uint8_t* const tile = is_whole ? target : &last_tiles[item * kRowTile * stride];
      deinterleave(matrix.panels(worker.shard, first_item + item, row), tile, weights.kernels());
      if (!is_whole) std::memcpy(target, tile, (matrix.rows - row) * stride);
    });
  });
}

}  // namespace numadeck
