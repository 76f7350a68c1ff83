// Memory for the CPU kernels' scratch.
//
// The system zeroes fresh memory page by page as it is first touched, which can take longer than
// the kernel that fills it, and malloc releases large blocks as soon as they are freed. So the
// last few large blocks are kept here for the next call.
#pragma once

#include <cstddef>
#include <memory>

namespace pk {

// Blocks from this size on are pooled. It is a huge page.
constexpr size_t kLargeBlock = 2 << 20;

struct PooledDeleter {
  size_t bytes;

  void operator()(char* block) const;
};
using PooledBuffer = std::unique_ptr<char, PooledDeleter>;

// Uninitialised. A large one starts on a huge page.
PooledBuffer allocate_pooled(size_t bytes);

// Returns the pooled blocks to the system.
void release_memory();

}  // namespace pk
