// Memory, the choice of instruction set, and running kernels on the OpenMP team.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#else
inline int omp_get_max_threads() { return 1; }
inline int omp_get_num_threads() { return 1; }
inline int omp_get_thread_num() { return 0; }
#endif

#include "kernels.h"

namespace lorgnette {

// Zeroed and aligned to a cache line. Large buffers are mapped, so that a KV cache costs only the pages it has used.
class Buffer {
 public:
  template <class T>
  T* allocate(int64_t count) {
    size_t bytes = round_up(std::max<int64_t>(count, 1) * sizeof(T), 64);
    void* memory;
    if (bytes < (256 << 10)) {
      if (!(memory = std::aligned_alloc(64, bytes))) throw std::bad_alloc();
      owner_ = {std::memset(memory, 0, bytes), std::free};
    } else {
      memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (memory == MAP_FAILED) throw std::bad_alloc();
      owner_ = {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
#ifdef MADV_HUGEPAGE
      madvise(memory, bytes, MADV_HUGEPAGE);  // streaming weights through 4 KiB pages stalls on the TLB
#endif
    }
    return static_cast<T*>(memory);
  }

  // A small model's matrices are each under a huge page, so they share slabs. A slab goes with its last matrix.
  template <class T>
  T* allocate_together(int64_t count) {
    constexpr int64_t kSlab = 16 << 20, kHugePage = 2 << 20;
    static std::mutex mutex;
    static std::weak_ptr<void> slab;
    static int64_t used;
    int64_t bytes = round_up(count * sizeof(T), 64);
    if (bytes < (16 << 10) || bytes > kSlab / 4) return allocate<T>(count);
    std::lock_guard lock(mutex);
    if (!(owner_ = slab.lock()) || used + bytes > kSlab) {
      char* memory = allocate<char>(kSlab);
      slab = owner_, used = 0;
#pragma omp parallel for  // threads that pack one matrix would all wait for the same page to be cleared
      for (int64_t at = 0; at < kSlab; at += kHugePage) memory[at] = 0;
    }
    return reinterpret_cast<T*>(static_cast<char*>(owner_.get()) + std::exchange(used, used + bytes));
  }

 private:
  std::shared_ptr<void> owner_;
};

// Those that this CPU can run, best first.
inline std::vector<const Level*> usable_levels() {
  std::vector<const Level*> levels;
#ifdef HAS_AVX2
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    levels.push_back(&avx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) levels.push_back(&avx2);
#endif
  levels.push_back(&portable);
#ifdef HAS_AVX512_EMULATED
  levels.push_back(&avx512_emulated);
#endif
  return levels;
}

// A kernel with its arguments. It can run again on whatever its arrays hold by then, so `check` looks at their
// indices each time. It keeps its weights alive, but not its arrays. Both take a bound on the rows to compute.
struct Call {
  std::function<void(Arena&, int)> kernel;
  std::function<void(int)> check = [](int) {};
};

// One parallel region for all calls: every kernel ends with a barrier.
inline void run(const std::vector<const Call*>& calls, int rows = INT_MAX) {
  thread_local Buffer buffer;
  thread_local Arena held{};
  Team team{};
  int threads = omp_get_max_threads();
  size_t needed = 1;
  for (const Call* call : calls) {
    call->check(rows);
    Arena counting{nullptr, 0, threads, 0, nullptr};
    call->kernel(counting, rows);
    needed = std::max(needed, counting.used);
  }
  if (needed > held.used) held = {buffer.allocate<char>(needed), 0, 0, needed, nullptr};
  char* base = held.base;
#pragma omp parallel num_threads(threads)
  for (const Call* call : calls) {
    Arena arena{base, omp_get_thread_num(), omp_get_num_threads(), 0, &team};
    call->kernel(arena, rows);
  }
}

}  // namespace lorgnette
