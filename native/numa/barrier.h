// The two halves of a barrier: counting arrivals, and letting the waiters go.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

namespace numadeck {

// Two lines, because CPUs fetch them in pairs.
inline constexpr size_t kUnshared = 128;

class alignas(kUnshared) Arrivals {
 public:
  int expected = 0;

  // True for the last to arrive, who also resets the count.
  bool arrive() {
    if (expected == 1) return true;
    if (count_.fetch_add(1, std::memory_order_acq_rel) + 1 < expected) return false;
    count_.store(0, std::memory_order_relaxed);
    return true;
  }

 private:
  std::atomic<int> count_{0};
};

class alignas(kUnshared) Gate {
 public:
  uint32_t generation() const { return generation_.load(std::memory_order_acquire); }

  void open() {
    generation_.fetch_add(1);
    if (sleepers_.load() > 0) {
      std::lock_guard lock(mutex_);
      opened_.notify_all();
    }
  }

  // Spins, then yields, then sleeps. A thread that shares its CPU must not spin: it would hold up
  // the very thread that it waits for.
  void wait(uint32_t seen, bool owns_cpu) {
    for (int spins = owns_cpu ? kSpins : 0; spins > 0; --spins) {
      if (generation() != seen) return;
      relax();
    }
    const auto deadline = std::chrono::steady_clock::now() + kYieldTime;
    do {
      if (generation() != seen) return;
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);

    std::unique_lock lock(mutex_);
    sleepers_.fetch_add(1);
    opened_.wait(lock, [&] { return generation_.load() != seen; });
    sleepers_.fetch_sub(1);
  }

 private:
  static constexpr int kSpins = 1000;
  // Long enough to stay awake while Python samples a token.
  static constexpr std::chrono::microseconds kYieldTime{1500};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::atomic<uint32_t> generation_{0};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable opened_;
};

}  // namespace numadeck
