// Random layers with recurrent state, several streams, or attention to chosen entries.
#include <cmath>

#include "checks/random_parts.h"

namespace numadeck::checks {

void RandomParts::add_recurrences() {
  const int taps = model_.between(1, 4);
  const auto convolution = [&](int width) {
    return Convolution{vector(taps * width), model_.coin() ? vector(width) : nullptr, number(taps),
                       Activation::silu};
  };
  const int key_heads = model_.between(1, 2), heads = key_heads * model_.between(1, 3);
  const int key_width = model_.between(1, 20);
  const int value_width = model_.coin() ? kBlock : model_.between(1, 40);
  const int keys = key_heads * key_width, values = heads * value_width;
  const int steps = heads * (model_.coin() ? key_width : 1);
  const bool corrects = model_.coin();
  const Vector& rate = weights_.add_vector(std::vector<float>(heads, -0.3f));
  const Recur recur{projected(keys),
                    projected(keys),
                    projected(values),
                    projected(values),
                    projected(steps),
                    corrects ? projected(heads) : nullptr,
                    buffer(values),
                    number(heads),
                    number(key_heads),
                    number(key_width),
                    number(value_width),
                    {convolution(keys), convolution(keys), convolution(values)},
                    &rate,
                    vector(steps),
                    corrects ? nullptr : vector(heads),
                    Activation::silu,
                    norm(value_width),
                    model_.coin() ? std::optional(-5.0f) : std::nullopt,
                    0,
                    INFINITY,
                    model_.coin()};
  add(recur);
  add_to_hidden(recur.target, values);

  const int width = model_.between(1, 90), size = model_.between(1, 8);
  const Convolve convolve{projected(width), buffer(width), convolution(width),
                          number(model_.between(1, 3)), false};
  add(convolve);
  add_to_hidden(convolve.target, width);
  const int halves = model_.between(1, 2);
  const Average average{projected(halves * width),
                        projected(halves * width),
                        buffer(width),
                        vector(size * halves * width),
                        number(size),
                        halves == 2};
  add(average);
  add_to_hidden(average.target, width);
}

void RandomParts::add_streams() {
  const int count = model_.between(1, 4), width = model_.between(1, 40);
  const Buffer* streams = projected(count * width);
  const MixStreams mix{streams,   projected((2 + count) * count), buffer(width), buffer(count),
                       vector(3), vector((2 + count) * count),    1e-6f,         3};
  add(mix);
  add(Multiply{streams, mix.target, mix.openings, nullptr, Activation::identity, 1, true});
  const Match match{streams, projected(count * width), buffer(count), 0.1f};
  add(match);
  add(Multiply{streams, streams, match.target, nullptr, Activation::sigmoid, 1, false});
  add_to_hidden(streams, count * width);
}

void RandomParts::add_sparse_attention(CachePlan& cache, int pages) {
  const int kv_heads = model_.between(1, 2), heads = kv_heads * model_.between(1, 3);
  const int width = model_.between(4, 40), index_width = model_.between(4, 20);
  const int stride = model_.one_of({1, 4}), block = stride == 1 && model_.coin() ? 8 : 0;
  const int count = model_.between(1, 20), lists = block ? kv_heads : 1;
  const bool is_latent = model_.coin(), adds_tail = stride > 1;
  const Rotation rotation{0, number(rope_width_), number(0), model_.coin()};
  const auto remember = [&](CacheShape shape) {
    const Memory memory{number(static_cast<int>(cache.pools.size())), number(0)};
    const int all = shape.kv_heads * shape.key_width;
    cache.pools.push_back(scattered_pool(pages, shape.kv_heads));
    shape.stride = number(shape.stride);
    add(Remember{projected(all), shape.latent ? nullptr : projected(all), shape,
                 norm(shape.key_width), rotation, memory});
    return memory;
  };
  const Memory index = remember({1, index_width, 0, true, 0, stride});
  const Choose choose{index,
                      projected(kv_heads * index_width),
                      block ? nullptr : projected(kv_heads),
                      buffer(lists * (count + adds_tail)),
                      number(kv_heads),
                      number(count),
                      {},
                      rotation,
                      adds_tail,
                      number(block),
                      number(block ? 1 : 0)};
  add(choose);
  const Memory memory = remember({kv_heads, width, is_latent ? 0 : width, is_latent, 0, 1});
  const AttendSparse attend{
      projected(heads * width),
      buffer(heads * width),
      number(heads),
      number(width),
      0.2f,
      {{memory, choose.target, number(block ? block : stride), number(lists)}},
      rotation,
      norm(width),
      vector(heads),
      is_latent};
  add(attend);
  add_to_hidden(attend.target, heads * width);
}

}  // namespace numadeck::checks
