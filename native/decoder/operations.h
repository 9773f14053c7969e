// The operations of a step. engine/numadeck/architectures/operations.py defines their meaning.
//
// `prepare` checks every size and reserves scratch. `run` is called on every worker, and a barrier
// follows it. The fields after an operation's own are set by `prepare` or by shortcuts.h.
#pragma once

#include <optional>
#include <vector>

#include "decoder/attention_schedule.h"
#include "decoder/scratch.h"
#include "decoder/state_pool.h"

namespace numadeck {

struct Step;

struct Setup {
  int batch;
  int context;
  const std::vector<Shard>& shards;
  Needs& needs;
  std::deque<PagePool>& pools;
  std::vector<AttentionKind>& attentions;
  std::vector<int>& rope_widths;  // By table; 0 while unused.
  StatePool& states;
};

struct Norm {
  const Vector* weight;  // Null, like the bias, if there is none.
  const Vector* bias;
  float epsilon;
  bool centered;
  int group = 0;

  int width() const { return group > 0 || !weight ? group : weight->length; }
};

struct Rotation {
  int table, width, offset;
  bool adjacent_pairs;
};

struct Linear {
  Matrix* weight;
  const Vector* bias = nullptr;
};

struct Embed {
  const Buffer* target;
  const Matrix* table;
  const Matrix* positions;
  float scale;

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct Normalize {
  const Buffer *source, *target;
  Norm norm;
  bool accumulate;

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct Multiply {
  const Buffer *target, *values, *gate;
  const Vector* fixed_gate;
  Activation activation;
  float scale;
  bool accumulate;
  int width = 0;  // Of the product.

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct Match {
  const Buffer *left, *right, *target;
  float scale;

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct MixStreams {
  const Buffer *streams, *logits, *target, *openings;
  const Vector *scales, *biases;
  float epsilon;
  int rounds;

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct Project {
  struct Output {
    const Buffer* target;
    Linear linear;
  };
  const Buffer* source;
  std::vector<Output> outputs;
  std::optional<Norm> norm;
  float scale;
  bool accumulate;
  bool stays_on_shard = false;  // Each shard computes just what its own heads attend with.

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct ProjectHeads {
  const Buffer *source, *target;
  Matrix* stack;
  int carried;

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct Attend {
  const Buffer *query, *key, *value, *target;
  int heads, kv_heads, key_width, value_width;
  float scale;
  std::optional<Rotation> rotation;
  std::optional<Norm> query_norm, key_norm;
  std::vector<float> alibi_slopes;
  float alibi_scale = 1;
  bool alibi_in_bf16 = false;
  int window = 0;  // 0 sees everything.
  int pool = 0;
  std::optional<Norm> value_norm = {};
  const Vector* sinks = nullptr;
  bool is_causal = true;
  int layer = -1, kind = -1;        // Within the pool, and in `Setup::attentions`.
  const Project* reader = nullptr;  // The next operation, if nothing else reads the target.

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct FeedForward {
  const Buffer *source, *target;
  std::optional<Linear> gate;
  Linear up, down;
  Activation activation;
  std::optional<Norm> norm;
  const Vector* output_gate = nullptr;
  float scale = 1;
  bool accumulate = false;
  std::optional<Clamp> clamp = {};

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct RouteExperts {
  enum class Scoring { softmax, sigmoid, root_softplus };
  struct Routing {
    int top_k;
    Scoring scoring;
    bool renormalize;
    const Vector* selection_bias;
    int groups, top_groups;
    float softcap = 0;
    const Vector* expert_scales = nullptr;
    const Buffer* chosen = nullptr;
  };
  FeedForward experts;  // Its matrices are stacks.
  Linear router;        // Without a matrix if there are `logits`.
  Routing routing;
  const Buffer* logits = nullptr;

  int count() const { return experts.up.weight->count; }

  void prepare(Setup& setup);
  void run(Step& step) const;
};

}  // namespace numadeck
