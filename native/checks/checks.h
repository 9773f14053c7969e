// A self-check that needs no Python, so that it runs under emulators and sanitizers.
#pragma once

#include <array>
#include <random>
#include <string>
#include <vector>

#include "kernels/dispatch.h"

namespace numadeck::checks {

inline constexpr auto kFormats = [] {
  std::array<Format, kFormatCount> all;
  for (int index = 0; index < kFormatCount; ++index) all[index] = Format{index};
  return all;
}();
inline constexpr Format kCacheFormats[] = {Format::fp32, Format::fp16, Format::q8_0};
inline constexpr Activation kActivations[] = {
    Activation::silu,     Activation::gelu,  Activation::gelu_tanh,
    Activation::relu,     Activation::relu2, Activation::sigmoid,
    Activation::softplus, Activation::tanh,  Activation::identity};

class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}

  int between(int low, int high) { return std::uniform_int_distribution(low, high)(engine_); }
  bool coin() { return between(0, 1); }
  template <class T, size_t kCount>
  T one_of(const T (&choices)[kCount]) {
    return choices[between(0, kCount - 1)];
  }
  std::vector<float> normal(size_t count, float spread = 1);
  // GGUF rows: encoded normal values, or random bits under small scales if not encodable.
  std::vector<uint8_t> rows(Format format, int rows, int columns);

 private:
  std::mt19937 engine_;
};

// Made up, and the same on every call.
std::vector<uint32_t> codebook_for(Format format);
void expect(bool holds, const std::string& what);

// Barriers must keep threads in step, and an adopted thread must get its affinity back.
void check_pool();
// Every kernel against float64 arithmetic, or bit for bit against the portable kernels.
void check_kernels(const InstructionSet& set);
// A random model must give the same bits however it is split and batched.
void check_splitting(const InstructionSet& set, unsigned seed);
// A random model with one wrong number must be refused, or run within its memory.
void check_boundary(const InstructionSet& set, unsigned seed);

}  // namespace numadeck::checks
