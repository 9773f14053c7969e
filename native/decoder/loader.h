// Fills matrices: each shard's threads read, quantize and write their own rows, a tile at a time.
#pragma once

#include <span>
#include <vector>

#include "decoder/stop_poll.h"
#include "decoder/weights.h"

namespace numadeck {

struct RowRun {
  int64_t offset;
  int rows;
};

// Consecutive rows of a matrix: plain values, or GGUF blocks of the matrix's own format.
struct RowSource {
  Format encoding;
  std::vector<RowRun> runs;  // Within the file, or within `memory` if there is no file.
  int file = -1;
  std::span<const uint8_t> memory;
  std::span<const float> importance;  // One for each column, or empty.
};

enum class LoadResult { done, stopped, cut_short, unreadable, not_finite, too_large };

// `first_row` is a multiple of kRowTile, as is the last row unless it ends the matrix.
LoadResult load_rows(Weights& weights, Matrix& matrix, int item, int first_row,
                     const RowSource& source, StopPoll poll = StopPoll());

// Fills `rows` with one matrix's rows from `first_row` on, in GGUF's layout.
void save_rows(const Weights& weights, const Matrix& matrix, int item, int first_row,
               std::span<uint8_t> rows);
// The same for whole matrices of a stack, on all threads. Each shard reads its own rows.
void save_stack(Weights& weights, const Matrix& matrix, int first_item, std::span<uint8_t> rows);

// Encodes single rows of plain values, padding them to whole blocks.
class RowEncoder {
 public:
  RowEncoder(const Kernels& kernels, Format format, int columns, std::span<const float> importance);

  LoadResult encode(Format encoding, const uint8_t* source, uint8_t* row);

 private:
  const Kernels& kernels_;
  Format format_;
  int columns_;
  std::vector<float> values_, importance_;
};

}  // namespace numadeck
