#include "sampling/scores.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace numadeck::sampling {
namespace {

void add(std::array<uint32_t, kChunkWords>& set, int token) {
  set[token % kChunk / kWordBits] |= 1u << token % kWordBits;
}

}  // namespace

Adjustments::Chunk& Adjustments::chunk_of(int token) {
  if (token < 0 || token >= kMaxVocabulary) throw std::invalid_argument("no such token");
  if (token / kChunk >= std::ssize(chunks_)) chunks_.resize(token / kChunk + 1);
  chunks_[token / kChunk].is_used = true;
  return chunks_[token / kChunk];
}

void Adjustments::penalise(int token) {
  if (penalty_ != 1) add(chunk_of(token).penalised, token);
}

void Adjustments::suppress(int token) { add(chunk_of(token).suppressed, token); }

void Adjustments::apply(int chunk, float* scores) const {
  const Chunk& sets = chunks_[chunk];
  for_each_in(sets.penalised.data(), [&, penalty = penalty_](int at) {
    // An index instead of a branch, since signs cannot be predicted.
    const float choices[] = {scores[at] / penalty, scores[at] * penalty};
    scores[at] = choices[std::signbit(scores[at])];
  });
  for_each_in(sets.suppressed.data(), [&](int at) { scores[at] = -INFINITY; });
}

Scores::Scores(const Passes& passes, std::span<const float> logits, const Adjustments& adjustments,
               Mask mask)
    : passes_(passes), logits_(logits), adjustments_(adjustments), mask_(mask) {
  if (logits.empty() || logits.size() > kMaxVocabulary) {
    throw std::invalid_argument("a row of logits is empty, or too long");
  }
}

const float* Scores::changed_chunk(int index) {
  const float* source = &logits_[index * kChunk];
  if (const int count = size() - index * kChunk; count < kChunk) {
    std::fill(std::copy_n(source, count, changed_), std::end(changed_), -INFINITY);
    source = changed_;
  }
  if (mask_) {
    const auto rest = mask_->subspan(std::min<size_t>(index * kChunkWords, mask_->size()));
    uint32_t padded[kChunkWords] = {};
    const bool is_short = rest.size() < kChunkWords;
    if (is_short) std::ranges::copy(rest, padded);
    passes_.copy_allowed(source, is_short ? padded : rest.data(), changed_);
  } else if (source != changed_) {
    passes_.copy(source, changed_);
  }
  if (adjustments_.changes(index)) adjustments_.apply(index, changed_);
  return changed_;
}

}  // namespace numadeck::sampling
