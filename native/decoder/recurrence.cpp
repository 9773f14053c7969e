// Operations with a state of fixed size. A task takes one part of it through one span's tokens, on
// the shard that keeps the part, so no result depends on how tokens or threads are divided.
#include <cmath>
#include <utility>

#include "decoder/checks.h"
#include "decoder/step.h"

namespace numadeck {
namespace {

constexpr int kChannelGroup = 64;
constexpr int kTokenRun = 16;  // Prepared together, within the second cache.

// One part of one span.
struct Share {
  const Span& span;
  int first_token, part;
  const float* before;  // Null at position 0.
  float* after;
};

template <class Task>
void share_parts(Step& step, const StatePlace& place, Task&& task) {
  const Batch& batch = step.batch;
  const int shard = step.worker.shard, spans = static_cast<int>(batch.spans.size());
  step.share(int64_t{place.parts_of(shard)} * spans, [&](int index) {
    const Span& span = batch.spans[index % spans];
    const int part = place.bounds[shard] + index / spans;
    task(Share{span, batch.first_tokens[index % spans], part,
               batch.states->part(place, span.read_slot, shard, part),
               batch.states->part(place, span.write_slot, shard, part)});
  });
}

void check_convolution(const Convolution& convolution, const Buffer& source) {
  require(convolution.taps >= 1 && convolution.taps <= kMostTaps &&
              convolution.weight->length == int64_t{convolution.taps} * source.width &&
              (!convolution.bias || convolution.bias->length == source.width),
          "a convolution does not match its input");
}

// Some channels of a span's inputs, behind those that its slot has kept at `kept_at`.
class Window {
 public:
  Window(const Step& step, const Share& share, const Buffer& source, const Convolution& convolution,
         int dilation, int first, int count, size_t kept_at)
      : step_(step),
        share_(share),
        source_(source),
        convolution_(convolution),
        dilation_(dilation),
        depth_((convolution.taps - 1) * dilation),
        first_(first),
        count_(count),
        kept_at_(kept_at) {}

  size_t kept_end() const { return kept_at_ + size_t{1} * depth_ * count_; }

  void convolve(int token, float* out) const {
    const float* rows[kMostTaps];
    for (int tap = 0; tap < convolution_.taps; ++tap) {
      rows[tap] = row(token - depth_ + tap * dilation_);
    }
    const float* bias = convolution_.bias ? step_.local(convolution_.bias) + first_ : nullptr;
    step_.kernels.convolve(rows, convolution_.taps, step_.local(convolution_.weight) + first_,
                           source_.width, bias, convolution_.activation, count_, out);
  }

  void keep() const {
    for (int i = 0; i < depth_; ++i) {
      float* kept = share_.after + kept_at_ + i * count_;
      const float* values = row(share_.span.tokens - depth_ + i);
      values ? std::copy_n(values, count_, kept) : std::fill_n(kept, count_, 0.0f);
    }
  }

 private:
  const float* row(int token) const {
    if (token >= 0) return source_.row(step_.worker.shard, share_.first_token + token) + first_;
    return share_.before ? share_.before + kept_at_ + (depth_ + token) * count_ : nullptr;
  }

  const Step& step_;
  const Share& share_;
  const Buffer& source_;
  const Convolution& convolution_;
  int dilation_, depth_, first_, count_;
  size_t kept_at_;
};

struct HeadSpace {
  float *queries, *keys, *decays, *probes, *strengths, *values, *outputs;

  HeadSpace(Carver carver, const Recur& op, size_t* bytes = nullptr) {
    for (float** each : {&queries, &keys, &decays, &probes}) {
      *each = carver.take<float>(size_t{kTokenRun} * op.key_width);
    }
    strengths = carver.take<float>(kTokenRun);
    for (float** each : {&values, &outputs}) {
      *each = carver.take<float>(size_t{kTokenRun} * round_up(op.value_width, kStateStrip));
    }
    if (bytes) *bytes = carver.bytes();
  }
};

class Head {
 public:
  Head(const Recur& op, const Step& step, const Share& share)
      : op_(op),
        step_(step),
        kernels_(step.kernels),
        share_(share),
        space_(Carver(step.thread.work), op),
        head_(share.part),
        stride_(round_up(op.value_width, kStateStrip)),
        queries_(step, share, *op.query, op.convolutions[0], 1, key_head() * op.key_width,
                 op.key_width, size_t{1} * op.key_width * stride_),
        keys_(step, share, *op.key, op.convolutions[1], 1, key_head() * op.key_width, op.key_width,
              queries_.kept_end()),
        values_(step, share, *op.value, op.convolutions[2], 1, head_ * op.value_width,
                op.value_width, keys_.kept_end()) {}

