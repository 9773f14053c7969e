// Runs a list of operations, and then the head, as one job on the pool.
#pragma once

#include <optional>
#include <span>

#include "decoder/step.h"
#include "decoder/stop_poll.h"

namespace numadeck {

// Operations that run by themselves, between those of other executors.
struct Leg {
  size_t start = 0, stop = 0;
  std::vector<const Buffer*> arrivals, departures;
};

struct Program {
  std::deque<Buffer> buffers;  // The first is the hidden state.
  std::vector<Operation> operations;
  // Side by side in each row: what a step is given, and the hidden states that it gives.
  std::vector<const Buffer*> inputs, outputs;
  std::vector<Leg> legs;
  std::optional<Linear> head;
  float head_scale = 1;
  int rope_tables = 0;

  const Buffer* add_buffer(int width);
};

struct StepRequest {
  std::vector<Span> spans;
  std::span<const int32_t> token_ids;  // For a program with an embedding.
  std::span<const float> hidden_inputs;
  std::vector<std::span<const float>> rope_angles;
  std::span<const int32_t> logit_rows;
  std::span<float> logits;
  std::span<float> hidden_outputs;  // Empty if not wanted.
  const int32_t* stop = nullptr;    // Any thread may make it non-zero.
  std::span<int32_t> choices;  // Empty if not wanted. For each routing in turn, [token][top_k].
  bool is_timed = false;
  Delay delay = {};
  // If set, only this leg runs. Each of its crossing buffers has rows of its own, at least a batch.
  std::optional<size_t> leg = {};
  std::vector<std::span<float>> arrivals = {}, departures = {};
};

class Decoder {
 public:
  // `weights` must outlive the decoder.
  Decoder(Weights& weights, Program program, int batch, CachePlan cache);
  Decoder(const Decoder&) = delete;

  // False if `request.stop` or `poll` stopped it.
  bool step(const StepRequest& request, StopPoll poll = StopPoll());
  void copy_page(int pool, int source, int target);
  // outputs[n][rows] = inputs[n][columns] times the matrix, for n up to the batch size.
  void multiply(Matrix& matrix, std::span<const float> inputs, std::span<float> outputs);

  // By worker, of the last step that was timed. The head counts as one more operation.
  const std::vector<Stopwatch>& stopwatches() const { return stopwatches_; }

  std::vector<Region> scratch_regions() const { return scratch_->regions(); }
  std::vector<Region> cache_regions() const;

 private:
  Batch checked_batch(const StepRequest& request) const;
  Leg checked_leg(const StepRequest& request, int tokens) const;
  bool can_drop_tokens(const Batch& batch, const StepRequest& request) const;
  // Moves these tokens' activations to the first rows.
  void keep_only(Step& step, std::span<const int32_t> tokens) const;

  Weights& weights_;
  std::shared_ptr<Pool> pool_;
  Program program_;
  int batch_, context_;
  std::deque<PagePool> pages_;
  StatePool states_;
  std::vector<AttentionKind> attentions_;
  std::vector<int> rope_widths_;
  int vocabulary_ = 0;     // 0 without an embedding.
  size_t past_state_ = 0;  // The operations from here on know nothing of sequences.
  size_t choices_ = 0;     // Of experts, by one token in all layers.
  std::optional<Scratch> scratch_;
  std::vector<Stopwatch> stopwatches_;
};

}  // namespace numadeck
