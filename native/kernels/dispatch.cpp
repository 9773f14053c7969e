#include "kernels/dispatch.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace numadeck {

extern const Kernels kPortableKernels, kAvx2Kernels, kAvxVnniKernels, kAvx512VnniKernels,
    kNeonDotprodKernels, kNeonI8mmKernels;

namespace {

#if defined(NUMADECK_SIMDE)

std::vector<InstructionSet> vector_sets() {
  return {{"avx512_vnni", &kAvx512VnniKernels},
          {"avx_vnni", &kAvxVnniKernels},
          {"avx2", &kAvx2Kernels}};
}

#elif defined(__x86_64__)

std::vector<InstructionSet> vector_sets() {
  // __builtin_cpu_supports also asks whether the system saves the wide registers, but older
  // compilers do not know every feature's name.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & (1 << 4));
  std::vector<InstructionSet> sets;
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !f16c) return sets;
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512_vnni", &kAvx512VnniKernels});
  }
  if (avx_vnni) sets.push_back({"avx_vnni", &kAvxVnniKernels});
  sets.push_back({"avx2", &kAvx2Kernels});
  return sets;
}

#elif defined(__aarch64__) && (defined(__APPLE__) || defined(__linux__))

std::vector<InstructionSet> vector_sets() {
#if defined(__APPLE__)
  const auto has = [](const char* feature) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  const bool dotprod = has("hw.optional.arm.FEAT_DotProd"), i8mm = has("hw.optional.arm.FEAT_I8MM");
#else
  constexpr unsigned long kDotprodBit = 1UL << 20, kI8mmBit = 1UL << 13;
  const bool dotprod = getauxval(AT_HWCAP) & kDotprodBit, i8mm = getauxval(AT_HWCAP2) & kI8mmBit;
#endif
  std::vector<InstructionSet> sets;
  if (dotprod && i8mm) sets.push_back({"neon_i8mm", &kNeonI8mmKernels});
  if (dotprod) sets.push_back({"neon_dotprod", &kNeonDotprodKernels});
  return sets;
}

#else

std::vector<InstructionSet> vector_sets() { return {}; }

#endif

}  // namespace

const std::vector<InstructionSet>& supported_instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found = vector_sets();
    found.push_back({"portable", &kPortableKernels});
    return found;
  }();
  return sets;
}

const Kernels& kernels_for(const std::string& name) {
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (set.name == name) return *set.kernels;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

}  // namespace numadeck
