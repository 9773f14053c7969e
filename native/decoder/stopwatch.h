// When one worker reached and left each barrier of a step.
#pragma once

#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "numa/barrier.h"

namespace numadeck {

// In nanoseconds from the start of the step. Work fills the time from one mark to the next.
struct Mark {
  int64_t operation, arrived, left;
};

// Planted on purpose, to check that a trace finds it. -1 stands for every operation or worker.
struct Delay {
  int operation = -1, worker = -1;
  int64_t nanoseconds = 0;
};

class alignas(kUnshared) Stopwatch {
 public:
  using Clock = std::chrono::steady_clock;

  // Before the step, because workers must not allocate.
  void reset(Clock::time_point origin, size_t operations, Delay delay) {
    origin_ = origin;
    delay_ = delay;
    marks_.clear();
    marks_.reserve(kMostBarriers * (operations + 2));
  }
  // The time until a worker wakes up is its first wait.
  void wake() { marks_.push_back({operation_ = 0, 0, now()}); }
  void begin(int64_t operation, int worker) {
    operation_ = operation;
    if (delay_.nanoseconds > 0 && (delay_.operation < 0 || delay_.operation == operation) &&
        (delay_.worker < 0 || delay_.worker == worker)) {
      std::this_thread::sleep_for(std::chrono::nanoseconds(delay_.nanoseconds));
    }
  }
  template <class Wait>
  void time(Wait&& wait) {
    const int64_t arrived = now();
    wait();
    if (marks_.size() < marks_.capacity()) marks_.push_back({operation_, arrived, now()});
  }
  const std::vector<Mark>& marks() const { return marks_; }

 private:
  static constexpr size_t kMostBarriers = 12;  // Of one operation.

  int64_t now() const { return std::chrono::nanoseconds(Clock::now() - origin_).count(); }

  Clock::time_point origin_;
  Delay delay_;
  int64_t operation_ = 0;
  std::vector<Mark> marks_;
};

}  // namespace numadeck
