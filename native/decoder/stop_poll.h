#pragma once

#include <chrono>
#include <functional>

namespace numadeck {

// Lets worker 0 ask the caller, now and then, whether to give up.
class StopPoll {
 public:
  explicit StopPoll(std::function<bool()> should_stop = {}) : ask_(std::move(should_stop)) {}

  bool wants_stop() {
    if (!ask_ || Clock::now() < next_) return false;
    next_ = Clock::now() + kInterval;
    return ask_();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{50};

  std::function<bool()> ask_;
  Clock::time_point next_ = Clock::now() + kInterval;
};

}  // namespace numadeck
