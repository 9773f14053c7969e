// Random models that use every operation.
#include <climits>
#include <cstring>

#include "checks/checks.h"
#include "decoder/decoder.h"
#include "decoder/loader.h"
#include "numa/system.h"

namespace numadeck::checks {
namespace {

struct Layout {
  std::vector<int> threads;  // By shard.
  int batch;
  int wrong_number = -1;     // Which of the model's numbers to spoil.
  bool interrupted = false;  // Every step is first stopped at some point, then run again.
};

// The model depends on the seed alone; its placement also on the layout.
class RandomModel {
 public:
  RandomModel(const Kernels& kernels, unsigned seed, const Layout& layout)
      : model_(seed),
        placing_(seed + layout.batch),
        layout_(layout),
        weights_(start_pool(layout), kernels,
                 std::vector<size_t>(layout.threads.size(), size_t{64} << 20)) {}

  std::vector<float> logits() {
    const int width = model_.between(8, 80), vocabulary = model_.between(1, 70);
    const int length = model_.between(1, 2 * kCacheTile + 20);
    const Buffer* hidden = buffer(width);
    add(Embed{hidden, matrix(vocabulary, width, 1, false),
              model_.coin() ? matrix(length, width, 1, false) : nullptr, 2});
    CachePlan cache = add_attention(hidden, length);
    add_feed_forwards(hidden);
    add(Normalize{hidden, hidden, norm(width), model_.coin()});
    program_.head = linear(vocabulary, width);
    program_.rope_tables = number(1) & 7;
    Decoder decoder(weights_, std::move(program_), number(layout_.batch), std::move(cache));

    std::vector<int32_t> tokens(length), rows(length);
    for (int at = 0; at < length; ++at) tokens[rows[at] = at] = model_.between(0, vocabulary - 1);
    tokens[0] = number(tokens[0]);
    rows[0] = number(0);
    const size_t angle_stride = rope_width_ + 1;
    const std::vector<float> angles = model_.normal(length * angle_stride, 0.7f);
    std::vector<float> logits(length * vocabulary);
    const auto sequence = decoder.new_cache();
    for (int at = 0, count; at < length; at += count) {
      count = std::min(length - at, placing_.between(1, layout_.batch));
      const StepRequest request{
          at == 0 ? number(0) : at,
          std::span(tokens).subspan(at, count),
          {},
          {std::span(angles).subspan(at * angle_stride, count * angle_stride)},
          std::span(rows).first(count),
          std::span(logits).subspan(at * vocabulary, count * vocabulary),
          {}};
      if (layout_.interrupted) {
        int polls_left = placing_.between(1, 40);
        const bool finished =
            decoder.step(*sequence, request, StopPoll([&] { return --polls_left == 0; }, 0));
        expect(polls_left >= 0 && finished == (polls_left > 0), "a step stops when asked");
      }
      decoder.step(*sequence, request);
    }
    // Asking for a single token's logits takes a shorter path.
    const int count = std::min(length, layout_.batch), only = placing_.between(0, count - 1);
    decoder.step(*sequence, {0,
                             std::span(tokens).first(count),
                             {},
                             {std::span(angles).first(count * angle_stride)},
                             std::span(&only, 1),
                             std::span(logits).subspan(only * vocabulary, vocabulary),
                             {}});
    return logits;
  }

 private:
  static std::shared_ptr<Pool> start_pool(const Layout& layout) {
    std::vector<int> cpus = system::affinity();
    if (cpus.empty()) cpus = {0};
    std::vector<Shard> shards;
    size_t next = 0;
    for (int threads : layout.threads) {
      Shard& shard = shards.emplace_back(Shard{0, {}});
      for (int i = 0; i < threads; ++i) shard.cpus.push_back(cpus[next++ % cpus.size()]);
    }
    return std::make_shared<Pool>(shards);
  }

  // Every number that crosses the boundary passes through here.
  int number(int value) {
    if (numbers_++ != layout_.wrong_number) return value;
    return placing_.one_of(
        {0, -1, value - 1, value + 1, value + kRowTile, 2 * value, INT_MAX, INT_MIN});
  }

  int shards() const { return static_cast<int>(layout_.threads.size()); }
  void add(Operation operation) { program_.operations.push_back(std::move(operation)); }
  const Buffer* buffer(int width) { return program_.add_buffer(number(width)); }

  const Vector* vector(int length) {
    return &weights_.add_vector(model_.normal(std::clamp(number(length), 0, 4096)));
  }

  Norm norm(int width) {
    return {vector(width), model_.coin() ? vector(width) : nullptr, 1e-5f, model_.coin()};
  }

  std::vector<int> row_bounds(int rows) {
    std::vector<int> bounds{0};
    while (std::ssize(bounds) < shards()) {
      bounds.push_back(std::min(rows, round_up(placing_.between(bounds.back(), rows), kRowTile)));
    }
    bounds.push_back(rows);
    return bounds;
  }

