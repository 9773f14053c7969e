#include "numa/pool.h"

#include <pthread.h>
#include <unistd.h>

#include <map>
#include <stdexcept>

#include "numa/system.h"

namespace numadeck {
namespace {

// Arrivals are counted in groups, then per shard, then across shards, and the release takes the
// same way back. So no line is shared by all threads, and one thread a shard talks to other nodes.
constexpr int kGroupSize = 8;

// A thread ends its pin before it exits, since its id may then be given to another.
struct Adoption {
  std::shared_ptr<Pin> pin;

  ~Adoption() { end(); }
  bool is_by(const Pool* pool) const { return pin && pin->belongs_to(pool); }
  void end() {
    if (pin) pin->end();
    pin.reset();
  }
};

thread_local Adoption adoption;

void end_adoption_in_child() {
  if (adoption.pin) adoption.pin->end_in_child();
  adoption.pin.reset();
}

template <class T>
std::span<T> place(Arena& arena, size_t count) {
  static_assert(std::is_trivially_destructible_v<T> && alignof(T) == kUnshared);
  T* first = reinterpret_cast<T*>(arena.take(count * sizeof(T)));
  std::uninitialized_value_construct_n(first, count);
  return {first, count};
}

}  // namespace

// All that a shard's threads write in order to keep in step. It lies on their node.
struct alignas(kUnshared) ShardSync {
  static size_t bytes(size_t threads) {
    const size_t group_count = ceil_div<size_t>(threads, kGroupSize);
    return sizeof(ShardSync) + threads * sizeof(Worker) + group_count * sizeof(Arrivals) +
           (2 * group_count + 1) * sizeof(Gate::Line);
  }

