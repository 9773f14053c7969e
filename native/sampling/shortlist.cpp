#include "sampling/shortlist.h"

#include <cfloat>
#include <cmath>
#include <memory>
#include <numeric>

#include "sampling/selection.h"

namespace numadeck::sampling {
namespace {

// Grows to the largest vocabulary. It is not cleared, so pages that no list reaches cost nothing.
template <class T>
T* kept_memory(size_t count) {
  thread_local std::unique_ptr<T[]> memory;
  thread_local size_t capacity = 0;
  if (count > capacity) {
    memory.reset(new T[count]);
    capacity = count;
  }
  return memory.get();
}

double total_of(std::span<const float> sums) {
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace

Shortlist::Shortlist(const Passes& passes, Scores& scores, float temperature_scale)
    : passes_(passes), scores_(scores), scale_(temperature_scale) {
  const int chunks = scores.chunk_count(), room = chunks * kChunk;
  tokens_ = kept_memory<int32_t>(room);
  values_ = kept_memory<float>(2 * (room + chunks));
  spare_ = values_ + room;
  chunk_tops_ = spare_ + room;
  sums_ = chunk_tops_ + chunks;
  float top = -INFINITY;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    chunk_tops_[chunk] = passes.largest(scores.chunk(chunk));
    top = std::max(top, chunk_tops_[chunk]);
  }
  top_ = top;
}

int Shortlist::first_best_token() {
  const auto place_in = [&](const float* values, int count) {
    return static_cast<int>(std::find(values, values + count, top_) - values);
  };
  const int chunk = place_in(chunk_tops_, scores_.chunk_count());
  return chunk * kChunk + place_in(scores_.chunk(chunk), kChunk);
}

bool Shortlist::list_top(int k) {
  if (k <= 0 || k >= scores_.size()) return false;
  list_scores(bound_on_top(k));
  if (std::ssize(values()) < k) {
    count_ = 0;  // The k-th best is minus infinity.
    return false;
  }
  keep_at_least(kth_largest(k, values(), spare_));
  return true;
}

// The k-th best of some disjoint groups' best scores cannot exceed the k-th best score.
float Shortlist::bound_on_top(int k) {
  const int chunks = scores_.chunk_count();
  if (2 * k <= chunks) return kth_largest(k, {chunk_tops_, static_cast<size_t>(chunks)}, spare_);
  const int rows = 2 * k / kChunk + 1;
  if (2 * rows > chunks) return -INFINITY;
  std::fill_n(spare_, rows * kChunk, -INFINITY);
  for (int chunk = 0; chunk < chunks; ++chunk) {
    passes_.raise(scores_.chunk(chunk), spare_ + chunk % rows * kChunk);
  }
  return kth_largest(k, {spare_, static_cast<size_t>(rows * kChunk)}, spare_);
}

void Shortlist::list_scores(float lowest) {
  lowest = std::max(lowest, -FLT_MAX);
  size_t count = 0;
  for (int chunk = 0; chunk < scores_.chunk_count(); ++chunk) {
    if (chunk_tops_[chunk] < lowest) continue;
    const float* scores = scores_.chunk(chunk);
    uint32_t marked[kChunkWords];
    passes_.mark(scores, lowest, marked);
    for_each_in(marked, [&](int at) {
      tokens_[count] = chunk * kChunk + at;
      values_[count++] = scores[at];
    });
  }
  count_ = count;
}

int Shortlist::pad(float filler) {
  const int chunks = static_cast<int>((count_ + kChunk - 1) / kChunk);
  std::fill(values_ + count_, values_ + chunks * kChunk, filler);
  return chunks;
}

void Shortlist::weigh() {
  const int chunks = pad(-INFINITY);
  for (float* chunk = values_; chunk < values_ + chunks * kChunk; chunk += kChunk) {
    passes_.weigh(chunk, top_, scale_, chunk);
  }
}

void Shortlist::list_heavy(float lowest_weight) {
  // The scores are cut a little too low, so that only the weights decide.
  constexpr double kMargin = 1e-3;
  const double lowest = top_ + (std::log(double{lowest_weight}) - kMargin) / scale_;
  list_scores(std::nextafter(static_cast<float>(std::max<double>(lowest, -FLT_MAX)), -INFINITY));
  weigh();
  keep_at_least(lowest_weight);
}

void Shortlist::list_nucleus(double share, float lowest_weight) {
  const double total = total_of(chunk_sums()), needed = share * total;
  // Tokens lighter than this cannot add up to what lies outside the nucleus.
  const auto negligible = static_cast<float>((total - needed) / scores_.size());
  const float last = std::max(lowest_weight, std::min(negligible, 1.0f));
  // Most nuclei are a few heavy tokens, so short lists are tried first.
  for (const float tried : {0x1p-8f, 0x1p-14f, 0.0f}) {
    list_heavy(std::max(tried, last));
    if (tried <= last || total_of(listed_sums()) >= needed) break;
  }
  keep_reaching(needed);
}

void Shortlist::keep_nucleus(double share) { keep_reaching(share * total_of(listed_sums())); }

void Shortlist::keep_reaching(double needed) {
  keep_at_least(value_reaching(needed, values(), spare_, [](float weight) { return weight; }));
}

void Shortlist::keep_at_least(float lowest) {
  size_t kept = 0;
  for (size_t i = 0; i < count_; ++i) {
    const float value = values_[i];
    tokens_[kept] = tokens_[i];
    values_[kept] = value;
    kept += value >= lowest;
  }
  count_ = kept;
}

std::span<const float> Shortlist::listed_sums() {
  const int chunks = pad(0);
  for (int chunk = 0; chunk < chunks; ++chunk) sums_[chunk] = passes_.sum(values_ + chunk * kChunk);
  return {sums_, static_cast<size_t>(chunks)};
}

std::span<const float> Shortlist::chunk_sums() {
  const int chunks = scores_.chunk_count();
  for (int chunk = 0; chunk < chunks; ++chunk) {
    sums_[chunk] = chunk_tops_[chunk] == -INFINITY ? 0 : passes_.sum(chunk_weights(chunk).data());
  }
  return {sums_, static_cast<size_t>(chunks)};
}

std::span<const float> Shortlist::chunk_weights(int chunk) {
  passes_.weigh(scores_.chunk(chunk), top_, scale_, spare_);
  return {spare_, kChunk};
}

}  // namespace numadeck::sampling
