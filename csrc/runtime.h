// Runs kernels on the threads of thread_pool.h.
#pragma once

#include <algorithm>
#include <climits>
#include <functional>
#include <vector>

#include "buffer.h"
#include "kernels.h"
#include "thread_pool.h"

namespace lorgnette {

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

// Runs the calls in order, all in one parallel region. A kernel returns only when all of its tasks
// are finished, so the next one can read its results and reuse its scratch memory.
inline void run(const std::vector<const Call*>& calls, int max_rows = kAllRows) {
  int num_threads = ThreadPool::size();
  size_t scratch_bytes = 1;  // Even if none is needed, null scratch would mean a dry run.
  for (const Call* call : calls) {
    call->check(max_rows);
    Context dry_run{};
    dry_run.num_threads = num_threads;
    call->kernel(dry_run, max_rows);
    scratch_bytes = std::max(scratch_bytes, dry_run.scratch_used);
  }

  char* scratch = reserve_scratch(scratch_bytes);
  std::vector<TaskCounter> next_tasks(num_threads);
  TaskCounter finished_tasks{};
  ThreadPool::run(num_threads, [&](int thread) {
    Context context{};
    context.scratch = scratch;
    context.thread = thread;
    context.num_threads = num_threads;
    context.next_tasks = next_tasks.data();
    context.finished_tasks = &finished_tasks;
    for (const Call* call : calls) {
      context.scratch_used = 0;
      call->kernel(context, max_rows);
    }
  });
}

// Returns the number of tasks in each phase of a call, on a machine with this many threads.
inline std::vector<int> count_tasks(const Call& call, int num_threads) {
  if (num_threads < 1) {
    throw std::invalid_argument("there must be a thread");
  }
  call.check(kAllRows);
  std::vector<int> counts;
  Context dry_run{};
  dry_run.num_threads = num_threads;
  dry_run.observer = &counts;
  dry_run.observe_phase = [](void* observer, int num_tasks) {
    static_cast<std::vector<int>*>(observer)->push_back(num_tasks);
  };
  call.kernel(dry_run, kAllRows);
  return counts;
}

}  // namespace lorgnette