  std::span<Worker> workers;
  std::span<Arrivals> groups;
  Gate start;
  Gate barrier;
  Gate other_shards;  // Here the shard's last thread to arrive waits on behalf of the rest.
  Arrivals all_groups;
  Arrivals all_shards;  // Only the first shard's is used.
};

void Worker::shard_barrier() {
  ++passed_.within_shard;
  if (arrive_or_wait()) sync_->barrier.open(barrier_round());
}

void Worker::global_barrier() {
  ++passed_.across_shards;
  if (!arrive_or_wait()) return;
  if (shard_size < pool_size) meet_other_shards();
  sync_->barrier.open(barrier_round());
}

bool Worker::arrive_or_wait() {
  const int group = index / kGroupSize;
  if (sync_->groups[group].arrive(std::min(kGroupSize, shard_size - group * kGroupSize)) &&
      sync_->all_groups.arrive(static_cast<int>(sync_->groups.size()))) {
    return true;
  }
  sync_->barrier.wait(group, barrier_round(), owns_cpu_);
  return false;
}

void Worker::meet_other_shards() {
  const auto round = static_cast<uint32_t>(passed_.across_shards);
  if (!pool_->sync_[0]->all_shards.arrive(pool_->shard_count())) {
    return sync_->other_shards.wait(0, round, owns_cpu_);
  }
  // Its own gate too, or a round from before the count wrapped around could pass for a new one.
  for (const ShardSync* each : pool_->sync_) each->other_shards.open(round);
}

void Worker::stay_pinned() const {
  // Another library may have reset every thread's affinity.
  if (system::current_cpu() != cpu_) system::set_affinity({cpu_});
}

Pool::Pool(std::vector<Shard> shards) : shards_(std::move(shards)), process_(getpid()) {
  if (shards_.empty()) throw std::invalid_argument("a pool needs a shard");
  std::map<int, int> threads_on_cpu;
  for (const Shard& shard : shards_) {
    if (shard.cpus.empty()) throw std::invalid_argument("a shard needs a CPU");
    for (int cpu : shard.cpus) ++threads_on_cpu[cpu];
    worker_count_ += static_cast<int>(shard.cpus.size());
  }
  for (int shard = 0, id = 0; shard < shard_count(); ++shard) {
    ShardSync& sync = add_sync(shards_[shard]);
    const int size = static_cast<int>(sync.workers.size());
    for (int index = 0; index < size; ++index, ++id) {
      Worker& worker = sync.workers[index];
      worker.id = id;
      worker.shard = shard;
      worker.index = index;
      worker.shard_size = size;
      worker.pool_size = worker_count_;
      worker.pool_ = this;
      worker.sync_ = &sync;
      worker.cpu_ = shards_[shard].cpus[index];
      worker.owns_cpu_ = threads_on_cpu[worker.cpu_] == 1;
    }
  }

  try {
    for (ShardSync* sync : sync_) {
      for (Worker& worker : sync->workers) {
        if (worker.id > 0) threads_.emplace_back([this, &worker] { serve(worker); });
      }
    }
  } catch (...) {
    stop();
    throw;
  }
  std::mutex reporting;
  run([&](Worker& worker) {
    if (auto error = system::set_affinity({worker.cpu_})) {
      worker.owns_cpu_ = false;
      std::lock_guard lock(reporting);
      pinning_error_ = error;
    }
  });
}

ShardSync& Pool::add_sync(const Shard& shard) {
  const size_t threads = shard.cpus.size(), groups = ceil_div<size_t>(threads, kGroupSize);
  Arena& arena = arenas_.emplace_back(ShardSync::bytes(threads), shard.memory_node);
  ShardSync& sync = place<ShardSync>(arena, 1)[0];
  sync.workers = place<Worker>(arena, threads);
  sync.groups = place<Arrivals>(arena, groups);
  sync.start = Gate(place<Gate::Line>(arena, groups));
  sync.barrier = Gate(place<Gate::Line>(arena, groups));
  sync.other_shards = Gate(place<Gate::Line>(arena, 1));
  sync_.push_back(&sync);
  return sync;
}

Pool::~Pool() {
  if (getpid() != process_) {
    // A forked child has none of the threads, and would wait for ever to join them.
    new std::vector(std::move(threads_));
    return;
  }
  for (const auto& pin : pins_) pin->end();
  stop();
}

void Pool::run(const Job& job) {
  std::lock_guard lock(running_);
  Worker& caller = sync_[0]->workers[0];
  std::vector<int> before;
  bool moved = false;
  if (!adoption.is_by(this)) {
    const std::vector<int> cpu{caller.cpu_};
    before = system::affinity();
    moved = before != cpu && !system::set_affinity(cpu);
  } else if (adoption.pin->is_granted()) {
    caller.stay_pinned();
  }
  start_workers(&job);
  job(caller);
  caller.global_barrier();
  if (moved) system::set_affinity(before);
}

void Pool::adopt_caller() {
  if (getpid() != process_ || adoption.is_by(this)) return;
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, end_adoption_in_child);
  adoption.end();
  std::lock_guard lock(running_);
  std::erase_if(pins_, [&](const auto& pin) { return !pin->belongs_to(this); });
  adoption.pin = pins_.emplace_back(std::make_shared<Pin>(this, std::vector{shards_[0].cpus[0]}));
}

void Pool::release_caller() {
  if (adoption.is_by(this)) adoption.end();
}

WorkCounts Pool::counts(int shard) {
  std::lock_guard lock(running_);
  return sync_.at(shard)->workers[0].counts();
}

void Pool::serve(Worker& worker) {
  for (uint32_t round = 1;; ++round) {
    worker.sync_->start.wait(worker.index / kGroupSize, round, worker.owns_cpu_);
    if (!job_) return;
    worker.stay_pinned();
    (*job_)(worker);
    worker.global_barrier();
  }
}

void Pool::start_workers(const Job* job) {
  job_ = job;
  ++jobs_;
  for (const ShardSync* sync : sync_) sync->start.open(jobs_);
}

void Pool::stop() {
  start_workers(nullptr);
  for (std::thread& thread : threads_) thread.join();
}

}  // namespace numadeck
