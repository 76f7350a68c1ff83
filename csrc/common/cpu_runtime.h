// Threads and scratch memory for the CPU kernels.
#pragma once

#include <omp.h>

#include <exception>

#include "common/cpu_memory.h"
#include "common/simd.h"

namespace pk::PK_ISA {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

inline Range intersect_ranges(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

// One of `parts` nearly equal ranges that cover 0..total, with borders at multiples of `unit`.
inline Range partition_range(int64_t total, int64_t parts, int64_t part, int64_t unit = 1) {
  const int64_t units = ceil_div(total, unit);
  return {std::min(total, units * part / parts * unit),
          std::min(total, units * (part + 1) / parts * unit)};
}

// The thread count for work of about `cycles` cycles. Waking a thread costs several thousand.
inline int choose_thread_count(double cycles, int threads) {
  return static_cast<int>(std::clamp<double>(cycles / 10'000, 1, threads));
}

// Calls `run(task, state)` for each task, with a `state` that each thread gets from `prepare()`.
// A thread's first task index is its thread index, so that repeated calls find their data in its
// cache. The rest are scheduled dynamically, so a result must depend on the task index alone.
template <class Prepare, class Run>
void parallel_for(int threads, int64_t tasks, Prepare prepare, Run run) {
  int64_t next_task = 0;
  const auto work = [&](int64_t task, int team) __attribute__((noinline)) {
    if (task >= tasks) return;
    for (auto state = prepare(); task < tasks;
         task = team + __atomic_fetch_add(&next_task, 1, __ATOMIC_RELAXED)) {
      run(task, state);
    }
  };
  if (threads == 1 || tasks <= 1) return work(0, 1);

  std::exception_ptr failure;
  // Always the whole team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(std::max(threads, omp_get_max_threads()))
  try {
    const int team = std::min(threads, omp_get_num_threads());
    if (omp_get_thread_num() < team) work(omp_get_thread_num(), team);
  } catch (...) {
#pragma omp critical
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

template <class Run>
void parallel_for(int threads, int64_t tasks, Run run) {
  parallel_for(threads, tasks, [] { return 0; }, [&](int64_t task, int) { run(task); });
}

inline int64_t get_element_size(DType dtype) {
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
}

// Uninitialised scratch memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t count) { reserve(count); }

  // Ensures capacity for `count` elements. A reallocation discards the contents.
  T* reserve(int64_t count) {
    if (count > capacity_) {
      // Aligned by hand: glibc does not reuse a freed aligned block for the next request like it.
      memory_.reset();
      memory_ = allocate_pooled(count * sizeof(T) + kCacheLine);
      data_ = reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(memory_.get()), kCacheLine));
      capacity_ = count;
    }
    return data_;
  }

  static Buffer make_zeros(int64_t count) {
    Buffer buffer(count);
    std::fill_n(buffer.data(), count, T{});
    return buffer;
  }

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  PooledBuffer memory_;
  T* data_ = nullptr;
  int64_t capacity_ = 0;
};

// Calls body.template operator()<T>() for the type that sums over this dtype are kept in.
template <class Body>
void dispatch_real(DType dtype, Body&& body) {
  if (dtype == DType::float64) return body.template operator()<double>();
  body.template operator()<float>();
}

}  // namespace pk::PK_ISA
