// A row of logits as the filters see it: penalised, suppressed and masked.
#pragma once

#include <array>
#include <bit>
#include <optional>
#include <span>
#include <vector>

#include "sampling/passes.h"

namespace numadeck::sampling {

inline constexpr int kMaxVocabulary = 1 << 24;

using Mask = std::optional<std::span<const uint32_t>>;

// Visits the places in one chunk's set, in order.
template <class Visit>
void for_each_in(const uint32_t* set, Visit visit) {
  for (int word = 0; word < kChunkWords; word += 2) {
    uint64_t bits = set[word] | uint64_t{set[word + 1]} << kWordBits;
    for (; bits; bits &= bits - 1) visit(word * kWordBits + std::countr_zero(bits));
  }
}

// The tokens whose logits one reply changes.
class Adjustments {
 public:
  explicit Adjustments(float penalty = 1) : penalty_(penalty) {}

  void penalise(int token);
  void suppress(int token);

  bool changes(int chunk) const { return chunk < std::ssize(chunks_) && chunks_[chunk].is_used; }
  void apply(int chunk, float* scores) const;

 private:
  struct Chunk {
    bool is_used = false;
    std::array<uint32_t, kChunkWords> penalised{}, suppressed{};
  };

  Chunk& chunk_of(int token);

  float penalty_;
  std::vector<Chunk> chunks_;
};

// Makes a chunk's scores when they are asked for, so the row is neither changed nor copied whole.
class Scores {
 public:
  // Tokens beyond the end of a mask are not allowed.
  Scores(const Passes& passes, std::span<const float> logits, const Adjustments& adjustments,
         Mask mask);

  int size() const { return static_cast<int>(logits_.size()); }
  int chunk_count() const { return (size() + kChunk - 1) / kChunk; }
  // Valid until the next call. The last chunk is filled up with minus infinity.
  const float* chunk(int index) {
    const bool is_plain = !mask_ && index < size() / kChunk && !adjustments_.changes(index);
    return is_plain ? &logits_[index * kChunk] : changed_chunk(index);
  }

 private:
  const float* changed_chunk(int index);

  const Passes& passes_;
  std::span<const float> logits_;
  const Adjustments& adjustments_;
  Mask mask_;
  alignas(64) float changed_[kChunk];
};

}  // namespace numadeck::sampling
