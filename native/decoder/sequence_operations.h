// The operations of architectures/recurrent.py and sparse.py, which look at spans.
#pragma once

#include <variant>

#include "decoder/operations.h"

namespace numadeck {

struct Convolution {
  const Vector* weight;
  const Vector* bias;
  int taps;
  Activation activation;
};

struct Convolve {
  const Buffer *source, *target;
  Convolution convolution;
  int dilation;
  bool accumulate;
  StatePlace place = {};

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct Recur {
  const Buffer *query, *key, *value, *gate, *steps, *strength, *target;
  int heads, key_heads, key_width, value_width;
  Convolution convolutions[3];
  const Vector *rate, *step_bias, *skip;
  Activation gate_activation;
  std::optional<Norm> norm;
  std::optional<float> floor;
  float least_step, most_step;
  bool is_tiled;
  StatePlace place = {};
  const Project* reader = nullptr;  // As for `Attend`.

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct Average {
  const Buffer *source, *gate, *target;
  const Vector* bias;
  int size;
  bool overlaps;
  StatePlace place = {};

  void prepare(Setup& setup);
  void run(Step& step) const;
};

// One layer of a pool of entries.
struct Memory {
  int pool, layer;
};

struct Remember {
  const Buffer *key, *value;
  CacheShape shape;
  std::optional<Norm> key_norm;
  std::optional<Rotation> rotation;
  Memory memory;

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct Choose {
  Memory memory;
  const Buffer *query, *weights, *target;
  int heads, count;
  std::optional<Norm> query_norm;
  std::optional<Rotation> rotation;
  bool adds_tail;
  int block, forced;    // `block` is 0 for scores of single entries.
  int most_scores = 0;  // In one list.

  void prepare(Setup& setup);
  void run(Step& step) const;
};

struct AttendSparse {
  struct Recall {
    Memory memory;
    const Buffer* chosen;
    int group, lists;
  };
  const Buffer *query, *target;
  int heads, value_width;
  float scale;
  std::vector<Recall> recalls;
  std::optional<Rotation> rotation;
  std::optional<Norm> query_norm;
  const Vector* sinks;
  bool rotates_back;

  void prepare(Setup& setup);
  void run(Step& step) const;
};

using Operation =
    std::variant<Embed, Normalize, Multiply, Match, MixStreams, Project, ProjectHeads, FeedForward,
                 RouteExperts, Attend, Convolve, Recur, Average, Remember, Choose, AttendSparse>;

template <class... Kinds>
bool is_one_of(const Operation& operation) {
  return (std::holds_alternative<Kinds>(operation) || ...);
}

// Whether a token's result depends on other tokens, or theirs on it.
inline bool is_stateful(const Operation& operation) {
  return is_one_of<Attend, Convolve, Recur, Average, Remember, Choose, AttendSparse>(operation);
}

}  // namespace numadeck
