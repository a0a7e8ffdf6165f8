// Finds the instruction sets that this CPU has.
#pragma once

#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "kernels.h"

namespace lorgnette {

#ifdef __x86_64__

// Not every compiler's `__builtin_cpu_supports` knows F16C or AVX-VNNI, so those two are read from
// cpuid. The check for AVX2 has already found that the system saves their registers.
inline bool cpu_has_avx2() {
  unsigned eax, ebx, ecx, edx;
  bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
}

inline bool cpu_has_avx_vnni() {
  constexpr unsigned kAvxVnniBit = 1 << 4;
  unsigned eax, ebx, ecx, edx;
  return cpu_has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnniBit);
}

inline bool cpu_has_avx512() {
  return cpu_has_avx2() && __builtin_cpu_supports("avx512vnni") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}

#endif

#ifdef __aarch64__

inline bool cpu_has_sdot() {
#if defined(__APPLE__)
  return true;  // as every Mac with an ARM processor has
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

#endif

// Returns the levels that were built and that this CPU can run, best first.
inline std::vector<const Level*> usable_levels() {
  std::vector<const Level*> levels;
#ifdef HAS_AVX512
  if (cpu_has_avx512()) {
    levels.push_back(&avx512);
  }
#endif
#ifdef HAS_AVX_VNNI
  if (cpu_has_avx_vnni()) {
    levels.push_back(&avx_vnni);
  }
#endif
#ifdef HAS_AVX2
  if (cpu_has_avx2()) {
    levels.push_back(&avx2);
  }
#endif
#ifdef HAS_NEON
  if (cpu_has_sdot()) {
    levels.push_back(&neon);
  }
#endif
  levels.push_back(&portable);
#ifdef HAS_AVX512_EMULATED
  levels.push_back(&avx512_emulated);
#endif
#ifdef HAS_AVX_VNNI_EMULATED
  if (cpu_has_avx2()) {
    levels.push_back(&avx_vnni_emulated);
  }
#endif
  return levels;
}

}  // namespace lorgnette
