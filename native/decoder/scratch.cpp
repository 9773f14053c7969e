#include "decoder/scratch.h"

namespace numadeck {

void Needs::stage(int batch, int per_token, const Matrix& matrix, bool copied) {
  const size_t tokens = batch, blocks = ceil_div(matrix.columns, kBlock);
  if (copied) {
    raise(single_staged_floats, padded_width(matrix.columns));
    raise(staged_floats, tokens * padded_width(matrix.columns));
  }
  if (is_quantized(matrix.format)) {
    raise(single_staged_blocks, per_token * blocks);
    raise(staged_blocks, tokens * per_token * blocks);
  }
  if (!matrix.input_orders.empty()) raise(reordered_blocks, tokens * blocks);
}

Scratch::Scratch(const std::vector<Shard>& shards, int batch, const Needs& needs,
                 std::deque<Buffer>& buffers)
    : shards_(shards.size()), copies_(buffers.size() + 1, std::vector<float*>(shards.size())) {
  const size_t tokens = batch, chunk = std::max(batch * kChunkRows, kSingleChunkRows);
  for (size_t at = 0; at < shards.size(); ++at) {
    const Shard& shard = shards[at];
    const auto lay_out = [&](Carver carver) {
      for (size_t i = 0; i < buffers.size(); ++i) {
        copies_[i][at] = carver.take<float>(tokens * buffers[i].stride);
        buffers[i].copies = copies_[i];
      }
      copies_.back()[at] = carver.take<float>(needs.inner_floats);
      shards_[at] = {{carver.take<float>(needs.staged_floats),
                      carver.take<ActivationBlock>(needs.staged_blocks)},
                     carver.take<uint8_t>(needs.shard_bytes),
                     {}};
      for (size_t thread = 0; thread < shard.cpus.size(); ++thread) {
        shards_[at].threads.push_back({{carver.take<float>(needs.single_staged_floats),
                                        carver.take<ActivationBlock>(needs.single_staged_blocks)},
                                       {carver.take<float>(chunk), carver.take<float>(chunk)},
                                       carver.take<const void*>(tokens),
                                       {carver.take<ActivationBlock>(needs.reordered_blocks),
                                        carver.take<ActivationBlock>(needs.reordered_blocks)},
                                       carver.take<uint8_t>(needs.thread_bytes)});
      }
      return carver.bytes();
    };
    const size_t bytes = lay_out(Carver(nullptr, kGuardBytes));
    lay_out(Carver(arenas_.emplace_back(bytes, shard.memory_node).data(), kGuardBytes));
  }
}

std::vector<Region> Scratch::regions() const { return regions_of(arenas_); }

}  // namespace numadeck
