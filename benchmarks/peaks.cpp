// The machine's limits, as JSON: operations a second from registers, and bytes a second from memory. Needs AVX2.
#include <immintrin.h>
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#ifdef __AVX512BW__
using Ints = __m512i;
using Floats = __m512;
#define V(name) _mm512_##name
#else
using Ints = __m256i;
using Floats = __m256;
#define V(name) _mm256_##name
#endif

constexpr int SUMS = 12;  // independent chains, to hide an instruction's latency
constexpr long ROUNDS = 10'000'000;
constexpr size_t BYTES = 256 << 20;

static inline Ints dot(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return _mm512_dpbusd_epi32(sum, a, b);
#elif defined(__AVXVNNI__)
  return _mm256_dpbusd_avx_epi32(sum, a, b);
#else
  return V(add_epi32)(sum, V(madd_epi16)(V(maddubs_epi16)(a, b), V(set1_epi16)(1)));
#endif
}

template <class Work>
double best_rate(double amount, Work work) {
  double best = 0;
  for (int repeat = 0; repeat < 6; repeat++) {
    double began = omp_get_wtime();
#pragma omp parallel
    work();
    best = std::max(best, amount / (omp_get_wtime() - began));
  }
  return best;
}

// The empty asm statements keep the compiler from hoisting, merging or dropping the products.
template <class Vector, class Step>
void multiply(Vector a, Step step) {
  Vector sums[SUMS] = {};
  for (long round = 0; round < ROUNDS; round++) {
#pragma GCC unroll 12
    for (int i = 0; i < SUMS; i++) {
      asm volatile("" : "+v"(a));
      Vector sum = step(sums[i], a);
      asm volatile("" : "+v"(sum));
      sums[i] = sum;
    }
  }
}

template <int STREAMS>
double bandwidth(const char* memory) {
  size_t threads = omp_get_max_threads(), length = BYTES / threads / STREAMS / 4096 * 4096;
  return best_rate(length * STREAMS * threads, [=] {
    const char* own = memory + length * STREAMS * omp_get_thread_num();
    Ints sum = {};
    for (size_t at = 0; at < length; at += sizeof sum)
#pragma GCC unroll 8
      for (int stream = 0; stream < STREAMS; stream++) sum ^= *(const Ints*)(own + stream * length + at);
    asm volatile("" ::"v"(sum));
  });
}

int main() {
  double steps = 2.0 * ROUNDS * SUMS * omp_get_max_threads();
  double integer = best_rate(steps * sizeof(Ints), [] {
    multiply(V(set1_epi8)(3), [](Ints sum, Ints a) { return dot(sum, a, a); });
  });
  double real = best_rate(steps * sizeof(Floats) / sizeof(float), [] {
    multiply(V(set1_ps)(0.5f), [](Floats sum, Floats a) { return V(fmadd_ps)(a, a, sum); });
  });
  char* memory = (char*)mmap(nullptr, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return 1;
#ifdef MADV_HUGEPAGE
  madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
  memset(memory, 1, BYTES);
  double read = std::max({bandwidth<1>(memory), bandwidth<2>(memory), bandwidth<4>(memory), bandwidth<8>(memory)});
  printf("{\"int8\": %.0f, \"float32\": %.0f, \"memory\": %.0f}\n", integer, real, read);
}
