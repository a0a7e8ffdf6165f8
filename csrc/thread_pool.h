// The threads that the kernels run on, which are torch's own.
//
// A second pool would compete with torch's for the cores, and a second OpenMP runtime aborts the
// process on macOS. So this library links against no runtime. It looks up the one that torch has
// loaded, whichever compiler built either of them. GCC's, LLVM's and Intel's runtimes all export
// the entry point of GCC's.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace lorgnette {

class ThreadPool {
 public:
  // Finds the pool among the dependencies of a library of torch's, which must be loaded already.
  static void borrow_from(const std::string& library_path) {
    void* library = dlopen(library_path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (!library) {
      throw std::invalid_argument(library_path + " is not loaded");
    }
    find(library, "GOMP_parallel", parallel_);
    find(library, "omp_get_thread_num", thread_index_);
    // This is at::get_num_threads(). OpenMP's own count is kept for each calling thread, so a new
    // thread would not see what `torch.set_num_threads` has set.
    find(library, "_ZN2at15get_num_threadsEv", torch_threads_);
  }

  // A build of torch without OpenMP has no threads to lend.
  static int size() {
    bool is_found = parallel_ && thread_index_ && torch_threads_;
    return is_found ? torch_threads_() : 1;
  }

  // Calls `body(thread)` on up to `num_threads` threads at once, and waits for them. OpenMP may
  // grant fewer, but thread 0, which is the caller, always runs. `body` must not throw.
  template <class Body>
  static void run(int num_threads, Body body) {
    if (num_threads == 1) {
      body(0);
      return;
    }
    auto call_body = [](void* data) { (*static_cast<Body*>(data))(thread_index_()); };
    parallel_(call_body, &body, num_threads, /*flags=*/0);
  }

 private:
  template <class Function>
  static void find(void* library, const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
  }

  static inline void (*parallel_)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
  static inline int (*thread_index_)() = nullptr;
  static inline int (*torch_threads_)() = nullptr;
};

}  // namespace lorgnette
