// Measures the machine's limits and prints them as JSON: the 8-bit and float32 operations a second
// that it can do in registers, and the bytes a second that it can read from memory.
//
// benchmarks/limits.py compiles this for the machine's own instruction set, which must have AVX2.
#include <immintrin.h>
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#ifdef __AVX512BW__
using Ints = __m512i;
using Floats = __m512;
#define INTRINSIC(name) _mm512_##name
#else
using Ints = __m256i;
using Floats = __m256;
#define INTRINSIC(name) _mm256_##name
#endif

// This many independent sums hide the latency of an instruction.
constexpr int kNumSums = 12;
constexpr long kRounds = 10'000'000;
// Other programs can only slow a measurement down, so the best of several counts.
constexpr int kRepeats = 6;
constexpr size_t kMemoryBytes = 256 << 20;
constexpr size_t kPageBytes = 4096;

// Adds the products of the bytes of `a` and `b` to `sum`, in the quickest way that the CPU has.
static inline Ints dot(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return _mm512_dpbusd_epi32(sum, a, b);
#elif defined(__AVXVNNI__)
  return _mm256_dpbusd_avx_epi32(sum, a, b);
#else
  // The sums stay in 16 bits, as in csrc/short_sums.h.
  return INTRINSIC(add_epi16)(sum, INTRINSIC(maddubs_epi16)(a, b));
#endif
}

// Runs `work` on every thread, and returns `amount` divided by the least time that this took.
template <class Work>
double best_rate(double amount, Work work) {
  double best = 0;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    double start = omp_get_wtime();
#pragma omp parallel
    work();
    double seconds = omp_get_wtime() - start;
    best = std::max(best, amount / seconds);
  }
  return best;
}

// Calls `multiply_add` kRounds times for each sum. The empty asm statements keep the compiler from
// hoisting, merging or dropping the products.
template <class Vector, class MultiplyAdd>
void repeat_products(Vector operand, MultiplyAdd multiply_add) {
  Vector sums[kNumSums] = {};
  for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < kNumSums; ++i) {
      asm volatile("" : "+v"(operand));
      Vector sum = multiply_add(sums[i], operand);
      asm volatile("" : "+v"(sum));
      sums[i] = sum;
    }
  }
}

// The operations of `repeat_products` on all threads. A multiply and its add count as two.
double count_operations(int values_per_vector) {
  return 2.0 * kRounds * kNumSums * omp_get_max_threads() * values_per_vector;
}

double int8_rate() {
  return best_rate(count_operations(sizeof(Ints)), [] {
    auto multiply_add = [](Ints sum, Ints x) { return dot(sum, x, x); };
    repeat_products(INTRINSIC(set1_epi8)(3), multiply_add);
  });
}

double float32_rate() {
  return best_rate(count_operations(sizeof(Floats) / sizeof(float)), [] {
    auto multiply_add = [](Floats sum, Floats x) { return INTRINSIC(fmadd_ps)(x, x, sum); };
    repeat_products(INTRINSIC(set1_ps)(0.5f), multiply_add);
  });
}

// Returns the bytes a second that are read when each thread reads NumStreams ranges side by side.
template <int NumStreams>
double read_rate(const char* memory) {
  size_t num_threads = omp_get_max_threads();
  size_t stream_bytes = kMemoryBytes / num_threads / NumStreams / kPageBytes * kPageBytes;
  return best_rate(stream_bytes * NumStreams * num_threads, [=] {
    const char* streams = memory + stream_bytes * NumStreams * omp_get_thread_num();
    Ints checksum = {};
    for (size_t offset = 0; offset < stream_bytes; offset += sizeof(Ints)) {
#pragma GCC unroll 8
      for (int stream = 0; stream < NumStreams; ++stream) {
        checksum ^= *(const Ints*)(streams + stream * stream_bytes + offset);
      }
    }
    asm volatile("" ::"v"(checksum));
  });
}

int main() {
  double int8 = int8_rate();
  double float32 = float32_rate();

  int protection = PROT_READ | PROT_WRITE;
  char* memory = (char*)mmap(nullptr, kMemoryBytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    return 1;
  }
#ifdef MADV_HUGEPAGE
  madvise(memory, kMemoryBytes, MADV_HUGEPAGE);
#endif
  // Until they are written, all pages would be the same page of zeros, which stays in the cache.
  memset(memory, 1, kMemoryBytes);
  // The best number of streams depends on the CPU's prefetchers.
  double bandwidth = std::max(
      {read_rate<1>(memory), read_rate<2>(memory), read_rate<4>(memory), read_rate<8>(memory)});

  printf("{\"int8\": %.0f, \"float32\": %.0f, \"memory\": %.0f}\n", int8, float32, bandwidth);
}
