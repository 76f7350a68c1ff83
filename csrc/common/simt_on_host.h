// simt.h on the CPU, for tests. Each thread of a block is a coroutine that runs until it meets a
// barrier. Shared memory starts as NaN, and odd blocks run their threads in reverse, so a missing
// barrier or store shows in the result. A barrier that some thread never reaches throws.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#define PK_DEVICE inline
#define PK_NO_UNROLL

namespace pk {

class HostBlock {
 public:
  enum class State { ready, at_warp_barrier, at_block_barrier, done };

  HostBlock(int threads, std::function<void()> body)
      : threads_(threads), stacks_(new char[threads * kStack]), body_(std::move(body)) {}

  void run(uint32_t block) {
    current = this;
    index = block;
    const int count = threads_.size();
    for (int i = 0; i < count; ++i) start(threads_[i], &stacks_[i * kStack]);
    while (!all(0, count, State::done)) {
      bool progressed = release(0, count, State::at_block_barrier);
      for (int warp = 0; warp < count; warp += kWarp) {
        progressed |= release(warp, warp + kWarp, State::at_warp_barrier);
      }
      for (int step = 0; step < count; ++step) {
        thread = block % 2 ? count - 1 - step : step;
        if (threads_[thread].state != State::ready) continue;
        swapcontext(&scheduler_, &threads_[thread].context);
        progressed = true;
      }
      if (!progressed) throw std::logic_error("the threads of a block wait at different barriers");
    }
  }

  void wait(State state) {
    threads_[thread].state = state;
    swapcontext(&threads_[thread].context, &scheduler_);
  }

  // Every thread of the warp, or the block, contributes `value` and gets `read` of all values.
  template <class Read>
  double exchange(State barrier, double value, Read read) {
    const size_t count = barrier == State::at_warp_barrier ? kWarp : threads_.size();
    values_[thread] = value;
    wait(barrier);
    const double result = read(std::span(&values_[thread / count * count], count));
    wait(barrier);
    return result;
  }

  static inline thread_local HostBlock* current;
  uint32_t index;
  int thread;

 private:
  struct Thread {
    ucontext_t context;
    State state;
  };
  static constexpr size_t kStack = 64 << 10;

  static void start(Thread& thread, char* stack) {
    thread.state = State::ready;
    getcontext(&thread.context);
    thread.context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = kStack};
    makecontext(&thread.context, +[] { current->body_(), current->wait(State::done); }, 0);
    // AddressSanitizer would clear the whole stack's shadow at every switch.
    thread.context.uc_stack = {};
  }

  bool all(int first, int last, State state) const {
    return std::all_of(threads_.begin() + first, threads_.begin() + last,
                       [&](const Thread& thread) { return thread.state == state; });
  }

  bool release(int first, int last, State barrier) {
    if (!all(first, last, barrier)) return false;
    for (int i = first; i < last; ++i) threads_[i].state = State::ready;
    return true;
  }

  std::vector<Thread> threads_;
  std::unique_ptr<char[]> stacks_;
  std::function<void()> body_;
  ucontext_t scheduler_;
  double values_[1024];
};

inline int thread_index() { return HostBlock::current->thread; }
inline uint32_t block_index() { return HostBlock::current->index; }
inline void sync_block() { HostBlock::current->wait(HostBlock::State::at_block_barrier); }
inline void sync_warp() { HostBlock::current->wait(HostBlock::State::at_warp_barrier); }

inline bool block_any(bool condition) {
  return HostBlock::current->exchange(HostBlock::State::at_block_barrier, condition,
                                      std::ranges::max);
}

template <class T>
T shuffle_xor(T value, int mask) {
  const auto read = [&](std::span<double> lanes) { return lanes[thread_index() % kWarp ^ mask]; };
  return HostBlock::current->exchange(HostBlock::State::at_warp_barrier, value, read);
}

inline int atomic_exchange(int& target, int value) { return std::exchange(target, value); }
inline int atomic_add(int& target, int value) { return std::exchange(target, target + value); }
inline void atomic_add(int64_t& target, int64_t value) { target += value; }

template <class Real>
void atomic_add(Pack<Real, 4>& target, const Pack<Real, 4>& value) {
  for (int i = 0; i < 4; ++i) target.lane[i] += value.lane[i];
}

// Small, so that small test inputs also exercise the tiles of large ones.
inline int count_multiprocessors(const GpuCall&) { return 2; }

template <class Kernel>
void launch(const GpuCall&, int64_t blocks, const Kernel& kernel, bool /* uses_shared */ = true) {
  const auto shared = std::make_unique<typename Kernel::Shared>();
  HostBlock block(Kernel::kThreads, [&] { kernel(*shared); });
  for (uint32_t index = 0; index < to_checked_int32(blocks); ++index) {
    memset(static_cast<void*>(shared.get()), 0xff, sizeof(*shared));
    block.run(index);
  }
}

}  // namespace pk
