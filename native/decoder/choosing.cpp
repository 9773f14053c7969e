// Indexers. For a few tokens at a time, each page's owner scores its entries, and then one thread
// for each list picks the best. Equal scores go to the earlier entry.
#include <cmath>
#include <numeric>

#include "decoder/checks.h"
#include "decoder/step.h"

namespace numadeck {
namespace {

constexpr int kRoundTokens = 8;

class Chooser {
 public:
  Chooser(const Choose& op, Step& step)
      : op_(op),
        step_(step),
        batch_(step.batch),
        pool_((*batch_.pools)[op.memory.pool]),
        width_(pool_.shape().key_width),
        stride_(pool_.shape().stride),
        lists_(op.block > 0 ? op.heads : 1),
        block_(std::max(op.block, 1)) {}

  void run() {
    for (int first = 0; first < batch_.tokens; first += kRoundTokens) {
      const int count = std::min(kRoundTokens, batch_.tokens - first);
      int pages = 0;
      for (int token = first; token < first + count; ++token) {
        if (must_choose(token)) pages = std::max(pages, batch_.positions[token] / kCacheTile + 1);
      }
      if (first > 0) step_.barrier(pages > 0 ? Reach::all : Reach::shard);
      if (pages > 0) {
        step_.share(int64_t{count} * pages,
                    [&](int task) { score(first + task % count, task / count); });
        step_.barrier(Reach::all);
      }
      step_.share(count * lists_, [&](int task) { pick(first + task / lists_, task % lists_); });
    }
  }

 private:
  int entries(int token) const { return (batch_.positions[token] + 1) / stride_; }
  int candidates(int token) const { return ceil_div(entries(token), block_); }
  bool must_choose(int token) const { return candidates(token) > op_.count; }
  int picker(int token) const { return token % step_.scratch.shard_count(); }
  float* scores_of(int token, int list) const {
    return reinterpret_cast<float*>(step_.scratch[picker(token)].work) +
           (size_t{1} * (token % kRoundTokens) * lists_ + list) * op_.most_scores;
  }

  void score(int token, int page) const {
    const int shard = step_.worker.shard, per_page = kCacheTile / stride_;
    const int first = page * per_page, last = std::min(first + per_page, entries(token));
    const int* pages = batch_.spans[batch_.span_of[token]].pages[op_.memory.pool].data();
    if (!must_choose(token) || first >= last || pool_.owner(pages[page], 0) != shard) return;
    if (step_.is_stopping()) return;
    float *queries = reinterpret_cast<float*>(step_.thread.work), *key = queries + op_.query->width;
    for (int head = 0; head < op_.heads; ++head) {
      step_.position_head(op_.query->row(shard, token) + head * width_, width_, op_.query_norm,
                          op_.rotation, token, queries + head * width_);
    }
    const float* weights = op_.weights ? op_.weights->row(shard, token) : nullptr;
    for (int at = first; at < last; ++at) {
      step_.kernels.load_entry(pool_.layout().format, pool_.entry(op_.memory.layer, pages, 0, at),
                               width_, key);
      float sum = 0;
      for (int head = 0; head < op_.heads; ++head) {
        const float product = step_.kernels.dot(queries + head * width_, key, width_);
        sum += std::max(product, 0.0f) * (weights ? weights[head] : 1);
        if (op_.block == 0) continue;
        float& best = scores_of(token, head)[at / block_];
        best = at % block_ == 0 ? product : std::max(best, product);
      }
      if (op_.block == 0) scores_of(token, 0)[at] = sum;
    }
  }

  void pick(int token, int list) const {
    if (picker(token) != step_.worker.shard) return;
    const int length = op_.target->width / lists_, all = candidates(token);
    const int kept = std::min(all, op_.count);
    float* items = reinterpret_cast<float*>(step_.thread.work);
    int* order = reinterpret_cast<int*>(items + length);
    std::iota(order, order + all, 0);
    if (must_choose(token)) {
      float* scores = scores_of(token, list);
      std::replace_if(scores, scores + all, [](float x) { return std::isnan(x); }, -INFINITY);
      std::fill(scores + std::max(0, all - op_.forced), scores + all, INFINITY);
      std::nth_element(order, order + kept, order + all, [&](int a, int b) {
        return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
      });
      std::sort(order, order + kept);
    }
    std::fill(std::copy_n(order, kept, items), items + length, -1.0f);
    if (op_.adds_tail) items[kept] = static_cast<float>(all);
    step_.write(*op_.target, token, list * length, length, items, 1, false);
  }

  const Choose& op_;
  Step& step_;
  const Batch& batch_;
  const PagePool& pool_;
  int width_, stride_, lists_, block_;
};

}  // namespace

void Choose::prepare(Setup& setup) {
  const CacheShape& shape = checked_memory(setup, memory);
  const int64_t lists = block > 0 ? checked_dimension(heads) : 1;
  require(shape.kv_heads == 1 && shape.window == 0 && block >= 0 && forced >= 0 &&
              kCacheTile / shape.stride % std::max(block, 1) == 0 &&
              query->width == int64_t{heads} * shape.key_width &&
              (!weights || weights->width == heads) && target != query && target != weights &&
              target->width == lists * (checked_dimension(count) + adds_tail),
          "an indexer does not match its buffers");
  check_head(setup, shape.key_width, query_norm, rotation);
  most_scores = ceil_div(setup.context / shape.stride, std::max(block, 1));
  Needs::raise(setup.needs.shard_bytes, sizeof(float) * kRoundTokens * lists * most_scores);
  Needs::raise(setup.needs.thread_bytes, sizeof(float) * std::max(query->width + shape.key_width,
                                                                  target->width + most_scores));
}

void Choose::run(Step& step) const { Chooser(*this, step).run(); }

}  // namespace numadeck
