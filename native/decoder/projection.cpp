#include <utility>

#include "decoder/checks.h"
#include "decoder/step.h"

namespace numadeck {

void project(Step& step, const Inputs& inputs, std::span<const Project::Output> outputs,
             float scale, bool accumulate, bool stays_on_shard) {
  const auto chunks_of = [&](const Project::Output& output) {
    return RowChunks(*output.linear.weight, step);
  };
  int tasks = 0;
  for (const Project::Output& output : outputs) {
    tasks += chunks_of(output).count();
  }
  step.share(tasks, [&](int task) {
    const Project::Output* output = outputs.data();
    for (; task >= chunks_of(*output).count(); ++output) task -= chunks_of(*output).count();
    const Chunk chunk = chunks_of(*output)[task];
    const float* values = step.multiply(output->linear, 0, chunk, inputs, inputs.rows, 0);
    Buffer target = *output->target;
    if (stays_on_shard) target.copies = target.copies.subspan(step.worker.shard, 1);
    for (int row = 0; row < inputs.rows; ++row) {
      step.write(target, row, chunk.first, chunk.rows, values + row * kChunkRows, scale,
                 accumulate);
    }
  });
}

void Project::prepare(Setup& setup) {
  check_norm(norm, source->width);
  for (const Output& output : outputs) {
    require(output.target != source, "a projection cannot overwrite its source");
    check_linear(output.linear, 1, source->width, output.target->width);
    setup.needs.stage(setup.batch, 1, *output.linear.weight, norm.has_value());
  }
}

void Project::run(Step& step) const {
  const bool quantize = std::ranges::any_of(
      outputs, [](const Output& output) { return is_quantized(output.linear.weight->format); });
  const Inputs inputs = std::exchange(step.handed, nullptr) == source
                            ? step.take_over(source->width, step.batch.tokens)
                            : step.stage(*source, step.batch.tokens, norm, quantize);
  project(step, inputs, outputs, scale, accumulate, stays_on_shard);
}

void ProjectHeads::prepare(Setup& setup) {
  const int64_t heads = stack->count;
  require(carried >= 0 && source != target &&
              source->width == heads * (int64_t{stack->columns} + carried) &&
              target->width == heads * (int64_t{stack->rows} + carried),
          "a stack of heads does not match its input and output");
  Needs::raise(setup.needs.thread_bytes,
               sizeof(ActivationBlock) * setup.batch * ceil_div(stack->columns, kBlock));
  setup.needs.stage(setup.batch, 1, *stack, false);
}

void ProjectHeads::run(Step& step) const {
  const int tokens = step.batch.tokens, shard = step.worker.shard;
  const int columns = stack->columns, rows = stack->rows;
  auto* blocks = reinterpret_cast<ActivationBlock*>(step.thread.work);
  const RowChunks chunks(*stack, step, stack->count);
  // A head's matrix is small, so one task takes all of this shard's rows of it.
  step.share(chunks.count() > 0 ? stack->count : 0, [&](int head) {
    const Inputs inputs{source->row(shard, 0) + head * (columns + carried), source->stride, blocks,
                        tokens};
    const int first = head * (rows + carried);
    for (int token = 0; token < tokens; ++token) {
      const float* values = inputs.floats + token * inputs.stride;
      if (is_quantized(stack->format)) {
        step.kernels.quantize_input(values, columns, blocks + token * ceil_div(columns, kBlock));
      }
      if (chunks[0].first == 0) {
        step.write(*target, token, first + rows, carried, values + columns, 1, false);
      }
    }
    step.reordered_for[0] = nullptr;
    for (int index = 0; index < chunks.count(); ++index) {
      const Chunk chunk = chunks[index];
      const float* values = step.multiply({stack}, head, chunk, inputs, tokens, 0);
      for (int token = 0; token < tokens; ++token) {
        step.write(*target, token, first + chunk.first, chunk.rows, values + token * kChunkRows, 1,
                   false);
      }
    }
  });
}

}  // namespace numadeck
