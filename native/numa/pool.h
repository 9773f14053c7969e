// Pinned threads, grouped into shards, that run one job together.
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "numa/arena.h"
#include "numa/barrier.h"
#include "numa/pin.h"

namespace numadeck {

struct Shard {
  int memory_node;
  std::vector<int> cpus;  // One thread for each entry.
};

struct WorkCounts {
  uint64_t across_shards = 0;  // Calls of global_barrier, one of which ends each Pool::run.
  uint64_t within_shard = 0;   // Calls of shard_barrier.
  uint64_t tasks = 0;          // That for_each shared out in the shard.
};

class Pool;
struct ShardSync;

class alignas(kUnshared) Worker {
 public:
  int id = 0;  // Within the pool. Worker 0 is the thread that called Pool::run.
  int shard = 0;
  int index = 0;  // Within the shard.
  int shard_size = 0;
  int pool_size = 0;

  // Waits for this shard's threads only. Shards may pass different numbers of these.
  void shard_barrier();
  void global_barrier();
  WorkCounts counts() const { return passed_; }

  // Shares tasks [0, count) among the shard's threads, which must all call this, and then pass a
  // barrier. Each works through its own consecutive run, which keeps its reads sequential, then
  // helps its neighbours.
  template <class Task>
  void for_each(int count, Task&& task) {
    passed_.tasks += count;
    const int round = round_;
    round_ ^= 1;
    claimed_[round_].value.store(0, std::memory_order_relaxed);
    for (int offset = 0; offset < std::min(shard_size, kNeighbours); ++offset) {
      const int64_t owner = (index + offset) % shard_size;
      const int first = static_cast<int>(count * owner / shard_size);
      const int size = static_cast<int>(count * (owner + 1) / shard_size) - first;
      std::atomic<int>& claimed = (this - index + owner)->claimed_[round].value;
      while (claimed.load(std::memory_order_relaxed) < size) {
        const int next = claimed.fetch_add(1, std::memory_order_relaxed);
        if (next < size) task(first + next);
      }
    }
  }

 private:
  friend class Pool;
  static constexpr int kNeighbours = 8;
  struct alignas(kUnshared) Counter {
    std::atomic<int> value{0};
  };

  // True at once for the shard's last thread to arrive, who must open the gate for the others.
  bool arrive_or_wait();
  void meet_other_shards();
  uint32_t barrier_round() const {
    return static_cast<uint32_t>(passed_.across_shards + passed_.within_shard);
  }
  void stay_pinned() const;

  Pool* pool_ = nullptr;
  ShardSync* sync_ = nullptr;
  WorkCounts passed_;
  int cpu_ = 0;
  bool owns_cpu_ = true;
  int round_ = 0;
  // Two, so that one can be reset while neighbours may still claim from the other.
  Counter claimed_[2];
};

class Pool {
 public:
  using Job = std::function<void(Worker&)>;

  explicit Pool(std::vector<Shard> shards);
  ~Pool();

  // Runs `job`, which must not throw, on every worker and waits for all of them. The caller is
  // worker 0, pinned meanwhile: handing each token to another thread would cost two wake-ups.
  void run(const Job& job);

  // Pins the calling thread as worker 0, so that its runs make no affinity calls. Its affinity is
  // restored when it is released, when another pool adopts it, when this pool is destroyed by any
  // thread, and in a child that it forks. Threads and programs that it spawns inherit the pin.
  // Several threads may be adopted. Repeating either call does nothing.
  void adopt_caller();
  void release_caller();

  // Since the pool was made. Waits for a running job, so a job must ask its Worker instead.
  WorkCounts counts(int shard = 0);

  const std::vector<Shard>& shards() const { return shards_; }
  int shard_count() const { return static_cast<int>(shards_.size()); }
  int worker_count() const { return worker_count_; }
  // Why some worker runs unpinned, if one does.
  std::error_code pinning_error() const { return pinning_error_; }

 private:
  friend class Worker;

  ShardSync& add_sync(const Shard& shard);
  void serve(Worker& worker);
  void start_workers(const Job* job);
  void stop();

  std::vector<Shard> shards_;
  int worker_count_ = 0;
  std::deque<Arena> arenas_;
  std::vector<ShardSync*> sync_;
  std::vector<std::thread> threads_;
  std::mutex running_;
  const Job* job_ = nullptr;  // Null tells the threads to end.
  uint32_t jobs_ = 0;
  std::vector<std::shared_ptr<Pin>> pins_;
  std::error_code pinning_error_;
  pid_t process_;
};

}  // namespace numadeck
