#include "numa/pool.h"

#include <unistd.h>

#include <map>
#include <stdexcept>

#include "numa/arena.h"
#include "numa/system.h"

namespace numadeck {

bool Worker::arrive_in_shard() {
  Pool::ShardSync& sync = pool_->sync_[shard];
  return sync.groups[index / Pool::kGroupSize].arrive() && sync.all_groups.arrive();
}

void Worker::shard_barrier() {
  Gate& gate = pool_->sync_[shard].barrier;
  const uint32_t seen = gate.generation();
  if (arrive_in_shard()) return gate.open();
  gate.wait(seen, owns_cpu_);
}

void Worker::global_barrier() {
  Gate& gate = pool_->sync_[shard].barrier;
  const uint32_t seen = gate.generation();
  if (!arrive_in_shard() || !pool_->all_shards_.arrive()) return gate.wait(seen, owns_cpu_);
  for (int each = 0; each < pool_->shard_count(); ++each) pool_->sync_[each].barrier.open();
}

Pool::Pool(std::vector<Shard> shards) : shards_(std::move(shards)), process_(getpid()) {
  if (shards_.empty()) throw std::invalid_argument("a pool needs a shard");
  std::map<int, int> threads_on_cpu;
  for (const Shard& shard : shards_) {
    if (shard.cpus.empty()) throw std::invalid_argument("a shard needs a CPU");
    for (int cpu : shard.cpus) ++threads_on_cpu[cpu];
    worker_count_ += static_cast<int>(shard.cpus.size());
  }
  workers_ = std::make_unique<Worker[]>(worker_count_);
  sync_ = std::make_unique<ShardSync[]>(shards_.size());
  all_shards_.expected = shard_count();
  for (int shard = 0, id = 0; shard < shard_count(); ++shard) {
    const int size = static_cast<int>(shards_[shard].cpus.size());
    sync_[shard].all_groups.expected = ceil_div(size, kGroupSize);
    sync_[shard].groups = std::make_unique<Arrivals[]>(sync_[shard].all_groups.expected);
    for (int index = 0; index < size; ++index, ++id) {
      ++sync_[shard].groups[index / kGroupSize].expected;
      Worker& worker = workers_[id];
      worker.id = id;
      worker.shard = shard;
      worker.index = index;
      worker.shard_size = size;
      worker.pool_size = worker_count_;
      worker.pool_ = this;
      worker.cpu_ = {shards_[shard].cpus[index]};
      worker.owns_cpu_ = threads_on_cpu[worker.cpu_[0]] == 1;
    }
  }

  try {
    for (int id = 1; id < worker_count_; ++id) {
      threads_.emplace_back([this, id] { serve(workers_[id]); });
    }
  } catch (...) {
    stop();
    throw;
  }
  std::mutex reporting;
  run([&](Worker& worker) {
    if (auto error = system::set_affinity(worker.cpu_)) {
      worker.owns_cpu_ = false;
      std::lock_guard lock(reporting);
      pinning_error_ = error;
    }
  });
}

Pool::~Pool() {
  if (getpid() == process_) {
    stop();
    return;
  }
  // A forked child has none of the threads, and would wait for ever to join them or to destroy the
  // gates at which they slept.
  new std::vector(std::move(threads_));
  static_cast<void>(sync_.release());
}

void Pool::run(const Job& job) {
  std::lock_guard lock(running_);
  Worker& caller = workers_[0];
  const std::vector<int> before = system::affinity();
  const bool moved = before != caller.cpu_ && !system::set_affinity(caller.cpu_);
  start_workers(&job);
  job(caller);
  caller.global_barrier();
  if (moved) system::set_affinity(before);
}

void Pool::serve(Worker& worker) {
  for (uint32_t jobs = 0;; ++jobs) {
    sync_[worker.shard].start.wait(jobs, worker.owns_cpu_);
    if (!job_) return;
    // Another library may have reset every thread's affinity.
    if (system::current_cpu() != worker.cpu_[0]) system::set_affinity(worker.cpu_);
    (*job_)(worker);
    worker.global_barrier();
  }
}

void Pool::start_workers(const Job* job) {
  job_ = job;
  for (int shard = 0; shard < shard_count(); ++shard) sync_[shard].start.open();
}

void Pool::stop() {
  start_workers(nullptr);
  for (std::thread& thread : threads_) thread.join();
}

}  // namespace numadeck
