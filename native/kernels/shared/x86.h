// The x86 intrinsics, or SIMDe's imitation of them for testing on a CPU that lacks some.
#pragma once

#ifdef NUMADECK_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#else
#include <immintrin.h>
#endif
