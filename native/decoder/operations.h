// The operations of a step. engine/numadeck/architectures/operations.py defines their meaning.
//
// `prepare` checks every size and reserves scratch. `run` is called on every worker, and a barrier
// follows it. The fields after an operation's own are set by `prepare` or by shortcuts.h.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "decoder/attention_schedule.h"
#include "decoder/scratch.h"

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
};

struct Norm {
  const Vector* weight;
  const Vector* bias;
  float epsilon;
  bool centered;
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
  struct Rotation {
    int table, width, offset;
    bool adjacent_pairs;
  };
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

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct RouteExperts {
  struct Routing {
    int top_k;
    bool sigmoid, renormalize;
    const Vector* selection_bias;
    int groups, top_groups;
  };
  FeedForward experts;  // Its matrices are stacks.
  Linear router;
  Routing routing;

  void prepare(Setup& setup);
  void run(Step& step) const;
};

using Operation =
    std::variant<Embed, Normalize, Project, ProjectHeads, Attend, FeedForward, RouteExperts>;

// Whether it keeps something of each token, for the tokens after it.
inline bool is_stateful(const Operation& operation) {
  return std::holds_alternative<Attend>(operation);
}

}  // namespace numadeck
