// Several residual streams. Every shard computes its own copy.
#include "decoder/checks.h"
#include "decoder/step.h"

namespace numadeck {
namespace {

constexpr int kMostStreams = 16;

// Makes rows sum to 1, or with the steps swapped columns.
void rescale(float* matrix, int count, int outer_step, int inner_step, float epsilon) {
  for (int outer = 0; outer < count; ++outer) {
    float* line = matrix + outer * outer_step;
    float sum = epsilon;
    for (int i = 0; i < count; ++i) sum += line[i * inner_step];
    for (int i = 0; i < count; ++i) line[i * inner_step] /= sum;
  }
}

void balance(const Kernels& kernels, float* matrix, int count, int rounds, float epsilon) {
  for (float* row = matrix; row < matrix + count * count; row += count) {
    const float top = *std::max_element(row, row + count);
    for (int i = 0; i < count; ++i) row[i] -= top;
  }
  kernels.activate(Activation::exponential, matrix, nullptr, count * count, matrix);
  rescale(matrix, count, count, 1, 0);
  for (int i = 0; i < count * count; ++i) matrix[i] += epsilon;
  for (int round = 0; round < rounds; ++round) {
    if (round > 0) rescale(matrix, count, count, 1, epsilon);
    rescale(matrix, count, 1, count, epsilon);
  }
}

}  // namespace

void MixStreams::prepare(Setup& setup) {
  const int count = streams->width / target->width;
  require(count >= 1 && count <= kMostStreams && streams->width == count * target->width &&
              target != streams && logits->width == (openings ? 2 + count : 1) * count &&
              biases->length == logits->width && scales->length == (openings ? 3 : 1) &&
              (!openings || openings->width == count),
          "the streams do not match their mixing");
  Needs::raise(setup.needs.thread_bytes, streams->width * sizeof(float));
}

void MixStreams::run(Step& step) const {
  const Kernels& kernels = step.kernels;
  const int shard = step.worker.shard, width = target->width, count = streams->width / width;
  float* before = reinterpret_cast<float*>(step.thread.work);
  step.share(step.batch.tokens, [&](int token) {
    float mix[(2 + kMostStreams) * kMostStreams];
    for (int i = 0; i < logits->width; ++i) {
      mix[i] = logits->row(shard, token)[i] * step.local(scales)[std::min(i / count, 2)] +
               step.local(biases)[i];
    }
    kernels.activate(Activation::sigmoid, mix, nullptr, openings ? 2 * count : count, mix);
    float *own = streams->row(shard, token), *out = target->row(shard, token);
    for (int i = 0; i < count; ++i) {
      kernels.scale_add(own + i * width, mix[i] + epsilon, i > 0 ? out : nullptr, width, out);
    }
    if (!openings) return;
    kernels.scale_add(mix + count, 2, nullptr, count, openings->row(shard, token));
    float* matrix = mix + 2 * count;
    balance(kernels, matrix, count, rounds, epsilon);
    std::copy_n(own, streams->width, before);
    for (int j = 0; j < count; ++j) {
      for (int i = 0; i < count; ++i) {
        kernels.scale_add(before + i * width, matrix[i * count + j],
                          i > 0 ? own + j * width : nullptr, width, own + j * width);
      }
    }
  });
}

}  // namespace numadeck
