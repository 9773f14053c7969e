// Causal attention over the tiled KV cache.
//
// A query's result is the merge, in position order, of one partial result for each tile. A few
// tokens are limited by reading the cache, so each tile's owner computes its partials and the
// merge follows a barrier. Many tokens are limited by arithmetic, so one task takes a block of
// queries through all their tiles. Where such blocks would leave most threads idle, the tokens go
// the first way, a few at a time. Both ways do the same sums in the same order.
#include "decoder/checks.h"
#include "decoder/step.h"

namespace numadeck {
namespace {

constexpr int kQueryBlock = 48;
constexpr int kStoreRun = 32;  // Positions whose keys share cache lines.

int few_tokens(const Attend& op) { return std::clamp(256 / op.heads, 1, 8); }

size_t partial_floats(const TileLayout& layout) { return layout.value_stride + kPartialExtra; }

struct ThreadSpace {
  float *queries, *totals, *partials, *unpacked;

  ThreadSpace(Carver& carver, const TileLayout& layout)
      : queries(carver.take<float>(kQueryBlock * size_t{1} * layout.key_width)),
        totals(carver.take<float>(kQueryBlock * partial_floats(layout))),
        partials(carver.take<float>(kQueryBlock * partial_floats(layout))),
        unpacked(
            carver.take<float>(kCacheTile * (size_t{1} * layout.key_width + layout.value_stride))) {
  }
};

class Attention {
 public:
  Attention(const Attend& op, Step& step)
      : op_(op),
        step_(step),
        worker_(step.worker),
        cache_(*step.batch.cache),
        plan_(cache_.plan()),
        carver_(step.thread.work),
        space_(carver_, plan_.layout),
        group_(op.heads / op.kv_heads),
        rows_(step.batch.tokens * group_),
        blocks_(ceil_div(rows_, kQueryBlock)) {}

  void run() {
    store_keys_and_values();
    const int few_rows = few_tokens(op_) * group_;
    if (rows_ > few_rows && blocks_occupy_threads()) {
      worker_.global_barrier();  // A block of queries reads tiles of any shard.
      return attend_blocks();
    }
    worker_.shard_barrier();  // Tiles are read by the shard that wrote them.
    for (int first = 0; first < rows_; first += few_rows) {
      if (first > 0) worker_.global_barrier();  // The earlier rows' partials have been merged.
      const Rows rows{first, std::min(few_rows, rows_ - first)};
      attend_own_tiles(rows);
      worker_.global_barrier();  // A head's partials may lie on any shard.
      merge_heads(rows);
    }
  }

 private:
  struct Rows {
    int first, count;
    int last() const { return first + count; }
  };

  // False if sharing out tiles instead would keep at least twice as many threads busy.
  bool blocks_occupy_threads() const {
    const int tiles = last_tile(0) - first_tile(0) + 1;
    return 2 * blocks_ > std::min(tiles, worker_.pool_size / op_.kv_heads);
  }

  // The queries of one KV head are numbered token by token: row = token * group + member.
  int position_of(int row) const { return step_.batch.position + row / group_; }
  int head_of(int kv_head, int row) const { return kv_head * group_ + row % group_; }
  int first_seen(int position) const {
    return op_.window > 0 ? std::max(0, position - op_.window + 1) : 0;
  }
  int first_tile(int row) const { return first_seen(position_of(row)) / kCacheTile; }
  int last_tile(int row) const { return position_of(row) / kCacheTile; }
  const uint8_t* tile_of(int tile, int kv_head) const {
    return cache_.tile(op_.layer, tile * op_.kv_heads + kv_head);
  }

  float* stored_partial(Rows rows, int tile, int kv_head, int row) const {
    const int unit = tile * op_.kv_heads + kv_head;
    const size_t index = static_cast<size_t>(plan_.slots[unit]) * rows.count + row - rows.first;
    return reinterpret_cast<float*>(step_.scratch[plan_.owners[unit]].work) +
           index * partial_floats(plan_.layout);
  }

  // Copies one head out of its buffer, normed and rotated. Returns the rope's factor for queries.
  float position_head(const Buffer& source, const std::optional<Norm>& norm, int token, int head,
                      float* out) const {
    std::copy_n(source.row(worker_.shard, token) + head * op_.key_width, op_.key_width, out);
    if (norm) step_.normalize(*norm, out, out);
    if (!op_.rotation) return 1;
    const Attend::Rotation& rotation = *op_.rotation;
    const float* angles =
        step_.batch.rope_angles[rotation.table] + token * (size_t{1} + rotation.width);
    step_.kernels.rotate(out + rotation.offset, angles, rotation.width, rotation.adjacent_pairs);
    return angles[rotation.width];
  }

