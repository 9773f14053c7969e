#pragma once

#include <cstddef>
#include <cstdint>
#include <system_error>

namespace numadeck {

inline constexpr size_t kCacheLine = 64;

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Under AddressSanitizer, makes any access to these bytes an error; otherwise does nothing.
void forbid(const void* address, size_t bytes);
#ifdef __SANITIZE_ADDRESS__
inline constexpr size_t kGuardBytes = kCacheLine;
#else
inline constexpr size_t kGuardBytes = 0;
#endif

// Zeroed memory bound to one node, handed out in order. Pages appear when first written.
class Arena {
 public:
  Arena(size_t bytes, int node);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Cache-line aligned. Throws std::invalid_argument when the arena is too small.
  uint8_t* take(size_t bytes);

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }
  // Why the memory is unbound, if it is.
  std::error_code binding_error() const { return binding_error_; }

 private:
  void* mapping_ = nullptr;
  size_t mapped_ = 0;
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
  size_t taken_ = 0;
  std::error_code binding_error_;
};

}  // namespace numadeck