  void run() const {
    if (!share_.before) std::fill_n(share_.after, size_t{1} * op_.key_width * stride_, 0.0f);
    for (int first = 0; first < share_.span.tokens; first += kTokenRun) {
      if (step_.is_stopping()) return;
      const int count = std::min(kTokenRun, share_.span.tokens - first);
      for (int i = 0; i < count; ++i) prepare(first + i, i);
      kernels_.update_state(
          {count, op_.key_width, stride_ / kStateStrip, space_.queries, space_.keys, space_.decays,
           op_.strength ? space_.probes : nullptr, space_.strengths, space_.values, space_.outputs},
          first == 0 && share_.before ? share_.before : share_.after, share_.after);
      for (int i = 0; i < count; ++i) finish(first + i, i);
    }
    for (const Window* each : {&queries_, &keys_, &values_}) each->keep();
  }

 private:
  int key_head() const {
    return op_.is_tiled ? head_ % op_.key_heads : head_ / (op_.heads / op_.key_heads);
  }
  const float* row(const Buffer* buffer, int token) const {
    return buffer->row(step_.worker.shard, share_.first_token + token);
  }
  void scale_to(float length, float* values) const {
    const float size = std::sqrt(kernels_.dot(values, values, op_.key_width) + 1e-6f);
    kernels_.scale_add(values, length / size, nullptr, op_.key_width, values);
  }

  // Fills in the decays, and returns the first channel's step.
  float decay(int token, float* decays) const {
    const int count = op_.steps->width / op_.heads, first = head_ * count;
    const float rate = step_.local(op_.rate)[head_];
    kernels_.scale_add(row(op_.steps, token) + first, 1, step_.local(op_.step_bias) + first, count,
                       decays);
    if (op_.floor) kernels_.scale_add(decays, -rate, nullptr, count, decays);
    kernels_.activate(op_.floor ? Activation::sigmoid : Activation::softplus, decays, nullptr,
                      count, decays);
    for (int i = 0; i < count; ++i) {
      decays[i] = std::min(std::max(decays[i], op_.least_step), op_.most_step);
    }
    const float size = decays[0];
    kernels_.scale_add(decays, op_.floor.value_or(rate), nullptr, count, decays);
    kernels_.activate(Activation::exponential, decays, nullptr, count, decays);
    std::fill(decays + count, decays + op_.key_width, decays[0]);
    return size;
  }

  void prepare(int token, int slot) const {
    const int width = op_.key_width;
    float *query = space_.queries + slot * width, *key = space_.keys + slot * width;
    float *decays = space_.decays + slot * width, *value = space_.values + slot * stride_;
    queries_.convolve(token, query);
    keys_.convolve(token, key);
    values_.convolve(token, value);
    std::fill(value + op_.value_width, value + stride_, 0.0f);
    space_.strengths[slot] = decay(token, decays);
    if (!op_.strength) return;
    space_.strengths[slot] = 1 / (1 + std::exp(-row(op_.strength, token)[head_]));
    scale_to(1 / std::sqrt(static_cast<float>(width)), query);
    scale_to(1, key);
    kernels_.activate(Activation::identity, key, decays, width, space_.probes + slot * width);
  }

  void finish(int token, int slot) const {
    const int width = op_.value_width, column = head_ * width, at = share_.first_token + token;
    float* out = space_.outputs + slot * stride_;
    if (op_.skip) {
      kernels_.scale_add(space_.values + slot * stride_, step_.local(op_.skip)[head_], out, width,
                         out);
    }
    if (op_.norm) step_.normalize(*op_.norm, out, out);
    kernels_.activate(op_.gate_activation, row(op_.gate, token) + column, out, width, out);
    step_.handed ? step_.hand_over(op_.target->width, at, column, width, out)
                 : step_.write(*op_.target, at, column, width, out, 1, false);
  }

  const Recur& op_;
  const Step& step_;
  const Kernels& kernels_;
  const Share& share_;
  HeadSpace space_;
  int head_, stride_;
  Window queries_, keys_, values_;
};

// A running softmax of one channel.
struct Pooled {
  float top = -INFINITY, weight = 0, sum = 0;