  void store_keys_and_values() {
    const int start = step_.batch.position, stop = start + step_.batch.tokens;
    const int runs = (stop - 1) / kStoreRun - start / kStoreRun + 1;
    worker_.for_each(runs * op_.kv_heads, [&](int task) {
      const int run = (start / kStoreRun + task / op_.kv_heads) * kStoreRun;
      const int tile = run / kCacheTile, head = task % op_.kv_heads;
      if (plan_.owner(tile, head) != worker_.shard) return;
      for (int at = std::max(start, run); at < std::min(stop, run + kStoreRun); ++at) {
        position_head(*op_.key, op_.key_norm, at - start, head, space_.queries);
        const float* value =
            op_.value ? op_.value->row(worker_.shard, at - start) + head * op_.value_width
                      : nullptr;
        step_.kernels.store_position(plan_.layout,
                                     cache_.tile(op_.layer, tile * op_.kv_heads + head),
                                     at % kCacheTile, space_.queries, value);
      }
    });
  }

  void load_queries(int kv_head, int first, int last) const {
    for (int row = first; row < last; ++row) {
      float* query = space_.queries + (row - first) * op_.key_width;
      const float factor =
          position_head(*op_.query, op_.query_norm, row / group_, head_of(kv_head, row), query);
      step_.kernels.scale_add(query, op_.scale * factor, nullptr, op_.key_width, query);
    }
  }

  // Attends one tile with those of the loaded rows that see it.
  template <class PartialOf>
  void attend_tile(int tile, int kv_head, int first, int last, const uint8_t* next_tile,
                   PartialOf&& partial_of) const {
    const int start = tile * kCacheTile;
    TileQuery queries[kQueryBlock];
    int count = 0;
    for (int row = first; row < last; ++row) {
      const int position = position_of(row);
      const int from = std::max(0, first_seen(position) - start);
      const int to = std::min(kCacheTile, position + 1 - start);
      if (from >= to) continue;
      queries[count++] = {space_.queries + (row - first) * op_.key_width,
                          partial_of(row),
                          from,
                          to,
                          position,
                          op_.alibi_slopes.empty() ? 0 : op_.alibi_slopes[head_of(kv_head, row)]};
    }
    step_.kernels.attend_tile({&plan_.layout, tile_of(tile, kv_head), next_tile, start,
                               op_.alibi_scale, op_.alibi_in_bf16, space_.unpacked},
                              queries, count);
  }

  void finish(int kv_head, int row, const float* total) const {
    step_.write(*op_.target, row / group_, head_of(kv_head, row) * op_.value_width, op_.value_width,
                total, 1 / total[plan_.layout.value_stride + kWeightSum], false);
  }

  void attend_own_tiles(Rows rows) {
    const std::vector<int>& all = plan_.units[worker_.shard];
    const std::span units(
        std::ranges::lower_bound(all, first_tile(rows.first) * op_.kv_heads),
        std::ranges::lower_bound(all, (last_tile(rows.last() - 1) + 1) * op_.kv_heads));
    const int blocks = ceil_div(rows.count, kQueryBlock);
    worker_.for_each(static_cast<int>(units.size()) * blocks, [&](int task) {
      if (step_.is_stopping()) return;
      const size_t index = task / blocks;
      const int tile = units[index] / op_.kv_heads, kv_head = units[index] % op_.kv_heads;
      const int first = rows.first + task % blocks * kQueryBlock;
      const int last = std::min(rows.last(), first + kQueryBlock);
      load_queries(kv_head, first, last);
      attend_tile(tile, kv_head, first, last,
                  cache_.tile(op_.layer, units[std::min(index + 1, units.size() - 1)]),
                  [&](int row) { return stored_partial(rows, tile, kv_head, row); });
    });
  }

  void merge_heads(Rows rows) {
    const int64_t all_rows = int64_t{op_.kv_heads} * rows.count, shards = std::ssize(plan_.units);
    const int first = static_cast<int>(all_rows * worker_.shard / shards);
    const int last = static_cast<int>(all_rows * (worker_.shard + 1) / shards);
    worker_.for_each(last - first, [&](int task) {
      const int kv_head = (first + task) / rows.count,
                row = rows.first + (first + task) % rows.count;
      std::copy_n(stored_partial(rows, first_tile(row), kv_head, row), partial_floats(plan_.layout),
                  space_.totals);
      for (int tile = first_tile(row) + 1; tile <= last_tile(row); ++tile) {
        step_.kernels.merge_partial(space_.totals, stored_partial(rows, tile, kv_head, row),
                                    plan_.layout.value_stride);
      }
      finish(kv_head, row, space_.totals);
    });
  }

