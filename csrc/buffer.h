// The owner of a piece of memory for weights, a KV cache or scratch. The memory starts as zeros and
// is aligned to a cache line.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <new>

#include "kernels.h"
#include "thread_pool.h"

namespace lorgnette {

class Buffer {
 public:
  // Returns room for `count` values, and lets go of what this buffer held before.
  template <class T>
  T* allocate(int64_t count) {
    size_t bytes = round_up(std::max<int64_t>(count, 1) * sizeof(T), kCacheLineBytes);
    if (bytes < kMinMappedBytes) {
      memory_ = allocate_on_heap(bytes);
    } else {
      memory_ = allocate_mapped(bytes);
    }
    return static_cast<T*>(memory_.get());
  }

  // Like `allocate`, but may take the memory from a slab that other buffers of the same type share.
  //
  // Each matrix of a small model is smaller than a huge page, so it gets huge pages only together
  // with others. A slab is freed when the last buffer in it is.
  template <class T>
  T* allocate_in_slab(int64_t count) {
    static std::mutex mutex;
    static std::weak_ptr<void> slab;
    static int64_t slab_used;

    int64_t bytes = round_up(count * sizeof(T), kCacheLineBytes);
    if (bytes < kMinSlabPieceBytes || bytes > kMaxSlabPieceBytes) {
      return allocate<T>(count);
    }
    std::lock_guard lock(mutex);
    memory_ = slab.lock();
    if (!memory_ || slab_used + bytes > kSlabBytes) {
      memory_ = allocate_slab();
      slab = memory_;
      slab_used = 0;
    }
    char* piece = static_cast<char*>(memory_.get()) + slab_used;
    slab_used += bytes;
    return reinterpret_cast<T*>(piece);
  }

 private:
  // From this size, memory is mapped, so that a KV cache costs only the pages that it has used.
  static constexpr size_t kMinMappedBytes = 256 << 10;
  static constexpr int64_t kHugePageBytes = 2 << 20;
  static constexpr int64_t kSlabBytes = 16 << 20;
  // A smaller piece is not worth keeping a slab alive for, and a larger would waste a slab's end.
  static constexpr int64_t kMinSlabPieceBytes = 16 << 10;
  static constexpr int64_t kMaxSlabPieceBytes = kSlabBytes / 4;

  static std::shared_ptr<void> allocate_on_heap(size_t bytes) {
    void* memory = std::aligned_alloc(kCacheLineBytes, bytes);
    if (!memory) {
      throw std::bad_alloc();
    }
    std::memset(memory, 0, bytes);
    return {memory, std::free};
  }

  static std::shared_ptr<void> allocate_mapped(size_t bytes) {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
      throw std::bad_alloc();
    }
#ifdef MADV_HUGEPAGE
    // Streaming the weights through pages of 4 KiB would stall on misses in the TLB.
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
  }

  static std::shared_ptr<void> allocate_slab() {
    std::shared_ptr<void> slab = allocate_mapped(kSlabBytes);
    // The system clears a page when it is first touched. The threads do that here for different
    // pages at once. Left until they pack a matrix, they would all wait for the same page.
    char* memory = static_cast<char*>(slab.get());
    int num_threads = ThreadPool::size();
    ThreadPool::run(num_threads, [&](int thread) {
      for (int64_t page = thread; page < kSlabBytes / kHugePageBytes; page += num_threads) {
        memory[page * kHugePageBytes] = 0;
      }
    });
    return slab;
  }

  std::shared_ptr<void> memory_;
};

}  // namespace lorgnette
