// How the threads of one parallel region divide scratch memory and work.
//
// Every thread runs the same kernel and asks for the same pieces of scratch memory in the same
// order, so all of them arrive at the same addresses without communicating. The parallel region
// itself is opened by `run` in runtime.h.
//
// A kernel is a series of phases, each a `parallel_for` over tasks. A phase ends when its tasks are
// finished, not when all threads have arrived. A decoding step has hundreds of phases, and on a
// busy machine a barrier in each would wait for the system to give every thread a core. Here the
// threads that have a core do the work, and a late one skips the phases that are over.
//
// So a kernel may write memory only inside a task. Outside one, its thread may be far behind, and
// even its private scratch memory may belong to a later kernel.
#pragma once

#include <sched.h>

#include "kernels.h"

namespace lorgnette {
namespace {

constexpr int kPageBytes = 4096;
// A thread that has waited this long for a phase to end offers its core to others.
constexpr int kSpinsBeforeYield = 500;
// A thread claims this part of what is left of a share. The first claims are long, so there are few
// of them, and the last are single tasks, so the threads end together.
constexpr int kClaimsPerShare = 4;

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

// Work is divided finely enough if each thread can have this many tasks. With fewer, a thread that
// gets one more than the others keeps them all waiting for long.
constexpr int kMinTasksPerThread = 4;

inline int wanted_tasks(const Context& context) {
  return context.num_threads == 1 ? 1 : kMinTasksPerThread * context.num_threads;
}

struct TaskRange {
  int64_t first;
  int64_t end;
};

// Returns the tasks of a phase that a thread starts with. They are contiguous, so that it reads
// weights as one stream.
inline TaskRange share_of(const Context& context, TaskRange phase, int thread) {
  int64_t num_tasks = phase.end - phase.first;
  return {phase.first + num_tasks * thread / context.num_threads,
          phase.first + num_tasks * (thread + 1) / context.num_threads};
}

// Claims the next tasks of a share, whose counter is `next_task`. The result is empty if none is
// left. A counter that is below the share was last used in an earlier phase.
TaskRange claim_tasks(TaskCounter& next_task, TaskRange share) {
  int64_t seen = __atomic_load_n(&next_task.value, __ATOMIC_RELAXED);
  while (true) {
    int64_t first = seen > share.first ? seen : share.first;
    if (first >= share.end) {
      return {};
    }
    int64_t end = first + ceil_div(share.end - first, kClaimsPerShare);
    if (__atomic_compare_exchange_n(&next_task.value, &seen, end, /*weak=*/true, __ATOMIC_RELAXED,
                                    __ATOMIC_RELAXED)) {
      return {first, end};
    }
  }
}

inline bool is_finished(const Context& context, TaskRange phase) {
  return __atomic_load_n(&context.finished_tasks->value, __ATOMIC_ACQUIRE) >= phase.end;
}

// Spins briefly and then gives way, since the last task's thread may be waiting for this core.
void wait_until_finished(const Context& context, TaskRange phase) {
  for (int spins = 0; !is_finished(context, phase);) {
    if (spins < kSpinsBeforeYield) {
      ++spins;
    } else {
      sched_yield();
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // On most ARM cores, `yield` takes no time at all.
#endif
  }
}

// Runs one phase. A thread works through its own share and then helps with the others', so a slow
// core, such as a laptop's efficiency core, does not set the pace.
template <class Task>
void parallel_for(Context& context, int num_tasks, Task task) {
  if (is_dry_run(context)) {
    if (context.observe_phase) {
      context.observe_phase(context.observer, num_tasks);
    }
    return;
  }
  TaskRange phase{context.earlier_tasks, context.earlier_tasks + num_tasks};
  context.earlier_tasks = phase.end;
  for (int i = 0; i < context.num_threads && !is_finished(context, phase); ++i) {
    int owner = (context.thread + i) % context.num_threads;
    TaskRange share = share_of(context, phase, owner);
    int64_t num_done = 0;
    while (true) {
      TaskRange claimed = claim_tasks(context.next_tasks[owner], share);
      if (claimed.first == claimed.end) {
        break;
      }
      for (int64_t number = claimed.first; number < claimed.end; ++number) {
        task(int(number - phase.first));
      }
      num_done += claimed.end - claimed.first;
    }
    if (num_done > 0) {
      __atomic_fetch_add(&context.finished_tasks->value, num_done, __ATOMIC_RELEASE);
    }
  }
  wait_until_finished(context, phase);
}

}  // namespace
}  // namespace lorgnette
