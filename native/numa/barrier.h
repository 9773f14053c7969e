// The two halves of a barrier: counting arrivals, and letting the waiters go.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <span>
#include <thread>

#include "numa/system.h"

namespace numadeck {

// Two lines, because CPUs fetch them in pairs.
inline constexpr size_t kUnshared = 128;

class alignas(kUnshared) Arrivals {
 public:
  // True for the last of `expected` to arrive, who also resets the count.
  bool arrive(int expected) {
    if (expected == 1) return true;
    if (count_.fetch_add(1, std::memory_order_acq_rel) + 1 < expected) return false;
    count_.store(0, std::memory_order_relaxed);
    return true;
  }

 private:
  std::atomic<int> count_{0};
};

// Opens once in each round. Each group of waiters polls a line of its own, but all sleep on the
// first line, so that one system call wakes them.
class Gate {
 public:
  struct alignas(kUnshared) Line {
    std::atomic<uint32_t> round{0};
    std::atomic<int> sleepers{0};
  };

  Gate() = default;
  explicit Gate(std::span<Line> lines) : lines_(lines) {}

  void open(uint32_t round) const {
    // Plain stores can overlap their cache misses.
    for (Line& line : lines_.subspan(1)) line.round.store(round, std::memory_order_release);
    // Sequentially consistent here and in `sleep`: either this sees the sleeper, or the sleeper
    // sees the round.
    Line& first = lines_[0];
    first.round.store(round);
    if (first.sleepers.load() > 0) system::wake_all(first.round);
  }

  // Spins, then yields, then sleeps. A thread that shares its CPU must not spin: it would hold up
  // the very thread that it waits for.
  void wait(int group, uint32_t round, bool owns_cpu) const {
    const std::atomic<uint32_t>& opened = lines_[group].round;
    for (int spins = owns_cpu ? kSpins : 0; spins > 0; --spins) {
      if (opened.load(std::memory_order_acquire) == round) return;
      relax();
    }
    const auto deadline = std::chrono::steady_clock::now() + kYieldTime;
    do {
      if (opened.load(std::memory_order_acquire) == round) return;
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);
    sleep(round);
  }

 private:
  static constexpr int kSpins = 1000;
  // Long enough to stay awake while tokens are sampled.
  static constexpr std::chrono::microseconds kYieldTime{1500};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  void sleep(uint32_t round) const {
    Line& first = lines_[0];
    first.sleepers.fetch_add(1);
    // The first line is written last, so it may still be two rounds behind.
    for (uint32_t seen; (seen = first.round.load()) != round;) {
      system::sleep_while(first.round, seen);
    }
    first.sleepers.fetch_sub(1);
  }

  std::span<Line> lines_;
};

}  // namespace numadeck
