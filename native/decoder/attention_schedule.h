// Cuts one step's attention into tasks, once for all layers of a kind.
//
// A query's result is the merge, in position order, of one partial result for each tile. Where
// there is enough work for every thread, one task takes a block of queries through all their tiles.
// Otherwise each tile's owner computes its partials, and the merge follows a barrier. Both ways do
// the same sums in the same order.
#pragma once

#include "decoder/span.h"

namespace numadeck {

inline constexpr int kQueryBlock = 48;  // The most queries in a task.

// What the layers that share a schedule have in common.
struct AttentionKind {
  int pool;
  int heads;
  bool is_causal;
  size_t most_partials;  // In one round.

  AttentionKind(int pool_index, int query_heads, bool causal, const CacheShape& shape, int batch,
                int context);
  bool operator==(const AttentionKind&) const = default;
};

class AttentionSchedule {
 public:
  // Some of a span's queries of each KV head, which are numbered token * group + member.
  struct Strip {
    const int* pages;
    int first_token, position;  // The span's first, in the batch and in its sequence.
    int first, last;
    int first_tile, last_tile;  // Both are seen.
    size_t first_partial;
    int end;  // Of the span, in its sequence.

    int rows() const { return last - first; }
    int tiles() const { return last_tile - first_tile + 1; }
    // In the work space of the tile's owner.
    size_t partial(int kv_head, int tile, int row) const {
      return first_partial + (size_t{1} * kv_head * tiles() + tile - first_tile) * rows() + row -
             first;
    }
  };

  static constexpr int kAllTiles = -1;
  struct Task {
    int strip, kv_head;
    int first, last;
    int tile = kAllTiles;
  };
  // Tokens of one span whose keys share cache lines.
  struct Store {
    int page, kv_head;
    int first_token, position, tokens;
  };
  template <class T>
  using ByShard = std::vector<std::vector<T>>;
  struct Round {
    ByShard<Task> tasks, merges;
    size_t partials = 0;
  };

  AttentionSchedule(const AttentionKind& kind, const PagePool& pool, std::span<const Span> spans,
                    const Pool& threads);

  int last_seen(int position, int span_end) const {
    const int window = pool_.shape().window;
    if (kind_.is_causal) return position;
    return window > 0 && window < span_end - position ? position + window - 1 : span_end - 1;
  }

  ByShard<Store> stores;
  std::vector<Strip> strips;
  std::vector<Round> rounds;
  bool reads_other_shards = false;  // Some task reads tiles that another shard stores.

 private:
  Strip strip_of(const Span& span, int first_token, int first, int last) const;
  void add_stores(const Span& span, int first_token);
  void add_blocks(const Span& span, int first_token);
  void add_tiles(const Span& span, int first_token, int pieces);
  void add_merges(int strip);
  void start_round();
  void mix_spans(std::vector<Task>& tasks, int threads) const;

  const AttentionKind& kind_;
  const PagePool& pool_;
  int shards_, kv_heads_, group_;
};

}  // namespace numadeck
