#include "decoder/decoder.h"

#include "decoder/checks.h"

namespace numadeck {
namespace {

// The caller's rows, as a buffer. `pointer` must outlive it.
Buffer borrowed(float* const& pointer, int width) {
  return {width, static_cast<size_t>(width), {&pointer, 1}};
}

void project_into(Step& step, const Buffer& source, std::span<const int32_t> picked, int rows,
                  const Linear& linear, float scale, float* outputs) {
  const Buffer target = borrowed(outputs, linear.weight->rows);
  const Project::Output output{&target, linear};
  const bool quantize = is_quantized(linear.weight->format);
  project(step, step.stage(source, rows, {}, quantize, picked.data()), {&output, 1}, scale, false);
}

}  // namespace

const Buffer* Program::add_buffer(int width) {
  return &buffers.emplace_back(Buffer{checked_dimension(width), padded_width(width), {}});
}

Decoder::Decoder(Weights& weights, Program program, int batch, CachePlan cache)
    : weights_(weights),
      pool_(weights.pool()),
      program_(std::move(program)),
      batch_(batch),
      cache_plan_(std::make_shared<CachePlan>(std::move(cache))),
      rope_widths_(program_.rope_tables) {
  require(batch >= 1 && batch <= kMaxBatch, "the batch size is out of range");
  require(!program_.buffers.empty(), "a program needs a hidden state");
  checked_dimension(cache_plan_->context);
  weights.seal();
  Needs needs;
  Setup setup{batch, pool_->shard_count(), needs, *cache_plan_, rope_widths_};
  for (Operation& operation : program_.operations) {
    std::visit([&](auto& each) { each.prepare(setup); }, operation);
    if (std::holds_alternative<Attend>(operation) || std::holds_alternative<Embed>(operation)) {
      past_attention_ = &operation - program_.operations.data() + 1;
    }
    if (const Embed* embed = std::get_if<Embed>(&operation)) {
      require(vocabulary_ == 0, "a program has at most one embedding");
      vocabulary_ = embed->table->rows;
    }
  }
  if (const auto& head = program_.head) {
    check_linear(*head, 1, program_.buffers[0].width, head->weight->rows);
    needs.stage(batch, 1, *head->weight, true);
  }
  for (const Matrix& matrix : weights.matrices()) needs.stage(batch, 1, matrix, false);
  scratch_.emplace(pool_->shards(), batch, needs, program_.buffers);
}

std::unique_ptr<KvCache> Decoder::new_cache() const {
  return std::make_unique<KvCache>(cache_plan_, pool_->shards());
}

Batch Decoder::checked_batch(KvCache& cache, const StepRequest& request) const {
  const size_t width = program_.buffers[0].width;
  const size_t tokens =
      vocabulary_ ? request.token_ids.size() : request.hidden_inputs.size() / width;
  const auto all_below = [](std::span<const int32_t> values, int64_t limit) {
    return std::ranges::all_of(values, [&](int32_t at) { return at >= 0 && at < limit; });
  };
  require(&cache.plan() == cache_plan_.get(), "the cache belongs to another model");
  require(tokens >= 1 && tokens <= static_cast<size_t>(batch_), "the batch is empty or too large");
  require(request.hidden_inputs.size() == (vocabulary_ ? 0 : tokens * width),
          "the hidden inputs do not match the program");
  require(all_below(request.token_ids, vocabulary_), "a token id is outside the vocabulary");
  require(request.position >= 0 && request.position + tokens <= size_t{1} * cache_plan_->context,
          "the positions lie outside the context");
  require(request.hidden_outputs.empty() || request.hidden_outputs.size() == tokens * width,
          "the hidden outputs do not match the batch");
  const size_t chosen = request.logit_rows.size();
  require(chosen <= tokens && all_below(request.logit_rows, tokens) &&
              (chosen == 0 ||
               (program_.head && request.logits.size() == chosen * program_.head->weight->rows)),
          "the logits do not match the batch");
  require(request.rope_angles.size() == rope_widths_.size(), "each rope table needs its angles");

  Batch batch{static_cast<int>(tokens), request.position, request.token_ids.data(), {}, &cache};
  for (size_t table = 0; table < rope_widths_.size(); ++table) {
    const std::span<const float> angles = request.rope_angles[table];
    require(rope_widths_[table] == 0 || angles.size() == tokens * (rope_widths_[table] + 1),
            "the rope angles do not match the batch");
    batch.rope_angles.push_back(angles.data());
  }
  return batch;
}

// Past the last attention, tokens no longer affect each other, so those without an output can go.
bool Decoder::can_drop_tokens(const Batch& batch, const StepRequest& request) const {
  return batch.tokens > 1 && request.logit_rows.size() <= 1 && request.hidden_outputs.empty() &&
         std::ranges::all_of(weights_.matrices(),
                             [](const Matrix& matrix) { return matrix.input_energy.empty(); });
}

void Decoder::keep_only(Worker& worker, int token) const {
  for (const Buffer& buffer : program_.buffers) {
    if (worker.index > 0 || token == 0) break;
    std::copy_n(buffer.row(worker.shard, token), buffer.width, buffer.row(worker.shard, 0));
  }
  worker.global_barrier();
}

bool Decoder::step(KvCache& cache, const StepRequest& request, StopPoll poll) {
  const Batch batch = checked_batch(cache, request);
  const Buffer& hidden = program_.buffers[0];
  const size_t width = hidden.width;
  const std::span<const Operation> all = program_.operations;
  const bool drops_tokens = can_drop_tokens(batch, request);
  const size_t batched = drops_tokens ? past_attention_ : all.size();
  StepStop stop(std::move(poll));
  const auto run = [&](Step& step, std::span<const Operation> operations) {
    for (const Operation& operation : operations) {
      step.operation = &operation;
      if (step.worker.id == 0) stop.poll(&operation);
      std::visit([&](const auto& each) { each.run(step); }, operation);
      step.worker.global_barrier();  // The next operation reads what every shard wrote.
      if (stop.ends_after(&operation)) return false;
    }
    return true;
  };
  const auto run_head = [&](Step& step, std::span<const int32_t> rows) {
    step.operation = &program_.head;
    project_into(step, hidden, rows, static_cast<int>(request.logit_rows.size()), *program_.head,
                 program_.head_scale, request.logits.data());
  };

  pool_->run([&](Worker& worker) {
    Step step{worker, weights_.kernels(), *scratch_, batch, stop};
    if (!request.hidden_inputs.empty()) {
      worker.for_each(batch.tokens, [&](int token) {
        std::copy_n(&request.hidden_inputs[token * width], width, hidden.row(worker.shard, token));
      });
      worker.global_barrier();
    }
    if (!run(step, all.first(batched))) return;
    if (worker.id == 0 && !request.hidden_outputs.empty()) {
      for (int token = 0; token < batch.tokens; ++token) {
        std::copy_n(hidden.row(0, token), width, &request.hidden_outputs[token * width]);
      }
    }
    if (request.logit_rows.empty()) return;
    if (!drops_tokens) return run_head(step, request.logit_rows);

    keep_only(worker, request.logit_rows[0]);
    Batch single;
    single.tokens = 1;
    Step last{worker, weights_.kernels(), *scratch_, single, stop};
    if (run(last, all.subspan(batched))) run_head(last, {});
  });
  return !stop.is_raised();
}

void Decoder::multiply(Matrix& matrix, std::span<const float> inputs, std::span<float> outputs) {
  const size_t rows = inputs.size() / matrix.columns;
  require(matrix.count == 1 && rows >= 1 && rows <= static_cast<size_t>(batch_) &&
              inputs.size() == rows * matrix.columns && outputs.size() == rows * matrix.rows,
          "the inputs and outputs do not match the matrix");
  require(weights_.holds(&matrix), "the matrix belongs to another model");
  Batch batch;
  batch.tokens = static_cast<int>(rows);
  float* const values = const_cast<float*>(inputs.data());
  const Buffer source = borrowed(values, matrix.columns);
  StepStop never;
  pool_->run([&](Worker& worker) {
    Step step{worker, weights_.kernels(), *scratch_, batch, never};
    project_into(step, source, {}, batch.tokens, {&matrix}, 1, outputs.data());
  });
}

}  // namespace numadeck
