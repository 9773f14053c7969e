// One worker's view of a step, and the pieces from which operations are built.
#pragma once

#include <span>

#include "decoder/sequence_operations.h"
#include "decoder/stop_poll.h"
#include "decoder/stopwatch.h"

namespace numadeck {

struct Batch {
  int tokens = 0;
  const int32_t* token_ids = nullptr;
  std::vector<int> positions;             // Of each token, in its sequence.
  std::vector<const float*> rope_angles;  // By table: [tokens][width + 1].
  std::span<const Span> spans;
  std::vector<int> first_tokens;  // Of each span.
  std::vector<int> span_of;       // Each token.
  const std::deque<PagePool>* pools = nullptr;
  const StatePool* states = nullptr;
  std::vector<AttentionSchedule> schedules;  // By kind.
};

// Rows ready to be multiplied.
struct Inputs {
  const float* floats;
  size_t stride;
  const ActivationBlock* blocks;  // Null if no quantized matrix asked for them.
  int rows;
};

struct Step;

// A shard's rows of a matrix, cut into tasks.
class RowChunks {
 public:
  struct Chunk {
    int first, rows;
    int first_column = 0, columns = 0;  // 0 stands for all. Only plain formats can take fewer.
    int next_item = -1;  // The matrix of the stack that will probably be read after this one.
  };

  // No chunk but the last has fewer rows than `least`.
  RowChunks(const Matrix& matrix, const Step& step, int matrices = 1, int least = kRowTile);
  RowChunks(int first, int last, const Step& step, int matrices, int least = kRowTile);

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

struct Step {
  Worker& worker;
  const Kernels& kernels;
  const Scratch& scratch;
  const Batch& batch;
  StepStop& stop;
  Stopwatch* stopwatch = nullptr;
  int32_t* choices = nullptr;  // If they are wanted, where the next routing lists its experts.
  const ShardScratch& shard = scratch[worker.shard];
  const ThreadScratch& thread = shard.threads[worker.index];
  // Whose inputs each of `thread.reordered` holds.
  const void* reordered_for[2] = {};
  const void* stop_point = nullptr;  // The next operation after which all threads meet.
  bool is_last = false;              // The operation after this one runs on other rows, if at all.
  const Buffer* handed = nullptr;    // Whose rows the previous operation left as blocks.

  void barrier(Reach reach) const {
    const auto wait = [&] {
      reach == Reach::all ? worker.global_barrier() : worker.shard_barrier();
    };
    stopwatch ? stopwatch->time(wait) : wait();
  }
  // Every thread of the shard must call it, and then pass a barrier.
  template <class Task>
  void share(int64_t count, Task&& task) const {
    worker.for_each(static_cast<int>(count), task);
  }

  // For long operations to ask between their pieces. One token's are all short.
  bool is_stopping() const {
    if (worker.id == 0 && batch.tokens > 1) stop.poll(stop_point);
    return stop.is_raised();
  }

  const float* local(const Vector* vector) const {
    return vector ? vector->copies[worker.shard] : nullptr;
  }
  // `skip` is how far into the norm's weight these values lie.
  void normalize(const Norm& norm, const float* values, float* out, int skip = 0) const;
  // Copies one head, normed and rotated. Returns the rope's factor for queries.
  float position_head(const float* head, int width, const std::optional<Norm>& norm,
                      const std::optional<Rotation>& rotation, int token, float* out) const;
  // Whether `reader`, the next operation, can take the result as blocks, in pieces this wide.
  bool can_hand_over(const Project* reader, int piece) const;

  // Normalises and quantizes the first `rows` rows of `source`, or those listed in `picked`.
  // Every thread of the shard must call it.
  Inputs stage(const Buffer& source, int rows, const std::optional<Norm>& norm, bool quantize,
               const int32_t* picked = nullptr);

  // Multiplies `count` input rows, from `first` on or those in `picked`, by a chunk of a matrix.
  // Returns thread.chunks[slot], with the bias added.
  float* multiply(const Linear& linear, int item, Chunk chunk, const Inputs& inputs, int count,
                  int slot, int first = 0, const int* picked = nullptr);

  // target[row][column...] = or += scale * values, on every shard.
  void write(const Buffer& target, size_t row, int column, int count, const float* values,
             float scale, bool accumulate) const;

  // Quantizes part of a row of this width for every shard. It starts at a whole block.
  void hand_over(int width, size_t row, int column, int count, const float* values) const;
  // The rows that were handed over, once all threads have met.
  Inputs take_over(int width, int rows) const;
};

// Whether a product needs nothing but the blocks of its inputs.
bool reads_only_blocks(const Matrix& matrix);

// What turns a query's weighted sums into its result. `extra` is the end of its partial result.
float softmax_scale(const float* extra, const float* sinks, int head);

// The checks that operations share.
void check_norm(const std::optional<Norm>& norm, int width);
void check_head(Setup& setup, int width, const std::optional<Norm>& norm,
                const std::optional<Rotation>& rotation);
const CacheShape& checked_memory(const Setup& setup, Memory memory);
// Room to hand over a buffer's rows.
void reserve_handing(Setup& setup, const Buffer& target);
void check_linear(const Linear& linear, int count, int columns, int rows);

// Multiplies staged inputs by each output's matrix.
void project(Step& step, const Inputs& inputs, std::span<const Project::Output> outputs,
             float scale, bool accumulate, bool stays_on_shard = false);

}  // namespace numadeck
