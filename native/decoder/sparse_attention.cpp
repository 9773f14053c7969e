// Memories of entries, and attention to some of them. A task copies one token's entries into tiles
// of its own, in ascending order, so its cost does not grow with the sequence.
#include <cmath>

#include "decoder/checks.h"
#include "decoder/step.h"

namespace numadeck {
namespace {

struct ThreadSpace {
  float *queries, *totals, *partials, *entry, *angles;
  uint8_t* tile;

  ThreadSpace(Carver& carver, const TileLayout& layout)
      : queries(carver.take<float>(size_t{kQueryBlock} * layout.key_width)),
        totals(carver.take<float>(size_t{kQueryBlock} * (layout.value_stride + kPartialExtra))),
        partials(carver.take<float>(size_t{kQueryBlock} * (layout.value_stride + kPartialExtra))),
        entry(carver.take<float>(size_t{1} * layout.key_width + layout.value_width)),
        angles(carver.take<float>(layout.key_width)),
        tile(carver.take<uint8_t>(layout.bytes)) {}
};

TileLayout gathered_layout(const AttendSparse& op) {
  return tile_layout(Format::fp32, op.query->width / op.heads, op.value_width, false);
}

// Heads [first, first + count) of one token, which share a KV head.
class Gathering {
 public:
  Gathering(const AttendSparse& op, const Step& step, int token, int first, int count)
      : op_(op),
        step_(step),
        layout_(gathered_layout(op)),
        carver_(step.thread.work),
        space_(carver_, layout_),
        partial_(layout_.value_stride + kPartialExtra),
        token_(token),
        first_(first),
        count_(count) {}

  void run(int kv_head) {
    const int width = layout_.key_width;
    for (int i = 0; i < count_; ++i) {
      float* query = space_.queries + i * width;
      const float* raw = op_.query->row(step_.worker.shard, token_) + (first_ + i) * width;
      const float factor =
          step_.position_head(raw, width, op_.query_norm, op_.rotation, token_, query);
      step_.kernels.scale_add(query, op_.scale * factor, nullptr, width, query);
    }
    for (const AttendSparse::Recall& recall : op_.recalls) gather(recall, kv_head);
    if (gathered_ > 0) attend();
    for (int i = 0; i < count_; ++i) finish(first_ + i, space_.totals + i * partial_);
  }

 private:
  void gather(const AttendSparse::Recall& recall, int kv_head) {
    const Batch& batch = step_.batch;
    const PagePool& pool = (*batch.pools)[recall.memory.pool];
    const int* pages = batch.spans[batch.span_of[token_]].pages[recall.memory.pool].data();
    const int position = batch.positions[token_], stride = pool.shape().stride;
    const int64_t oldest = ceil_div(pool.shape().first_seen(position), stride);
    const int64_t end = (position + 1) / stride;
    const auto take = [&](int64_t first, int64_t last) {
      for (int64_t at = std::max(first, oldest); at < std::min(last, end); ++at) {
        add(pool, pool.entry(recall.memory.layer, pages, kv_head, static_cast<int>(at)));
      }
    };
    if (!recall.chosen) return take(0, end);
    const int length = recall.chosen->width / recall.lists;
    const float* list = recall.chosen->row(step_.worker.shard, token_);
    for (float item : std::span(list + (recall.lists > 1 ? kv_head * length : 0), length)) {
      if (!(item >= 0 && item <= kMaxDimension)) continue;
      const int64_t first = static_cast<int64_t>(item) * recall.group;
      take(first, first + recall.group);
    }
  }

  void add(const PagePool& pool, const uint8_t* entry) {
    const Kernels& kernels = step_.kernels;
    const TileLayout& stored = pool.layout();
    float* value = stored.latent ? space_.entry : space_.entry + layout_.key_width;
    kernels.load_entry(stored.format, entry, layout_.key_width, space_.entry);
    if (!stored.latent) {
      kernels.load_entry(stored.format, entry + stored.values_at, layout_.value_width, value);
    }
    kernels.store_position(layout_, space_.tile, gathered_, space_.entry, value);
    if (++gathered_ == kCacheTile) attend();
  }

  void attend() {
    float* results = is_empty_ ? space_.totals : space_.partials;
    TileQuery queries[kQueryBlock];
    for (int i = 0; i < count_; ++i) {
      queries[i] = {
          space_.queries + i * layout_.key_width, results + i * partial_, 0, gathered_, 0, 0};
    }
    step_.kernels.attend_tile({&layout_, space_.tile, space_.tile, 0, 0, false, nullptr}, queries,
                              count_);
    for (int i = 0; !is_empty_ && i < count_; ++i) {
      step_.kernels.merge_partial(space_.totals + i * partial_, results + i * partial_,
                                  layout_.value_stride);
    }
    is_empty_ = false;
    gathered_ = 0;
  }

  void finish(int head, float* total) const {
    const int width = layout_.value_width;
    if (is_empty_) std::fill_n(total, width, 0.0f);
    const float scale =
        is_empty_ ? 0 : softmax_scale(total + layout_.value_stride, step_.local(op_.sinks), head);
    if (op_.rotates_back) {
      const Rotation& rotation = *op_.rotation;
      const int pairs = rotation.width / 2;
      const float* angles =
          step_.batch.rope_angles[rotation.table] + token_ * (size_t{1} + rotation.width);
      std::copy_n(angles, pairs, space_.angles);
      step_.kernels.scale_add(angles + pairs, -1, nullptr, pairs, space_.angles + pairs);
      step_.kernels.rotate(total + rotation.offset, space_.angles, rotation.width,
                           rotation.adjacent_pairs);
    }
    step_.write(*op_.target, token_, head * width, width, total, scale, false);
  }

