// Random models that use every operation.
#include <cstring>
#include <numeric>

#include "checks/random_parts.h"

namespace numadeck::checks {
namespace {

class RandomModel : RandomParts {
 public:
  using RandomParts::RandomParts;

  std::vector<float> logits() {
    const int width = hidden_width_ = model_.between(8, model_.coin() ? 80 : 300);
    const int vocabulary = model_.between(1, 70);
    const int length = model_.between(1, 2 * kCacheTile + 20);
    const Buffer* hidden = buffer(width);
    add(Embed{hidden, matrix(vocabulary, width, 1, false),
              model_.coin() ? matrix(length, width, 1, false) : nullptr, 2});
    CachePlan cache;
    cache.format = model_.one_of(kCacheFormats);
    cache.context = number(length);
    const int tiles = ceil_div(length, kCacheTile), users = model_.between(1, 3);
    rope_width_ = 2 * model_.between(1, 2);
    cache.pools.push_back(add_attention(hidden, users * tiles));
    add_feed_forwards(hidden);
    cache.pools.push_back(add_plain_attention(hidden, users * tiles));
    cache.slots = number(2 * users);
    add_recurrences();
    add_streams();
    add_sparse_attention(cache, users * tiles);
    const size_t pools = cache.pools.size();
    add(block(hidden, 1));
    add(Normalize{hidden, hidden, norm(width), model_.coin()});
    program_.head = linear(vocabulary, width);
    program_.rope_tables = number(1) & 7;
    Decoder decoder(weights_, std::move(program_), number(layout_.batch), std::move(cache));

    const size_t total = users * length, angle_stride = rope_width_ + 1;
    std::vector<int32_t> tokens(total), pages(users * tiles);
    for (int32_t& token : tokens) token = model_.between(0, vocabulary - 1);
    tokens[0] = number(tokens[0]);
    std::iota(pages.begin(), pages.end(), 0);
    for (int& page : pages) std::swap(page, pages[placing_.between(0, users * tiles - 1)]);
    pages[0] = number(pages[0]);
    const std::vector<float> angles = model_.normal(total * angle_stride, 0.7f);
    std::vector<float> logits(total * vocabulary);

    std::vector<int> turns(users);  // Each user's two slots take turns.
    // One step: `counts[user]` tokens from `done[user]` on, with logits for all or for one.
    const auto step = [&](const std::vector<int>& done, const std::vector<int>& counts, int only) {
      std::vector<int32_t> inputs, rows, places;
      std::vector<float> own_angles;
      StepRequest request;
      for (int user = 0; user < users; ++user) {
        if (counts[user] == 0) continue;
        const auto first = pages.begin() + user * tiles;
        const std::vector<int> own(first, first + ceil_div(done[user] + counts[user], kCacheTile));
        const int written = 2 * user + turns[user]++ % 2;
        request.spans.push_back({counts[user], done[user] ? done[user] : number(0),
                                 std::vector(pools, own), done[user] ? written ^ 1 : kNoSlot,
                                 done[user] ? written : number(written)});
        for (int i = 0, at = user * length + done[user]; i < counts[user]; ++i, ++at) {
          if (only < 0 || only == std::ssize(inputs)) {
            rows.push_back(static_cast<int32_t>(inputs.size()));
            places.push_back(at);
          }
          inputs.push_back(tokens[at]);
          std::copy_n(&angles[at * angle_stride], angle_stride, std::back_inserter(own_angles));
        }
      }
      rows[0] = number(rows[0]);
      std::vector<float> results(rows.size() * vocabulary);
      request.token_ids = inputs;
      request.rope_angles = {own_angles};
      request.logit_rows = rows;
      request.logits = results;
      if (layout_.interrupted) {
        int polls_left = placing_.between(1, 60);
        const bool finished = decoder.step(request, StopPoll([&] { return --polls_left == 0; }, 0));
        expect(polls_left >= 0 && finished == (polls_left > 0), "a step stops when asked");
      }
      decoder.step(request);
      for (size_t row = 0; row < rows.size(); ++row) {
        std::copy_n(&results[row * vocabulary], vocabulary, &logits[places[row] * vocabulary]);
      }
    };
    std::vector<int> done(users), counts(users);
    while (std::ranges::min(done) < length) {
      int room = layout_.batch;
      for (int turn = 0, user = placing_.between(0, users - 1); turn < users; ++turn) {
        user = (user + 1) % users;
        room -= counts[user] = std::min({length - done[user], room, placing_.between(1, room + 1)});
      }
      step(done, counts, -1);
      for (int user = 0; user < users; ++user) done[user] += counts[user];
    }
    // Asking for a single token's logits takes a shorter path.
    std::ranges::fill(counts, 0);
    counts[0] = std::min(length, layout_.batch);
    step(std::vector<int>(users), counts, placing_.between(0, counts[0] - 1));
    return logits;
  }

