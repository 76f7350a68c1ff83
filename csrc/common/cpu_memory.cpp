#include "common/cpu_memory.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <new>
#include <vector>

#include "common/tensor.h"

namespace pk {
namespace {

constexpr size_t kMaxBlocks = 16, kMaxBytes = 256 << 20;

// Not from malloc: the advice would stay on its heap after the block is freed, and any small
// allocation there would then take a whole huge page.
char* map_huge_pages(size_t bytes) {
  const size_t page = getpagesize(), length = ceil_div(bytes, page) * page;
  void* mapped = mmap(nullptr, length + kLargeBlock, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const size_t before = -reinterpret_cast<uintptr_t>(mapped) % kLargeBlock;
  char* block = static_cast<char*>(mapped) + before;
  if (before > 0) munmap(mapped, before);
  munmap(block + length, kLargeBlock - before);
  madvise(block, length, MADV_HUGEPAGE);
  return block;
}

struct IdleBlock {
  char* block;
  size_t bytes;
};

struct Pool {
  Pool() { idle.reserve(kMaxBlocks + 1); }

  void drop_oldest() {
    munmap(idle.front().block, idle.front().bytes);
    bytes -= idle.front().bytes;
    idle.erase(idle.begin());
  }

  std::mutex lock;
  std::vector<IdleBlock> idle;  // the most recently freed last
  size_t bytes = 0;
};

// Never destroyed, since other threads may still run kernels at exit.
Pool& pool = *new Pool;
[[maybe_unused]] const int kForkSafe = pthread_atfork(
    [] { pool.lock.lock(); }, [] { pool.lock.unlock(); }, [] { pool.lock.unlock(); });

PooledBuffer take_idle_block(size_t bytes) {
  const std::lock_guard guard(pool.lock);
  // The most recently freed is the likeliest to be in the cache still.
  const auto found = std::find_if(pool.idle.rbegin(), pool.idle.rend(), [&](IdleBlock idle) {
    return bytes <= idle.bytes && idle.bytes <= bytes + bytes / 4;
  });
  if (found == pool.idle.rend()) return {};
  PooledBuffer memory(found->block, {found->bytes});
  pool.bytes -= found->bytes;
  pool.idle.erase(std::next(found).base());
  return memory;
}

}  // namespace

PooledBuffer allocate_pooled(size_t bytes) {
  void* block = nullptr;
  if (bytes < kLargeBlock) {
    block = std::malloc(bytes);
  } else if (PooledBuffer memory = take_idle_block(bytes)) {
    return memory;
  } else {
    block = map_huge_pages(bytes);
  }
  if (!block) throw std::bad_alloc();
  return {static_cast<char*>(block), {bytes}};
}

void PooledDeleter::operator()(char* block) const {
  if (bytes < kLargeBlock) return std::free(block);
  if (bytes > kMaxBytes) return void(munmap(block, bytes));
  const std::lock_guard guard(pool.lock);
  pool.idle.push_back({block, bytes});
  pool.bytes += bytes;
  while (pool.idle.size() > kMaxBlocks || pool.bytes > kMaxBytes) pool.drop_oldest();
}

void release_memory() {
  const std::lock_guard guard(pool.lock);
  while (!pool.idle.empty()) pool.drop_oldest();
}

}  // namespace pk
