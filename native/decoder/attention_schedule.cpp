#include "decoder/attention_schedule.h"

#include <utility>

namespace numadeck {
namespace {

constexpr int kStoreRun = 32;
// With fewer queries than this, a tile takes as long as reading it does.
constexpr int kStreamingRows = 4;

// So many tokens are limited by reading the cache; more are limited by arithmetic.
int few_tokens(int heads) { return std::clamp(256 / heads, 1, 8); }

int64_t work_of(int rows, int tiles) { return int64_t{std::max(rows, kStreamingRows)} * tiles; }

}  // namespace

AttentionKind::AttentionKind(int pool_index, int query_heads, bool causal, const CacheShape& shape,
                             int batch, int context)
    : pool(pool_index), heads(query_heads), is_causal(causal) {
  int tiles = ceil_div(context, kCacheTile);
  if (shape.window > 0 && causal) tiles = std::min(tiles, shape.window / kCacheTile + 3);
  most_partials = size_t{1} * std::min(batch, few_tokens(heads)) * heads * tiles;
}

AttentionSchedule::AttentionSchedule(const AttentionKind& kind, const PagePool& pool,
                                     std::span<const Span> spans, const Pool& threads)
    : stores(threads.shard_count()),
      kind_(kind),
      pool_(pool),
      shards_(threads.shard_count()),
      kv_heads_(pool.shape().kv_heads),
      group_(kind.heads / kv_heads_) {
  const auto whole = [&](const Span& span) { return strip_of(span, 0, 0, span.tokens * group_); };
  int64_t work = 0;
  for (const Span& span : spans)
    work += kv_heads_ * work_of(whole(span).rows(), whole(span).tiles());
  const auto goes_in_blocks = [&](const Span& span) {
    const Strip all = whole(span);
    const int64_t if_all_had_one =
        threads.worker_count() * work_of(std::min(all.rows(), kQueryBlock), all.tiles());
    if (span.tokens <= few_tokens(kind.heads)) {
      return pool.keeps_heads_whole() && 4 * if_all_had_one <= work;
    }
    // Unless sharing out tiles would keep at least twice as many threads busy.
    return if_all_had_one < 2 * work || all.tiles() < 2 * ceil_div(all.rows(), kQueryBlock);
  };
  int64_t tasks = 0;
  for (const Span& span : spans) {
    const Strip all = whole(span);
    tasks += kv_heads_ * (goes_in_blocks(span) ? ceil_div(all.rows(), kQueryBlock) : all.tiles());
  }

  start_round();
  int first_token = 0;
  for (const Span& span : spans) {
    add_stores(span, first_token);
    if (goes_in_blocks(span)) {
      add_blocks(span, first_token);
    } else {
      add_tiles(span, first_token,
                static_cast<int>(ceil_div<int64_t>(threads.worker_count(), tasks)));
    }
    first_token += span.tokens;
  }
  for (Round& round : rounds) {
    for (int shard = 0; shard < shards_ && spans.size() > 1; ++shard) {
      mix_spans(round.tasks[shard], static_cast<int>(threads.shards()[shard].cpus.size()));
    }
  }
}

AttentionSchedule::Strip AttentionSchedule::strip_of(const Span& span, int first_token, int first,
                                                     int last) const {
  return {span.pages[kind_.pool].data(),
          first_token,
          span.position,
          first,
          last,
          pool_.shape().first_seen(span.position + first / group_) / kCacheTile,
          last_seen(span.position + (last - 1) / group_, span.position + span.tokens) / kCacheTile,
          0,
          span.position + span.tokens};
}

void AttentionSchedule::add_stores(const Span& span, int first_token) {
  const int stop = span.position + span.tokens;
  for (int at = span.position, next; at < stop; at = next) {
    next = std::min(stop, round_up(at + 1, kStoreRun));
    const int page = span.pages[kind_.pool][at / kCacheTile];
    for (int head = 0; head < kv_heads_; ++head) {
      stores[pool_.owner(page, head)].push_back(
          {page, head, first_token + at - span.position, at, next - at});
    }
  }
}

void AttentionSchedule::add_blocks(const Span& span, int first_token) {
  const int rows = span.tokens * group_, index = static_cast<int>(strips.size());
  strips.push_back(strip_of(span, first_token, 0, rows));
  reads_other_shards |= !pool_.keeps_heads_whole();
  for (int head = 0; head < kv_heads_; ++head) {
    for (int first = 0; first < rows; first += kQueryBlock) {
      // A head's blocks are dealt out like its pages: to its one owner, or in turn to several.
      const int shard = pool_.owner(first / kQueryBlock % pool_.pages(), head);
      rounds.back().tasks[shard].push_back(
          {index, head, first, std::min(rows, first + kQueryBlock)});
    }
  }
}

// With more threads than tiles, `pieces` of them share a tile's queries.
void AttentionSchedule::add_tiles(const Span& span, int first_token, int pieces) {
  const int rows = span.tokens * group_, few_rows = few_tokens(kind_.heads) * group_;
  for (int first = 0; first < rows; first += few_rows) {
    Strip strip = strip_of(span, first_token, first, std::min(rows, first + few_rows));
    const bool needs_merge = strip.tiles() > 1;
    const size_t partials = needs_merge ? size_t{1} * kv_heads_ * strip.tiles() * strip.rows() : 0;
    if (rounds.back().partials + partials > kind_.most_partials) start_round();
    Round& round = rounds.back();
    strip.first_partial = std::exchange(round.partials, round.partials + partials);
    const int index = static_cast<int>(strips.size());
    strips.push_back(strip);

    const int count = std::clamp(pieces, ceil_div(strip.rows(), kQueryBlock), strip.rows());
    for (int tile = strip.first_tile; tile <= strip.last_tile; ++tile) {
      for (int head = 0; head < kv_heads_; ++head) {
        for (int piece = 0; piece < count; ++piece) {
          round.tasks[pool_.owner(strip.pages[tile], head)].push_back(
              {index, head, first + strip.rows() * piece / count,
               first + strip.rows() * (piece + 1) / count, needs_merge ? tile : kAllTiles});
        }
      }
    }
    if (needs_merge) add_merges(index);
  }
}

void AttentionSchedule::add_merges(int index) {
  const Strip& strip = strips[index];
  const int count = kv_heads_ * strip.rows();
  for (int at = 0; at < count; ++at) {
    const int head = at / strip.rows(), row = strip.first + at % strip.rows();
    const int shard = pool_.keeps_heads_whole() ? pool_.owner(0, head) : at * shards_ / count;
    rounds.back().merges[shard].push_back({index, head, row, row + 1});
  }
}

void AttentionSchedule::start_round() {
  rounds.push_back({ByShard<Task>(shards_), ByShard<Task>(shards_)});
}

// Spans differ in the cost of a task, so each thread's run of tasks gets its share of every span.
void AttentionSchedule::mix_spans(std::vector<Task>& tasks, int threads) const {
  std::vector<std::span<const Task>> by_span;
  const auto span_of = [&](const Task& task) { return strips[task.strip].first_token; };
  for (auto first = tasks.begin(), last = first; first != tasks.end(); first = last) {
    while (last != tasks.end() && span_of(*last) == span_of(*first)) ++last;
    by_span.emplace_back(first, last);
  }
  std::vector<Task> mixed;
  mixed.reserve(tasks.size());
  for (int thread = 0; thread < threads; ++thread) {
    for (std::span<const Task> own : by_span) {
      mixed.insert(mixed.end(), own.begin() + own.size() * thread / threads,
                   own.begin() + own.size() * (thread + 1) / threads);
    }
  }
  tasks = std::move(mixed);
}

}  // namespace numadeck