  void add(float value, float logit) {
    const float larger = std::max(top, logit);
    const float kept = std::exp(top - larger), own = std::exp(logit - larger);
    *this = {larger, weight * kept + own, sum * kept + value * own};
  }
};

}  // namespace

void Convolve::prepare(Setup& setup) {
  check_convolution(convolution, *source);
  require(
      target != source && target->width == source->width && dilation >= 1 && dilation <= kMostTaps,
      "a convolution does not match its output");
  place = setup.states.add(ceil_div(source->width, kChannelGroup),
                           size_t{kChannelGroup} * (convolution.taps - 1) * dilation);
}

void Convolve::run(Step& step) const {
  share_parts(step, place, [&](const Share& share) {
    const int first = share.part * kChannelGroup;
    const int count = std::min(kChannelGroup, source->width - first);
    const Window window(step, share, *source, convolution, dilation, first, count, 0);
    for (int token = 0; token < share.span.tokens; ++token) {
      float values[kChannelGroup];
      window.convolve(token, values);
      step.write(*target, share.first_token + token, first, count, values, 1, accumulate);
    }
    window.keep();
  });
}

void Recur::prepare(Setup& setup) {
  for (int size : {heads, key_heads, key_width, value_width}) checked_dimension(size);
  const int64_t keys = int64_t{key_heads} * key_width, values = int64_t{heads} * value_width;
  require(heads <= kMaxBatch && heads % key_heads == 0 && query->width == keys &&
              key->width == keys && value->width == values && gate->width == values &&
              target->width == values && (!strength || strength->width == heads) &&
              (steps->width == heads || steps->width == int64_t{heads} * key_width) &&
              step_bias->length == steps->width && rate->length == heads &&
              (!skip || skip->length == heads),
          "linear attention does not match its buffers");
  const Buffer* const inputs[] = {query, key, value, gate, steps, strength};
  require(std::ranges::count(inputs, target) == 0, "linear attention needs its own target");
  for (int i = 0; i < 3; ++i) {
    check_convolution(convolutions[i], *inputs[i]);
    require(convolutions[i].taps == convolutions[0].taps, "the convolutions differ in length");
  }
  check_norm(norm, value_width);
  const size_t kept = (convolutions[0].taps - 1) * (size_t{2} * key_width + value_width);
  place =
      setup.states.add(heads, size_t{1} * key_width * round_up(value_width, kStateStrip) + kept);
  size_t bytes;
  HeadSpace(Carver(), *this, &bytes);
  Needs::raise(setup.needs.thread_bytes, bytes);
  reserve_handing(setup, *target);
}

void Recur::run(Step& step) const {
  step.handed = step.can_hand_over(reader, value_width) ? target : nullptr;
  share_parts(step, place, [&](const Share& share) { Head(*this, step, share).run(); });
}

void Average::prepare(Setup& setup) {
  const int width = source->width;
  require(width == target->width * (1 + overlaps) && (!gate || gate->width == width) &&
              (!bias || bias->length == int64_t{checked_dimension(size)} * width) && size >= 1 &&
              target != source && target != gate,
          "an average does not match its buffers");
  place = setup.states.add(ceil_div(target->width, kChannelGroup),
                           kChannelGroup * (1 + overlaps) * sizeof(Pooled) / sizeof(float));
}

void Average::run(Step& step) const {
  const int shard = step.worker.shard, width = target->width, kept = kChannelGroup * (1 + overlaps);
  share_parts(step, place, [&](const Share& share) {
    const int first = share.part * kChannelGroup, count = std::min(kChannelGroup, width - first);
    Pooled both[2 * kChannelGroup], *own = both, *next = both + kChannelGroup;
    if (share.before) std::copy_n(reinterpret_cast<const Pooled*>(share.before), kept, both);
    for (int i = 0; i < share.span.tokens; ++i) {
      const int token = share.first_token + i, turn = (share.span.position + i) % size;
      const auto add = [&](Pooled& pooled, int column) {
        pooled.add(source->row(shard, token)[column],
                   (gate ? gate->row(shard, token)[column] : 0) +
                       (bias ? step.local(bias)[turn * source->width + column] : 0));
      };
      float averages[kChannelGroup];
      for (int channel = 0; channel < count; ++channel) {
        if (turn == 0) own[channel] = std::exchange(next[channel], {});
        add(own[channel], overlaps * width + first + channel);
        if (overlaps) add(next[channel], first + channel);
        averages[channel] = own[channel].sum / own[channel].weight;
      }
      step.write(*target, token, first, count, averages, 1, false);
    }
    std::copy_n(both, kept, reinterpret_cast<Pooled*>(share.after));
  });
}

}  // namespace numadeck