  const AttendSparse& op_;
  const Step& step_;
  TileLayout layout_;
  Carver carver_;
  ThreadSpace space_;
  size_t partial_;
  int token_, first_, count_;
  int gathered_ = 0;
  bool is_empty_ = true;
};

}  // namespace

const CacheShape& checked_memory(const Setup& setup, Memory memory) {
  require(memory.pool >= 0 && memory.pool < std::ssize(setup.pools) && memory.layer >= 0 &&
              memory.layer < setup.pools[memory.pool].layers() &&
              setup.pools[memory.pool].shape().stride > 0,
          "an operation reads a memory that nothing has kept");
  return setup.pools[memory.pool].shape();
}

void Remember::prepare(Setup& setup) {
  const int64_t heads = checked_dimension(shape.kv_heads);
  require(key->width == heads * shape.key_width && shape.latent == !value && shape.window >= 0 &&
              (!value || value->width == heads * shape.value_width) && shape.stride > 0,
          "a memory does not match its buffers");
  check_head(setup, shape.key_width, key_norm, rotation);
  require(memory.pool >= 0 && memory.pool < std::ssize(setup.pools) &&
              setup.pools[memory.pool].add_layer(shape) == memory.layer,
          "a memory needs the next layer of a pool");
  Needs::raise(setup.needs.thread_bytes, shape.key_width * sizeof(float));
}

void Remember::run(Step& step) const {
  const Batch& batch = step.batch;
  const PagePool& pool = (*batch.pools)[memory.pool];
  const int shard = step.worker.shard;
  float* ready = reinterpret_cast<float*>(step.thread.work);
  step.share(batch.tokens, [&](int token) {
    const int position = batch.positions[token];
    const int* pages = batch.spans[batch.span_of[token]].pages[memory.pool].data();
    for (int head = 0; head < shape.kv_heads && (position + 1) % shape.stride == 0; ++head) {
      if (pool.owner(pages[position / kCacheTile], head) != shard) continue;
      uint8_t* entry = pool.entry(memory.layer, pages, head, position / shape.stride);
      step.position_head(key->row(shard, token) + head * shape.key_width, shape.key_width, key_norm,
                         rotation, token, ready);
      step.kernels.store_entry(pool.layout().format, ready, shape.key_width, entry);
      if (!value) continue;
      step.kernels.store_entry(pool.layout().format,
                               value->row(shard, token) + head * shape.value_width,
                               shape.value_width, entry + pool.layout().values_at);
    }
  });
}

void AttendSparse::prepare(Setup& setup) {
  require(!recalls.empty() && checked_dimension(heads) <= kMaxBatch && target != query &&
              target->width == int64_t{heads} * checked_dimension(value_width) &&
              (!sinks || sinks->length == heads),
          "attention does not match its buffers");
  const int kv_heads = checked_memory(setup, recalls[0].memory).kv_heads;
  for (const Recall& recall : recalls) {
    const CacheShape& shape = checked_memory(setup, recall.memory);
    require(shape.kv_heads == kv_heads && heads % kv_heads == 0 &&
                query->width == int64_t{heads} * shape.key_width &&
                (shape.latent ? value_width <= shape.key_width : value_width == shape.value_width),
            "attention does not match its memory");
    require(checked_dimension(recall.group) && (recall.lists == 1 || recall.lists == kv_heads) &&
                (!recall.chosen ||
                 (recall.chosen->width % recall.lists == 0 && recall.chosen != target)),
            "attention does not match its choice");
  }
  check_head(setup, query->width / heads, query_norm, rotation);
  require(!rotates_back || (rotation && rotation->offset + rotation->width <= value_width),
          "only values that were rotated can be rotated back");
  Carver measure;
  ThreadSpace(measure, gathered_layout(*this));
  Needs::raise(setup.needs.thread_bytes, measure.bytes());
}

void AttendSparse::run(Step& step) const {
  const int kv_heads = (*step.batch.pools)[recalls[0].memory.pool].shape().kv_heads;
  const int group = heads / kv_heads, units = step.batch.tokens * kv_heads;
  // Every piece gathers for itself, so there are only as many as keep the threads busy.
  const int pieces =
      std::clamp(ceil_div(step.worker.pool_size, units), ceil_div(group, kQueryBlock), group);
  const int64_t tasks = int64_t{units} * pieces, all = step.worker.pool_size;
  const int64_t threads_before = step.worker.id - step.worker.index;
  const int64_t first = tasks * threads_before / all;
  step.share(tasks * (threads_before + step.worker.shard_size) / all - first, [&](int index) {
    if (step.is_stopping()) return;
    const int task = static_cast<int>(first + index), piece = task % pieces;
    const int kv_head = task / pieces / step.batch.tokens,
              token = task / pieces % step.batch.tokens;
    const int from = group * piece / pieces, to = group * (piece + 1) / pieces;
    Gathering(*this, step, token, kv_head * group + from, to - from).run(kv_head);
  });
}

}  // namespace numadeck
