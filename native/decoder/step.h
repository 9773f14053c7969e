// One worker's view of a step, and the pieces from which operations are built.
#pragma once

#include <span>

#include "decoder/operations.h"
#include "decoder/stop_poll.h"

namespace numadeck {

struct Batch {
  int tokens = 0;
  const int32_t* token_ids = nullptr;
  std::vector<int> positions;             // Of each token, in its sequence.
  std::vector<const float*> rope_angles;  // By table: [tokens][width + 1].
  const std::deque<PagePool>* pools = nullptr;
  std::vector<AttentionSchedule> schedules;  // By kind.
};

// Rows ready to be multiplied.
struct Inputs {
  const float* floats;
  size_t stride;
  const ActivationBlock* blocks;  // Null if no quantized matrix asked for them.
  int rows;
};

// A shard's rows of a matrix, cut into tasks.
class RowChunks {
 public:
  struct Chunk {
    int first, rows;
  };

  RowChunks(const Matrix& matrix, const Worker& worker, int matrices = 1);

  int count() const { return ceil_div(last_ - first_, size_); }
  Chunk operator[](int index) const {
    const int first = first_ + index * size_;
    return {first, std::min(size_, last_ - first)};
  }

 private:
  int first_, last_, size_;
};

using Chunk = RowChunks::Chunk;

// Whose writes a barrier waits for.
enum class Reach { shard, all };

// What one worker went through in a step.
struct StepCounts {
  int barriers = 0;  // Of all threads.
  int shard_barriers = 0;
  int64_t tasks = 0;  // Shared out in its shard.
};

struct Step {
  Worker& worker;
  const Kernels& kernels;
  const Scratch& scratch;
  const Batch& batch;
  StepStop& stop;
  const ShardScratch& shard = scratch[worker.shard];
  const ThreadScratch& thread = shard.threads[worker.index];
  // Whose inputs each of `thread.reordered` holds.
  const void* reordered_for[2] = {};
  const void* operation = nullptr;  // The one that is running.
  StepCounts counts{};

  void barrier(Reach reach) {
    ++(reach == Reach::all ? counts.barriers : counts.shard_barriers);
    reach == Reach::all ? worker.global_barrier() : worker.shard_barrier();
  }
  // Every thread of the shard must call it, and then pass a barrier.
  template <class Task>
  void share(int64_t count, Task&& task) {
    counts.tasks += count;
    worker.for_each(static_cast<int>(count), task);
  }

  // For long operations to ask between their pieces. One token's are all short.
  bool is_stopping() const {
    if (worker.id == 0 && batch.tokens > 1) stop.poll(operation);
    return stop.is_raised();
  }

  const float* local(const Vector* vector) const {
    return vector ? vector->copies[worker.shard] : nullptr;
  }
  void normalize(const Norm& norm, const float* values, float* out) const;

  // Normalises and quantizes the first `rows` rows of `source`, or those listed in `picked`.
  // Every thread of the shard must call it.
  Inputs stage(const Buffer& source, int rows, const std::optional<Norm>& norm, bool quantize,
               const int32_t* picked = nullptr);

  // Adds the inputs to the matrix's calibration sums, if it is observed.
  void observe(Matrix& matrix, const Inputs& inputs) const;

  // Multiplies `count` input rows, from `first` on or those in `picked`, by a chunk of a matrix.
  // Returns thread.chunks[slot], with the bias added.
  float* multiply(const Linear& linear, int item, Chunk chunk, const Inputs& inputs, int count,
                  int slot, int first = 0, const int* picked = nullptr);

  // target[row][column...] = or += scale * values, on every shard.
  void write(const Buffer& target, size_t row, int column, int count, const float* values,
             float scale, bool accumulate) const;
};

// The checks that operations share.
void check_norm(const std::optional<Norm>& norm, int width);
void check_linear(const Linear& linear, int count, int columns, int rows);

// Multiplies staged inputs by each output's matrix.
void project(Step& step, const Inputs& inputs, std::span<const Project::Output> outputs,
             float scale, bool accumulate);

}  // namespace numadeck