 private:
  PoolPlan add_attention(const Buffer* hidden, int pages) {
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
    add(Attend{
        query,
        key,
        value,
        attended,
        number(heads),
        number(kv_heads),
        number(key_width),
        number(value_width),
        0.3f,
        Rotation{number(0), number(rope_width_), number(key_width - rope_width_), model_.coin()},
        norm(key_width),
        norm(model_.between(1, key_width)),
        model_.normal(model_.coin() ? heads : 0, 0.01f),
        1,
        model_.coin(),
        number(model_.coin() ? model_.between(1, 150) : 0),
        0,
        {},
        model_.coin() ? vector(heads) : nullptr});
    add(Project{attended, {{hidden, linear(width, heads * value_width)}}, {}, 0.5f, true});
    return scattered_pool(pages, kv_heads);
  }

  // Whole heads on each shard, in whole blocks, so that it takes the shortcuts.
  PoolPlan add_plain_attention(const Buffer* hidden, int pages) {
    const int kv_heads = model_.between(1, 3), group = model_.between(1, 2), width = hidden->width;
    std::vector<int> owners(kv_heads);
    for (int& owner : owners) owner = placing_.between(0, shards() - 1);
    std::ranges::sort(owners);
    Project inputs{hidden, {}, norm(width), 1, false};
    for (int rows : {group * kBlock, kBlock, kBlock}) {
      std::vector<int> bounds{0};
      for (int shard = 0; shard < shards(); ++shard) {
        bounds.push_back(bounds.back() + rows * std::ranges::count(owners, shard));
      }
      inputs.outputs.push_back(
          {buffer(kv_heads * rows), linear(kv_heads * rows, width, 1, bounds)});
    }
    const Buffer* attended = buffer(kv_heads * group * kBlock);
    add(inputs);
    add(Attend{inputs.outputs[0].target,
               inputs.outputs[1].target,
               inputs.outputs[2].target,
               attended,
               kv_heads * group,
               kv_heads,
               kBlock,
               kBlock,
               0.1f,
               {},
               {},
               {},
               {},
               1,
               false,
               0,
               number(1)});
    add(Project{attended, {{hidden, linear(width, kv_heads * group * kBlock)}}, {}, 1, true});

    PoolPlan pool{pages, {}};
    for (int page = 0; page < pages; ++page) {
      pool.owners.insert(pool.owners.end(), owners.begin(), owners.end());
    }
    return pool;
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
    if (result.gate && model_.coin()) result.clamp = Clamp{2, 1.7f, 1};
    result.accumulate = true;
    return result;
  }

  void add_feed_forwards(const Buffer* hidden) {
    FeedForward dense = block(hidden, 1);
    if (model_.coin()) dense.output_gate = vector(hidden->width);
    add(dense);
    const int groups = model_.between(1, 3), size = model_.between(1, 3), experts = groups * size;
    const int top_groups = model_.between(1, groups);
    add(RouteExperts{block(hidden, experts),
                     linear(experts, hidden->width),
                     {number(model_.between(1, top_groups * size)),
                      static_cast<RouteExperts::Scoring>(model_.between(0, 2)), model_.coin(),
                      vector(experts), number(groups), number(top_groups)}});
  }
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
  constexpr int kTypicalNumbers = 750;
  try {
    RandomModel(*set.kernels, seed, {{1, 1}, 100, Random(seed).between(0, kTypicalNumbers)})
        .logits();
  } catch (const std::invalid_argument&) {
    // Refused, as it may be; the sanitizers judge the rest.
  }
}

}  // namespace numadeck::checks
