// Finds the instruction sets that this CPU has, and runs kernels on OpenMP's threads.
#pragma once

#include <algorithm>
#include <climits>
#include <functional>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#else
inline int omp_get_max_threads() {
  return 1;
}
inline int omp_get_num_threads() {
  return 1;
}
inline int omp_get_thread_num() {
  return 0;
}
#endif

#include "buffer.h"
#include "kernels.h"

namespace lorgnette {

// Returns the levels that were built and that this CPU can run, best first.
inline std::vector<const Level*> usable_levels() {
  std::vector<const Level*> levels;
#ifdef HAS_AVX512
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    levels.push_back(&avx512);
  }
#endif
#ifdef HAS_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    levels.push_back(&avx2);
  }
#endif
  levels.push_back(&portable);
#ifdef HAS_AVX512_EMULATED
  levels.push_back(&avx512_emulated);
#endif
  return levels;
}

// A kernel with its arguments. It keeps its weights alive, but not its arrays.
//
// It can run many times, on whatever its arrays hold by then. So `check` looks at the indices in
// them before each run, and throws if one is out of range. Both functions take a bound on the rows
// to compute, by which a captured step serves a smaller batch.
struct Call {
  std::function<void(Context&, int max_rows)> kernel;
  std::function<void(int max_rows)> check = [](int) {};
};

constexpr int kAllRows = INT_MAX;

// Returns scratch memory of at least this size. Each calling thread keeps its own for later runs.
inline char* reserve_scratch(size_t bytes) {
  thread_local Buffer buffer;
  thread_local char* scratch = nullptr;
  thread_local size_t capacity = 0;
  if (bytes > capacity) {
    scratch = buffer.allocate<char>(bytes);
    capacity = bytes;
  }
  return scratch;
}

// Runs the calls in order, all in one parallel region. Every kernel ends with a barrier, so the
// next one can read its results and reuse its scratch memory.
inline void run(const std::vector<const Call*>& calls, int max_rows = kAllRows) {
  int max_threads = omp_get_max_threads();
  size_t scratch_bytes = 1;  // Even if none is needed, null scratch would mean a dry run.
  for (const Call* call : calls) {
    call->check(max_rows);
    Context dry_run{};
    dry_run.num_threads = max_threads;
    call->kernel(dry_run, max_rows);
    scratch_bytes = std::max(scratch_bytes, dry_run.scratch_used);
  }

  char* scratch = reserve_scratch(scratch_bytes);
  ThreadSync sync{};
#pragma omp parallel num_threads(max_threads)
  for (const Call* call : calls) {
    Context context{};
    context.scratch = scratch;
    context.thread = omp_get_thread_num();
    context.num_threads = omp_get_num_threads();
    context.sync = &sync;
    call->kernel(context, max_rows);
  }
}

}  // namespace lorgnette