  void attend_blocks() {
    // A head's blocks are dealt out like its tiles: to its one owner, or in turn to several.
    const auto is_mine = [&](int index) {
      return plan_.owner(index % blocks_ % plan_.tiles(), index / blocks_) == worker_.shard;
    };
    int mine = 0;
    for (int index = 0; index < op_.kv_heads * blocks_; ++index) mine += is_mine(index);
    int index = -1, reached = -1;
    worker_.for_each(mine, [&](int task) {
      if (task < reached) index = reached = -1;
      while (reached < task) reached += is_mine(++index);
      const int first = index % blocks_ * kQueryBlock;
      attend_block(index / blocks_, first, std::min(rows_, first + kQueryBlock));
    });
  }

  void attend_block(int kv_head, int first, int last) const {
    const size_t size = partial_floats(plan_.layout);
    const auto total_of = [&](int row) { return space_.totals + (row - first) * size; };
    const auto partial_of = [&](int row) { return space_.partials + (row - first) * size; };
    int first_tiles[kQueryBlock], last_tiles[kQueryBlock];
    for (int row = first; row < last; ++row) {
      first_tiles[row - first] = first_tile(row);
      last_tiles[row - first] = last_tile(row);
    }
    load_queries(kv_head, first, last);
    const int final_tile = last_tile(last - 1);
    for (int tile = first_tiles[0]; tile <= final_tile; ++tile) {
      if (step_.is_stopping()) return;
      attend_tile(tile, kv_head, first, last, tile_of(std::min(tile + 1, final_tile), kv_head),
                  [&](int row) {
                    return tile == first_tiles[row - first] ? total_of(row) : partial_of(row);
                  });
      for (int row = first; row < last; ++row) {
        if (tile > first_tiles[row - first] && tile <= last_tiles[row - first]) {
          step_.kernels.merge_partial(total_of(row), partial_of(row), plan_.layout.value_stride);
        }
      }
    }
    for (int row = first; row < last; ++row) finish(kv_head, row, total_of(row));
  }

  const Attend& op_;
  Step& step_;
  Worker& worker_;
  const KvCache& cache_;
  const CachePlan& plan_;
  Carver carver_;
  ThreadSpace space_;
  int group_, rows_, blocks_;
};

}  // namespace

void Attend::prepare(Setup& setup) {
  for (int size : {heads, kv_heads, key_width, value_width}) checked_dimension(size);
  const auto holds = [](const Buffer* buffer, int64_t count, int width) {
    return buffer->width == count * width;
  };
  require(heads <= kMaxBatch && heads % kv_heads == 0 && holds(query, heads, key_width) &&
              holds(key, kv_heads, key_width) && holds(target, heads, value_width) &&
              (value ? holds(value, kv_heads, value_width) : value_width <= key_width),
          "attention does not match its buffers");
  require(target != query && window >= 0, "attention needs its own target and a valid window");
  require(alibi_slopes.empty() || std::ssize(alibi_slopes) == heads, "each head needs a slope");
  for (const std::optional<Norm>& norm : {query_norm, key_norm}) {
    if (norm) check_norm(norm, std::min(key_width, norm->weight->length));
  }
  if (rotation) {
    require(rotation->table >= 0 && rotation->table < std::ssize(setup.rope_widths) &&
                rotation->width > 0 && rotation->width % 2 == 0 && rotation->offset >= 0 &&
                rotation->offset <= key_width - rotation->width,
            "a rotation lies outside its head");
    int& width = setup.rope_widths[rotation->table];
    require(width == 0 || width == rotation->width, "a rope table is used at two widths");
    width = rotation->width;
  }
  layer = setup.cache.add_layer(kv_heads, key_width, value_width, !value, setup.shards);

  const TileLayout& layout = setup.cache.layout;
  Carver measure;
  ThreadSpace(measure, layout);
  Needs::raise(setup.needs.thread_bytes, measure.bytes());
  const size_t rows = std::min(setup.batch, few_tokens(*this)) * (heads / kv_heads);
  for (const std::vector<int>& units : setup.cache.units) {
    Needs::raise(setup.needs.shard_bytes,
                 units.size() * rows * partial_floats(layout) * sizeof(float));
  }
}

void Attend::run(Step& step) const { Attention(*this, step).run(); }

}  // namespace numadeck
