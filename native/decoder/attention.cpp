// Attention over paged tiles, in the tasks that attention_schedule.h lays out.
#include <cmath>

#include "decoder/checks.h"
#include "decoder/step.h"

namespace numadeck {
namespace {

using Strip = AttentionSchedule::Strip;
using Task = AttentionSchedule::Task;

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
        pool_((*step.batch.pools)[op.pool]),
        layout_(pool_.layout()),
        schedule_(step.batch.schedules[op.kind]),
        carver_(step.thread.work),
        space_(carver_, layout_),
        group_(op.heads / op.kv_heads) {}

  void run() {
    step_.handed = step_.can_hand_over(op_.reader, op_.value_width) ? op_.target : nullptr;
    const auto& stores = schedule_.stores[worker_.shard];
    step_.share(op_.key ? std::ssize(stores) : 0, [&](int task) { store(stores[task]); });
    step_.barrier(schedule_.reads_other_shards ? Reach::all : Reach::shard);
    const Reach partials = pool_.keeps_heads_whole() ? Reach::shard : Reach::all;
    for (const AttentionSchedule::Round& round : schedule_.rounds) {
      if (&round != schedule_.rounds.data()) step_.barrier(partials);  // Their room is free again.
      const std::vector<Task>&tasks = round.tasks[worker_.shard],
            &merges = round.merges[worker_.shard];
      step_.share(std::ssize(tasks), [&](size_t index) {
        const Task &task = tasks[index], &next = tasks[std::min(index + 1, tasks.size() - 1)];
        if (task.tile == AttentionSchedule::kAllTiles) return attend_all_tiles(task, next);
        attend_one_tile(task, next);
      });
      if (round.partials == 0) continue;
      step_.barrier(partials);
      step_.share(std::ssize(merges), [&](int index) { merge(merges[index]); });
    }
  }

 private:
  const Strip& strip_of(const Task& task) const { return schedule_.strips[task.strip]; }
  int token_of(const Task& task, int row) const {
    return strip_of(task).first_token + row / group_;
  }
  int position_of(const Task& task, int row) const {
    return strip_of(task).position + row / group_;
  }
  int head_of(const Task& task, int row) const { return task.kv_head * group_ + row % group_; }
  int first_tile(const Task& task, int row) const {
    return pool_.shape().first_seen(position_of(task, row)) / kCacheTile;
  }
  int last_seen(const Task& task, int row) const {
    return schedule_.last_seen(position_of(task, row), strip_of(task).end);
  }
  int last_tile(const Task& task, int row) const { return last_seen(task, row) / kCacheTile; }
  const uint8_t* tile_of(const Task& task, int tile) const {
    return pool_.tile(op_.layer, strip_of(task).pages[tile], task.kv_head);
  }
  const uint8_t* first_read(const Task& task) const {
    const bool all = task.tile == AttentionSchedule::kAllTiles;
    return tile_of(task, all ? first_tile(task, task.first) : task.tile);
  }

  float* stored_partial(const Task& task, int tile, int row) const {
    const Strip& strip = strip_of(task);
    uint8_t* work = step_.scratch[pool_.owner(strip.pages[tile], task.kv_head)].work;
    return reinterpret_cast<float*>(work) +
           strip.partial(task.kv_head, tile, row) * partial_floats(layout_);
  }

  float position_head(const Buffer& source, const std::optional<Norm>& norm, int token, int head,
                      float* out) const {
    return step_.position_head(source.row(worker_.shard, token) + head * op_.key_width,
                               op_.key_width, norm, op_.rotation, token, out);
  }

  void store(const AttentionSchedule::Store& run) const {
    uint8_t* tile = pool_.tile(op_.layer, run.page, run.kv_head);
    for (int i = 0; i < run.tokens; ++i) {
      const int token = run.first_token + i;
      position_head(*op_.key, op_.key_norm, token, run.kv_head, space_.queries);
      const float* value =
          op_.value ? op_.value->row(worker_.shard, token) + run.kv_head * op_.value_width
                    : nullptr;
      if (value && op_.value_norm) {
        step_.normalize(*op_.value_norm, value, space_.totals);
        value = space_.totals;
      }
      step_.kernels.store_position(layout_, tile, (run.position + i) % kCacheTile, space_.queries,
                                   value);
    }
  }

  void load_queries(const Task& task) const {
    for (int row = task.first; row < task.last; ++row) {
      float* query = space_.queries + (row - task.first) * op_.key_width;
      const float factor =
          position_head(*op_.query, op_.query_norm, token_of(task, row), head_of(task, row), query);
      step_.kernels.scale_add(query, op_.scale * factor, nullptr, op_.key_width, query);
    }
  }

  // Attends one tile with those of the loaded rows that see it.
  template <class PartialOf>
  void attend_tile(const Task& task, int tile, const uint8_t* next_tile,
                   PartialOf&& partial_of) const {
    const int start = tile * kCacheTile;
    TileQuery queries[kQueryBlock];
    int count = 0;
    for (int row = task.first; row < task.last; ++row) {
      const int position = position_of(task, row);
      const int from = std::max(0, pool_.shape().first_seen(position) - start);
      const int to = std::min(kCacheTile, last_seen(task, row) + 1 - start);
      if (from >= to) continue;
      queries[count++] = {space_.queries + (row - task.first) * op_.key_width,
                          partial_of(row),
                          from,
                          to,
                          position,
                          op_.alibi_slopes.empty() ? 0 : op_.alibi_slopes[head_of(task, row)]};
    }
    step_.kernels.attend_tile({&layout_, tile_of(task, tile), next_tile, start, op_.alibi_scale,
                               op_.alibi_in_bf16, space_.unpacked},
                              queries, count);
  }

