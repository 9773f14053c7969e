#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "numa/system.h"

namespace numadeck {

// Keeps the thread that makes it on one CPU, until that thread or any other ends it.
class Pin {
 public:
  Pin(const void* owner, const std::vector<int>& cpu)
      : owner_(owner), before_(system::affinity()), is_granted_(!system::set_affinity(cpu)) {}

  bool belongs_to(const void* owner) const { return owner_.load() == owner; }
  bool is_granted() const { return is_granted_; }

  // Restores the thread's affinity, the first time.
  void end() {
    std::lock_guard lock(ending_);
    if (owner_.exchange(nullptr) && is_granted_) system::set_affinity(before_, thread_);
  }

  // For a forked child, where the thread has another id and the lock may be held for ever.
  void end_in_child() {
    if (owner_.exchange(nullptr) && is_granted_) system::set_affinity(before_);
  }

 private:
  std::atomic<const void*> owner_;
  const int thread_ = system::thread_id();
  const std::vector<int> before_;
  const bool is_granted_;
  std::mutex ending_;
};

}  // namespace numadeck
