// Sharing work and scratch memory among the threads of one parallel region.
#pragma once

#include <sched.h>

#include "kernels.h"

namespace lorgnette {
namespace {

template <class T>
T* shared(Arena& arena, int64_t count) {
  T* memory = arena.base ? reinterpret_cast<T*>(arena.base + arena.used) : nullptr;
  arena.used += round_up(count * sizeof(T), 64);
  return memory;
}

template <class T>
T* own(Arena& arena, int64_t count) {
  int64_t bytes = round_up(count * sizeof(T), 4096);  // neighbours' prefetchers stop at a page
  char* all = shared<char>(arena, bytes * arena.threads);
  return all ? reinterpret_cast<T*>(all + bytes * arena.thread) : nullptr;
}

// OpenMP's barrier makes a system call each time, and spins for milliseconds when another program has taken the core
// that a team mate needs. A decoding step has hundreds of barriers, so this one spins briefly and then gives way.
void barrier(const Arena& arena) {
  Team& team = *arena.team;
  unsigned round = __atomic_load_n(&team.round, __ATOMIC_ACQUIRE);
  if (__atomic_add_fetch(&team.arrived, 1, __ATOMIC_ACQ_REL) == arena.threads) {
    team.arrived = team.tickets = 0;
    return __atomic_store_n(&team.round, round + 1, __ATOMIC_RELEASE);
  }
  for (int spins = 0; __atomic_load_n(&team.round, __ATOMIC_ACQUIRE) == round; ++spins) {
    if (spins > 500) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

// The next number that no thread has drawn since the last barrier.
int ticket(const Arena& arena) { return __atomic_fetch_add(&arena.team->tickets, 1, __ATOMIC_RELAXED); }

// Gives each thread one contiguous share of the tasks, then waits for all.
template <class Task>
void share(const Arena& arena, int64_t tasks, Task task) {
  for (int i = tasks * arena.thread / arena.threads; i < tasks * (arena.thread + 1) / arena.threads; ++i) task(i);
  barrier(arena);
}

// Deals runs of `run` tasks to whichever thread is free, then waits for all.
template <class Task>
void deal(const Arena& arena, int tasks, int run, Task task) {
  for (int first; (first = ticket(arena) * run) < tasks;)
    for (int i = first; i < first + run && i < tasks; ++i) task(i);
  barrier(arena);
}

}  // namespace
}  // namespace lorgnette