  Matrix* matrix(int rows, int columns, int count = 1, bool may_reorder = true,
                 std::vector<int> bounds = {}) {
    const Format format = model_.one_of(kFormats);
    if (bounds.empty()) bounds = row_bounds(rows);
    bounds[1] = number(bounds[1]);
    Matrix& result =
        weights_.add_matrix(format, number(count), number(rows), number(columns),
                            placing_.one_of({Store::split, Store::mirror, Store::first}), bounds);
    for (int item = 0; item < count; ++item) {
      const Format encoding = is_encodable(format) ? Format::bf16 : format;
      const std::vector<uint8_t> bytes = model_.rows(encoding, rows, columns);
      const int cut = model_.between(0, rows), stride = static_cast<int>(bytes.size()) / rows;
      const RowSource source{
          encoding, {{number(cut * stride), number(rows - cut)}, {0, cut}}, -1, bytes, {}};
      load_rows(weights_, result, number(item), number(0), source);
      if (may_reorder && is_quantized(format) && model_.between(0, 3) == 0) {
        std::vector<int> order(columns);
        for (int& input : order) input = model_.between(0, columns - 1);
        order[0] = number(order[0]);
        weights_.reorder_inputs(result, number(item), order);
      }
    }
    return &result;
  }

  Linear linear(int rows, int columns, int count = 1, const std::vector<int>& bounds = {}) {
    return {matrix(rows, columns, count, true, bounds), model_.coin() ? vector(rows) : nullptr};
  }

  CachePlan add_attention(const Buffer* hidden, int length) {
    const int kv_heads = model_.between(1, 3), heads = kv_heads * model_.between(1, 4);
    const int key_width = model_.between(4, 40), value_width = model_.between(1, key_width);
    const int carried = model_.between(0, 3), head_width = model_.between(1, 40);
    const int width = hidden->width;
    const Buffer* raw = buffer(heads * (head_width + carried));
    const Buffer *query = buffer(heads * key_width), *key = buffer(kv_heads * key_width);
    const Buffer* value = model_.coin() ? buffer(kv_heads * value_width) : nullptr;
    const Buffer* attended = buffer(heads * value_width);

    Project inputs{hidden, {}, norm(width), 1, false};
    inputs.outputs.push_back({raw, linear(heads * (head_width + carried), width)});
    inputs.outputs.push_back({key, linear(kv_heads * key_width, width)});
    if (value) inputs.outputs.push_back({value, linear(kv_heads * value_width, width)});
    add(inputs);
    add(ProjectHeads{raw, query, matrix(key_width - carried, head_width, heads), number(carried)});
    rope_width_ = 2 * model_.between(1, key_width / 2);
    add(Attend{query, key, value, attended, number(heads), number(kv_heads), number(key_width),
               number(value_width), 0.3f,
               Attend::Rotation{number(0), number(rope_width_), number(key_width - rope_width_),
                                model_.coin()},
               norm(key_width), norm(model_.between(1, key_width)),
               model_.normal(model_.coin() ? heads : 0, 0.01f), 1, model_.coin(),
               number(model_.coin() ? model_.between(1, 150) : 0)});
    add(Project{attended, {{hidden, linear(width, heads * value_width)}}, {}, 0.5f, true});

    CachePlan cache;
    cache.format = model_.one_of(kCacheFormats);
    cache.context = number(length);
    for (int unit = 0; unit < kv_heads * ceil_div(length, kCacheTile); ++unit) {
      cache.owners.push_back(number(placing_.between(0, shards() - 1)));
    }
    return cache;
  }

  FeedForward block(const Buffer* hidden, int count) {
    const int width = hidden->width, inner = model_.between(1, 150);
    const std::vector<int> bounds = row_bounds(inner);
    FeedForward result{hidden,
                       hidden,
                       {},
                       linear(inner, width, count, bounds),
                       linear(width, inner, count),
                       model_.one_of(kActivations),
                       norm(width)};
    if (model_.coin()) result.gate = linear(inner, width, count, bounds);
    result.accumulate = true;
    return result;
  }

  void add_feed_forwards(const Buffer* hidden) {
    FeedForward dense = block(hidden, 1);
    if (model_.coin()) dense.output_gate = vector(hidden->width);
    add(dense);
    const int groups = model_.between(1, 3), size = model_.between(1, 3), experts = groups * size;
    const int top_groups = model_.between(1, groups);
    const Buffer* logits = buffer(experts);
    add(Project{hidden, {{logits, linear(experts, hidden->width)}}, norm(hidden->width), 1, false});
    add(RouteExperts{block(hidden, experts),
                     logits,
                     {number(model_.between(1, top_groups * size)), model_.coin(), model_.coin(),
                      vector(experts), number(groups), number(top_groups)}});
  }

  Random model_, placing_;
  Layout layout_;
  Weights weights_;
  Program program_;
  int numbers_ = 0, rope_width_ = 0;
};

}  // namespace

void check_splitting(const InstructionSet& set, unsigned seed) {
  const std::string which = set.name + " model " + std::to_string(seed);
  const std::vector<float> plain = RandomModel(*set.kernels, seed, {{1}, 300}).logits();
  expect(std::ranges::all_of(plain, [](float x) { return std::isfinite(x); }),
         which + " is finite");
  for (const Layout& layout :
       {Layout{{2}, 1}, Layout{{2, 1, 3}, 12, -1, true}, Layout{{10, 1}, 70}}) {
    const std::vector<float> split = RandomModel(*set.kernels, seed, layout).logits();
    expect(std::memcmp(split.data(), plain.data(), plain.size() * sizeof(float)) == 0,
           which + " in batches of " + std::to_string(layout.batch));
  }
}

void check_boundary(const InstructionSet& set, unsigned seed) {
  constexpr int kTypicalNumbers = 230;
  try {
    RandomModel(*set.kernels, seed, {{1, 1}, 100, Random(seed).between(0, kTypicalNumbers)})
        .logits();
  } catch (const std::invalid_argument&) {
    // Refused, as it may be; the sanitizers judge the rest.
  }
}

}  // namespace numadeck::checks
