// How the threads of one parallel region divide scratch memory and work.
//
// Every thread runs the same kernel and asks for the same pieces of scratch memory in the same
// order, so all of them arrive at the same addresses without communicating. The parallel region
// itself is opened by `run` in runtime.h.
#pragma once

#include <sched.h>

#include "kernels.h"

namespace lorgnette {
namespace {

constexpr int kPageBytes = 4096;
// A thread that has waited this long at a barrier offers its core to others.
constexpr int kSpinsBeforeYield = 500;

// In a dry run, a kernel must ask for its scratch memory and then return.
inline bool is_dry_run(const Context& context) {
  return context.scratch == nullptr;
}

// Returns scratch memory that is the same for all threads, or null in a dry run.
template <class T>
T* shared_scratch(Context& context, int64_t count) {
  size_t offset = context.scratch_used;
  context.scratch_used += round_up(count * sizeof(T), kCacheLineBytes);
  if (is_dry_run(context)) {
    return nullptr;
  }
  return reinterpret_cast<T*>(context.scratch + offset);
}

// Returns scratch memory for this thread alone, or null in a dry run. The threads' pieces lie whole
// pages apart: a hardware prefetcher stops at a page, so it does not take a neighbour's lines.
template <class T>
T* private_scratch(Context& context, int64_t count) {
  int64_t bytes_per_thread = round_up(count * sizeof(T), kPageBytes);
  char* all_threads = shared_scratch<char>(context, bytes_per_thread * context.num_threads);
  if (is_dry_run(context)) {
    return nullptr;
  }
  return reinterpret_cast<T*>(all_threads + bytes_per_thread * context.thread);
}

// Waits until all threads have arrived.
//
// A decoding step has hundreds of barriers. OpenMP's makes a system call each time, and spins for
// milliseconds when another program has taken the core that one of our threads needs. This one
// spins briefly and then gives way.
void barrier(const Context& context) {
  ThreadSync& sync = *context.sync;
  unsigned generation = __atomic_load_n(&sync.generation, __ATOMIC_ACQUIRE);
  int arrived = __atomic_add_fetch(&sync.arrived, 1, __ATOMIC_ACQ_REL);
  if (arrived == context.num_threads) {
    // The last thread to arrive resets the counters, and only then releases the others.
    sync.next_task = 0;
    sync.arrived = 0;
    __atomic_store_n(&sync.generation, generation + 1, __ATOMIC_RELEASE);
    return;
  }
  for (int spins = 0; __atomic_load_n(&sync.generation, __ATOMIC_ACQUIRE) == generation; ++spins) {
    if (spins > kSpinsBeforeYield) {
      sched_yield();
    }
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

// Returns the lowest number that no thread has claimed since the last barrier.
int claim_task(const Context& context) {
  return __atomic_fetch_add(&context.sync->next_task, 1, __ATOMIC_RELAXED);
}

// Gives each thread an equal, contiguous range of the tasks, and then waits for all threads.
template <class Task>
void parallel_for_static(const Context& context, int64_t num_tasks, Task task) {
  int first = num_tasks * context.thread / context.num_threads;
  int end = num_tasks * (context.thread + 1) / context.num_threads;
  for (int i = first; i < end; ++i) {
    task(i);
  }
  barrier(context);
}

// Gives `tasks_per_claim` tasks at a time to whichever thread is free, and then waits for all.
template <class Task>
void parallel_for_dynamic(const Context& context, int num_tasks, int tasks_per_claim, Task task) {
  while (true) {
    int first = claim_task(context) * tasks_per_claim;
    if (first >= num_tasks) {
      break;
    }
    for (int i = first; i < first + tasks_per_claim && i < num_tasks; ++i) {
      task(i);
    }
  }
  barrier(context);
}

}  // namespace
}  // namespace lorgnette
