#pragma once

#include "kernels/kernels.h"
#include "numa/pool.h"

namespace numadeck {

// Bytes per second at which all shards together read memory on their `memory_node`.
double read_bandwidth(const std::vector<Shard>& shards, size_t bytes_per_shard,
                      const Kernels& kernels);

}  // namespace numadeck
