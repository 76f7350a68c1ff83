// The few GPU primitives that the CUDA kernels use. nvcc gets the real ones. Any other compiler
// gets simt_on_host.h, which runs the same kernels over the same launch grids on the CPU.
//
// A kernel is a struct of arguments with kThreads, kMinBlocks (resident at once, which caps its
// registers), a type Shared, and `PK_DEVICE void operator()(Shared&) const`.
#pragma once

#include <stdexcept>
#include <string>

#include "common/gpu_call.h"
#include "common/tensor.h"

namespace pk {

constexpr int kWarp = 32;
// Of the device code being compiled; 0 in host code.
#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kArchitecture = 0;
#endif

// N elements moved as one access.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T lane[N];
};

// Offsets into tensors are 64-bit. Counts of blocks, and sizes within one map or plane, are not.
inline uint32_t to_checked_int32(int64_t count) {
  if (count > INT32_MAX)
    throw std::length_error("a size exceeds 2^31 - 1, the CUDA kernels' limit");
  return count;
}

// Division of numbers below 2^31 by a multiplication and a shift.
struct Divisor {
  uint32_t value, multiplier, shift;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(to_checked_int32(divisor)), shift(0) {
    while ((int64_t{1} << shift) < divisor) ++shift;
    multiplier = (((uint64_t{1} << shift) - value) << 32) / value + 1;
  }
  PK_INLINE uint32_t quotient(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * multiplier >> 32) + n) >> shift;
  }
  // Splits a flat index: returns n % value and leaves n / value in n.
  PK_INLINE uint32_t split_index(uint32_t& n) const {
    const uint32_t before = n;
    n = quotient(n);
    return before - n * value;
  }
};

}  // namespace pk

#ifdef __CUDACC__
#include "common/simt_on_device.cuh"
#else
#include "common/simt_on_host.h"
#endif

namespace pk {

PK_DEVICE uint32_t lane_index() { return static_cast<uint32_t>(thread_index()) % kWarp; }
PK_DEVICE uint32_t warp_index() { return static_cast<uint32_t>(thread_index()) / kWarp; }

}  // namespace pk
