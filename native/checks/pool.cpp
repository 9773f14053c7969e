#include "numa/pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include "checks/checks.h"

namespace numadeck::checks {
namespace {

std::unique_ptr<Pool> start_pool(const std::vector<int>& sizes) {
  std::vector<int> cpus = system::affinity();
  if (cpus.empty()) cpus = {0};
  std::vector<Shard> shards;
  size_t next = 0;
  for (int size : sizes) {
    Shard& shard = shards.emplace_back(Shard{0, {}});
    for (int i = 0; i < size; ++i) shard.cpus.push_back(cpus[next++ % cpus.size()]);
  }
  return std::make_unique<Pool>(shards);
}

// Late enough for the others to fall asleep, or to be about to.
void dawdle(int round) {
  std::this_thread::sleep_for(std::chrono::microseconds(1000 + 70 * round));
}

void check_barriers(const std::vector<int>& sizes) {
  constexpr int kJobs = 3, kRounds = 16;
  const auto pool = start_pool(sizes);
  // Not atomic, so that ThreadSanitizer sees a barrier that fails to order them.
  std::vector<int> marks(pool->worker_count());
  std::atomic<bool> is_in_step = true;
  const auto compare = [&](int first, int count, int mark) {
    if (std::count(&marks[first], &marks[first] + count, mark) != count) is_in_step = false;
  };
  for (int job = 0; job < kJobs; ++job) {
    dawdle(kRounds * job);
    pool->run([&](Worker& worker) {
      for (int round = 0; round < kRounds; ++round) {
        for (int extra = 1; extra <= worker.shard + 1; ++extra) {
          marks[worker.id] = -extra;
          worker.shard_barrier();
          compare(worker.id - worker.index, worker.shard_size, -extra);
          worker.shard_barrier();
        }
        if (worker.id == (5 * round + job) % worker.pool_size) dawdle(round);
        marks[worker.id] = round;
        worker.global_barrier();
        compare(0, worker.pool_size, round);
        worker.global_barrier();
      }
    });
  }
  expect(is_in_step, "a thread passed a barrier early");
  for (int shard = 0; shard < pool->shard_count(); ++shard) {
    const WorkCounts passed = pool->counts(shard);
    expect(passed.across_shards == 1 + kJobs * (2 * kRounds + 1) &&
               passed.within_shard == 2u * kJobs * kRounds * (shard + 1),
           "the counts of barriers");
  }
}

void check_adoption() {
  const std::vector<int> free = system::affinity();
  if (free.size() < 2) return;
  const std::vector<int> first{free[0]}, second{free[1]};
  auto pool = start_pool({2});
  if (pool->pinning_error()) return;
  Pool other({{0, second}});

  pool->adopt_caller();
  pool->adopt_caller();
  pool->run([](Worker&) {});
  other.run([&](Worker&) { expect(system::affinity() == second, "another pool's pin"); });
  other.release_caller();
  expect(system::affinity() == first, "an adopted thread stays pinned");
  pool->release_caller();
  expect(system::affinity() == free, "the affinity after a release");

  pool->adopt_caller();
  other.adopt_caller();
  pool->release_caller();
  expect(system::affinity() == second, "the later adoption holds");
  other.release_caller();
  expect(system::affinity() == free, "the affinity after two adoptions");

  pool->adopt_caller();
  const pid_t child = fork();
  if (child == 0) {
    pool.reset();
    _exit(system::affinity() != free);
  }
  int status = -1;
  waitpid(child, &status, 0);
  expect(status == 0 && system::affinity() == first, "a fork frees the child alone");

  std::thread([&] { pool->adopt_caller(); }).join();
  std::thread([&] { pool.reset(); }).join();
  expect(system::affinity() == free, "the affinity after the pool has gone");
}

}  // namespace

void check_pool() {
  for (const auto& sizes : {std::vector{1}, {2}, {1, 1}, {17}, {9, 1, 3}}) check_barriers(sizes);
  check_adoption();
}

}  // namespace numadeck::checks