  void finish(const Task& task, int row, float* total) const {
    const int width = op_.value_width, token = token_of(task, row);
    const int column = head_of(task, row) * width;
    const float scale =
        softmax_scale(total + layout_.value_stride, step_.local(op_.sinks), head_of(task, row));
    if (!step_.handed) return step_.write(*op_.target, token, column, width, total, scale, false);
    step_.kernels.scale_add(total, scale, nullptr, width, total);
    step_.hand_over(op_.target->width, token, column, width, total);
  }

  void attend_one_tile(const Task& task, const Task& next) const {
    if (step_.is_stopping()) return;
    load_queries(task);
    attend_tile(task, task.tile, first_read(next),
                [&](int row) { return stored_partial(task, task.tile, row); });
  }

  void merge(const Task& task) const {
    const int row = task.first, first = first_tile(task, row), last = last_tile(task, row);
    std::copy_n(stored_partial(task, first, row), partial_floats(layout_), space_.totals);
    for (int tile = first + 1; tile <= last; ++tile) {
      step_.kernels.merge_partial(space_.totals, stored_partial(task, tile, row),
                                  layout_.value_stride);
    }
    finish(task, row, space_.totals);
  }

  void attend_all_tiles(const Task& task, const Task& next) const {
    const int first = task.first, last = task.last;
    const size_t size = partial_floats(layout_);
    const auto total_of = [&](int row) { return space_.totals + (row - first) * size; };
    const auto partial_of = [&](int row) { return space_.partials + (row - first) * size; };
    int first_tiles[kQueryBlock], last_tiles[kQueryBlock];
    for (int row = first; row < last; ++row) {
      first_tiles[row - first] = first_tile(task, row);
      last_tiles[row - first] = last_tile(task, row);
    }
    load_queries(task);
    const int final_tile = last_tile(task, last - 1);
    for (int tile = first_tile(task, first); tile <= final_tile; ++tile) {
      if (step_.is_stopping()) return;
      attend_tile(task, tile, tile < final_tile ? tile_of(task, tile + 1) : first_read(next),
                  [&](int row) {
                    return tile == first_tiles[row - first] ? total_of(row) : partial_of(row);
                  });
      for (int row = first; row < last; ++row) {
        if (tile > first_tiles[row - first] && tile <= last_tiles[row - first]) {
          step_.kernels.merge_partial(total_of(row), partial_of(row), layout_.value_stride);
        }
      }
    }
    for (int row = first; row < last; ++row) finish(task, row, total_of(row));
  }

  const Attend& op_;
  Step& step_;
  const Worker& worker_;
  const PagePool& pool_;
  const TileLayout& layout_;
  const AttentionSchedule& schedule_;
  Carver carver_;
  ThreadSpace space_;
  int group_;
};

}  // namespace

float softmax_scale(const float* extra, const float* sinks, int head) {
  return 1 / (extra[kWeightSum] + (sinks ? std::exp(sinks[head] - extra[kTopScore]) : 0));
}

void Attend::prepare(Setup& setup) {
  for (int size : {heads, kv_heads, key_width, value_width}) checked_dimension(size);
  const auto holds = [](const Buffer* buffer, int64_t count, int width) {
    return buffer->width == count * width;
  };
  require(heads <= kMaxBatch && heads % kv_heads == 0 && holds(query, heads, key_width) &&
              (!key || holds(key, kv_heads, key_width)) && holds(target, heads, value_width) &&
              (value ? holds(value, kv_heads, value_width) : value_width <= key_width),
          "attention does not match its buffers");
  require(target != query && window >= 0, "attention needs its own target and a valid window");
  require(alibi_slopes.empty() || std::ssize(alibi_slopes) == heads, "each head needs a slope");
  require(!sinks || sinks->length == heads, "each head needs a sink");
  for (const auto& norm : {query_norm, key_norm}) check_head(setup, key_width, norm, rotation);
  check_norm(value_norm, value_width);
  require(pool >= 0 && pool < std::ssize(setup.pools), "attention needs a pool of pages");
  PagePool& pages = setup.pools[pool];
  const CacheShape shape{kv_heads, key_width, value_width, key && !value, window};
  require(key || (pages.layers() > 0 && pages.shape() == shape), "there is no cache to borrow");
  layer = key ? pages.add_layer(shape) : pages.layers() - 1;
  const AttentionKind own(pool, heads, is_causal, pages.shape(), setup.batch, setup.context);
  kind = static_cast<int>(std::ranges::find(setup.attentions, own) - setup.attentions.begin());
  if (kind == std::ssize(setup.attentions)) setup.attentions.push_back(own);

  reserve_handing(setup, *target);
  Carver measure;
  ThreadSpace(measure, pages.layout());
  Needs::raise(setup.needs.thread_bytes, measure.bytes());
  Needs::raise(setup.needs.shard_bytes,
               own.most_partials * partial_floats(pages.layout()) * sizeof(float));
}

void Attend::run(Step& step) const { Attention(*this, step).run(); }

}  // namespace numadeck
