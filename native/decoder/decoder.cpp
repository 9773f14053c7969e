#include "decoder/decoder.h"

#include "decoder/checks.h"
#include "decoder/shortcuts.h"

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

size_t total_width(std::span<const Buffer* const> buffers) {
  size_t width = 0;
  for (const Buffer* buffer : buffers) width += buffer->width;
  return width;
}

size_t choices_in(std::span<const Operation> operations) {
  size_t count = 0;
  for (const Operation& operation : operations) {
    if (const auto* routed = std::get_if<RouteExperts>(&operation)) count += routed->routing.top_k;
  }
  return count;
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
      context_(checked_dimension(cache.context)),
      states_(pool_->shards(), cache.slots),
      rope_widths_(program_.rope_tables) {
  require(batch >= 1 && batch <= kMaxBatch, "the batch size is out of range");
  require(!program_.buffers.empty(), "a program needs a hidden state");
  for (PoolPlan& plan : cache.pools) pages_.emplace_back(cache.format, std::move(plan));
  weights.seal();
  Needs needs;
  Setup setup{batch, context_, pool_->shards(), needs, pages_, attentions_, rope_widths_, states_};
  for (Operation& operation : program_.operations) {
    std::visit([&](auto& each) { each.prepare(setup); }, operation);
    if (is_stateful(operation) || std::holds_alternative<Embed>(operation)) {
      past_state_ = &operation - program_.operations.data() + 1;
    }
    if (const Embed* embed = std::get_if<Embed>(&operation)) {
      require(vocabulary_ == 0, "a program has at most one embedding");
      vocabulary_ = embed->table->rows;
    }
  }
  choices_ = choices_in(program_.operations);
  if (const auto& head = program_.head) {
    check_linear(*head, 1, program_.buffers[0].width, head->weight->rows);
    needs.stage(batch, 1, *head->weight, true);
  }
  for (const Matrix& matrix : weights.matrices()) needs.stage(batch, 1, matrix, false);
  scratch_.emplace(pool_->shards(), batch, needs, program_.buffers);
  for (PagePool& pages : pages_) pages.allocate(pool_->shards());
  states_.allocate();
  std::vector<const Buffer*> results = program_.outputs;
  results.push_back(&program_.buffers[0]);
  find_shortcuts(program_.operations, pages_, results);
}

void Decoder::copy_page(int pool, int source, int target) {
  require(pool >= 0 && pool < std::ssize(pages_), "no such pool");
  pages_[pool].copy_page(*pool_, source, target);
}

std::vector<Region> Decoder::cache_regions() const {
  std::vector<Region> found = states_.regions();
  for (const PagePool& pages : pages_)
    std::ranges::copy(pages.regions(), std::back_inserter(found));
  return found;
}

Batch Decoder::checked_batch(const StepRequest& request) const {
  Batch batch;
  batch.positions = checked_positions(request.spans, pages_, context_, batch_);
  check_slots(request.spans, states_);
  const size_t tokens = batch.positions.size();
  const auto all_below = [](std::span<const int32_t> values, int64_t limit) {
    return std::ranges::all_of(values, [&](int32_t at) { return at >= 0 && at < limit; });
  };
  require(request.token_ids.size() == (vocabulary_ ? tokens : 0),
          "the token ids do not match the spans");
  require(request.hidden_inputs.size() == tokens * total_width(program_.inputs),
          "the hidden inputs do not match the spans");
  require(all_below(request.token_ids, vocabulary_), "a token id is outside the vocabulary");
  require(request.hidden_outputs.empty() ||
              request.hidden_outputs.size() == tokens * total_width(program_.outputs),
          "the hidden outputs do not match the batch");
  const size_t chosen = request.logit_rows.size();
  require(chosen <= tokens && all_below(request.logit_rows, tokens) &&
              (chosen == 0 ||
               (program_.head && request.logits.size() == chosen * program_.head->weight->rows)),
          "the logits do not match the batch");
  require(request.choices.empty() || request.choices.size() == tokens * choices_,
          "the choices do not match the batch");
  require(request.rope_angles.size() == rope_widths_.size(), "each rope table needs its angles");

  batch.tokens = static_cast<int>(tokens);
  batch.token_ids = request.token_ids.data();
  batch.pools = &pages_;
  batch.states = &states_;
  batch.spans = request.spans;
  for (const Span& span : request.spans) {
    batch.first_tokens.push_back(static_cast<int>(batch.span_of.size()));
    batch.span_of.insert(batch.span_of.end(), span.tokens, &span - request.spans.data());
  }
  for (size_t table = 0; table < rope_widths_.size(); ++table) {
    const std::span<const float> angles = request.rope_angles[table];
    require(rope_widths_[table] == 0 || angles.size() == tokens * (rope_widths_[table] + 1),
            "the rope angles do not match the batch");
    batch.rope_angles.push_back(angles.data());
  }
  for (const AttentionKind& kind : attentions_) {
    require(
        kind.is_causal ||
            std::ranges::all_of(request.spans, [](const Span& span) { return span.position == 0; }),
        "attention in both directions needs each text in one span");
    batch.schedules.emplace_back(kind, pages_[kind.pool], request.spans, *pool_);
  }
  return batch;
}

Leg Decoder::checked_leg(const StepRequest& request, int tokens) const {
  if (!request.leg) return {0, program_.operations.size(), {}, {}};
  require(*request.leg < program_.legs.size(), "no such leg");
  const Leg& leg = program_.legs[*request.leg];
  const auto holds = [&](const Buffer* buffer, std::span<float> rows) {
    return rows.size() >= static_cast<size_t>(tokens) * buffer->width;
  };
  require(leg.start <= leg.stop && leg.stop <= program_.operations.size() &&
              request.logit_rows.empty() &&
              std::ranges::equal(leg.arrivals, request.arrivals, holds) &&
              std::ranges::equal(leg.departures, request.departures, holds),
          "the crossing rows do not match the leg");
  return leg;
}

// After the last stateful operation, tokens no longer affect each other, so those without an output
// can go.
bool Decoder::can_drop_tokens(const Batch& batch, const StepRequest& request) const {
  const std::span<const int32_t> kept = request.logit_rows;
  return std::ssize(kept) < batch.tokens && request.hidden_outputs.empty() &&
         request.choices.empty() && !request.leg &&
         std::ranges::adjacent_find(kept, std::greater_equal()) == kept.end() &&
         std::ranges::all_of(
             weights_.matrices(), [](const Matrix& matrix) { return matrix.observed.empty(); });
}

void Decoder::keep_only(Step& step, std::span<const int32_t> tokens) const {
  const int shard = step.worker.shard;
  step.share(std::ssize(program_.buffers), [&](int index) {
    const Buffer& buffer = program_.buffers[index];
    for (int row = 0; row < std::ssize(tokens); ++row) {
      if (tokens[row] == row) continue;
      std::copy_n(buffer.row(shard, tokens[row]), buffer.width, buffer.row(shard, row));
    }
  });
  step.barrier(Reach::all);
}

bool Decoder::step(const StepRequest& request, StopPoll poll) {
  if (request.is_timed) {
    const auto origin = Stopwatch::Clock::now();
    stopwatches_.resize(pool_->worker_count());
    for (Stopwatch& each : stopwatches_)
      each.reset(origin, program_.operations.size(), request.delay);
  }
  const Batch batch = checked_batch(request);
  const Buffer& hidden = program_.buffers[0];
  const size_t given = total_width(program_.inputs);
  const std::span<const Operation> all = program_.operations;
  const bool drops_tokens = can_drop_tokens(batch, request);
  const Leg leg = checked_leg(request, batch.tokens);
  const size_t batched = drops_tokens ? past_state_ : leg.stop;
  StepStop stop(request.stop, std::move(poll));
  const auto run = [&](Step& step, std::span<const Operation> operations) {
    for (const Operation& operation : operations) {
      const Project* project = std::get_if<Project>(&operation);
      const bool stays_on_shard = project && project->stays_on_shard;
      step.stop_point = &operation + stays_on_shard;
      step.is_last = &operation == &operations.back();
      if (step.worker.id == 0) stop.poll(step.stop_point);
      if (step.stopwatch) step.stopwatch->begin(&operation - all.data(), step.worker.id);
      std::visit([&](const auto& each) { each.run(step); }, operation);
      step.barrier(stays_on_shard ? Reach::shard : Reach::all);
      if (stop.ends_after(&operation)) return false;
    }
    return true;
  };
  const auto run_head = [&](Step& step, std::span<const int32_t> rows) {
    step.stop_point = &program_.head;
    if (step.worker.id == 0) stop.poll(step.stop_point);
    if (step.stopwatch) step.stopwatch->begin(std::ssize(all), step.worker.id);
    project_into(step, hidden, rows, static_cast<int>(request.logit_rows.size()), *program_.head,
                 program_.head_scale, request.logits.data());
    if (step.stopwatch) step.barrier(Reach::all);  // The pool's own comes too late to be timed.
  };

  pool_->run([&](Worker& worker) {
    Step step{worker, weights_.kernels(), *scratch_, batch, stop};
    if (!request.choices.empty()) {
      step.choices = request.choices.data() + batch.tokens * choices_in(all.first(leg.start));
    }
    if (request.is_timed) (step.stopwatch = &stopwatches_[worker.id])->wake();
    if (!request.hidden_inputs.empty() || !leg.arrivals.empty()) {
      worker.for_each(batch.tokens, [&](int token) {
        const float* values = request.hidden_inputs.data() + token * given;
        for (const Buffer* each : program_.inputs) {
          std::copy_n(values, each->width, each->row(worker.shard, token));
          values += each->width;
        }
        for (size_t at = 0; at < leg.arrivals.size(); ++at) {
          const size_t width = leg.arrivals[at]->width;
          std::copy_n(&request.arrivals[at][token * width], width,
                      leg.arrivals[at]->row(worker.shard, token));
        }
      });
      step.barrier(Reach::all);
    }
    if (!run(step, all.first(batched).subspan(leg.start))) return;
    // Worker 0 is the caller, which reads them next.
    for (size_t at = 0; worker.id == 0 && at < leg.departures.size(); ++at) {
      const size_t width = leg.departures[at]->width;
      for (int token = 0; token < batch.tokens; ++token) {
        std::copy_n(leg.departures[at]->row(0, token), width,
                    &request.departures[at][token * width]);
      }
    }
    if (worker.id == 0 && !request.hidden_outputs.empty()) {
      float* out = request.hidden_outputs.data();
      for (int token = 0; token < batch.tokens; ++token) {
        for (const Buffer* each : program_.outputs) {
          out = std::copy_n(each->row(0, token), each->width, out);
        }
      }
    }
    if (request.logit_rows.empty()) return;
    if (!drops_tokens) return run_head(step, request.logit_rows);

    keep_only(step, request.logit_rows);
    Batch kept;
    kept.tokens = static_cast<int>(request.logit_rows.size());
    Step last{worker, weights_.kernels(), *scratch_, kept, stop, step.stopwatch};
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
