#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>

namespace numadeck {

// Lets worker 0 ask the caller, now and then, whether to give up.
class StopPoll {
 public:
  explicit StopPoll(std::function<bool()> should_stop = {}, int interval_ms = 50)
      : ask_(std::move(should_stop)), interval_(interval_ms) {}

  bool wants_stop() {
    if (!ask_ || Clock::now() < next_) return false;
    next_ = Clock::now() + interval_;
    return ask_();
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::function<bool()> ask_;
  std::chrono::milliseconds interval_;
  Clock::time_point next_ = Clock::now() + interval_;
};

// Ends a step early. All workers must leave after the same operation, or the others would wait at
// a barrier; until then they may skip arithmetic, since the results are discarded.
class StepStop {
 public:
  // Any thread may make `flag` non-zero.
  explicit StepStop(const int32_t* flag = nullptr, StopPoll poll = StopPoll())
      : flag_(flag), poll_(std::move(poll)) {}

  // For worker 0 alone, before the barrier that ends `operation`.
  void poll(const void* operation) {
    if (is_raised()) return;
    if ((flag_ && __atomic_load_n(flag_, __ATOMIC_RELAXED)) || poll_.wants_stop())
      last_ = operation;
  }
  bool is_raised() const { return last_.load(std::memory_order_relaxed) != nullptr; }
  bool ends_after(const void* operation) const {
    return last_.load(std::memory_order_relaxed) == operation;
  }

 private:
  const int32_t* flag_;
  StopPoll poll_;
  std::atomic<const void*> last_{nullptr};
};

}  // namespace numadeck
