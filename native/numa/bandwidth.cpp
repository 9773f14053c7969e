#include "numa/bandwidth.h"

#include <chrono>
#include <cstring>

#include "numa/arena.h"

namespace numadeck {

double read_bandwidth(const std::vector<Shard>& shards, size_t bytes_per_shard,
                      const Kernels& kernels) {
  constexpr size_t kPiece = size_t{1} << 20;
  constexpr int kPasses = 5;
  const int pieces = static_cast<int>(std::clamp<size_t>(bytes_per_shard / kPiece, 1, 1 << 20));
  Pool pool(shards);
  std::vector<std::unique_ptr<Arena>> arenas;
  for (const Shard& shard : shards) {
    arenas.push_back(std::make_unique<Arena>(pieces * kPiece, shard.memory_node));
  }

  std::chrono::duration<double> fastest = std::chrono::hours(1);
  pool.run([&](Worker& worker) {
    uint8_t* memory = arenas[worker.shard]->data();
    // Unwritten pages would all be the kernel's one zero page.
    worker.for_each(pieces, [&](int piece) { std::memset(memory + piece * kPiece, 1, kPiece); });
    worker.global_barrier();
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto start = std::chrono::steady_clock::now();
      worker.global_barrier();  // No read may begin before the clock has started.
      worker.for_each(pieces,
                      [&](int piece) { kernels.read_all(memory + piece * kPiece, kPiece); });
      worker.global_barrier();
      if (worker.id == 0) {
        fastest = std::min<std::chrono::duration<double>>(fastest,
                                                          std::chrono::steady_clock::now() - start);
      }
    }
  });
  return static_cast<double>(shards.size() * pieces * kPiece) / fastest.count();
}

}  // namespace numadeck
