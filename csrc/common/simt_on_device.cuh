// simt.h on a GPU.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "common/cuda_driver.h"

#define PK_DEVICE __device__ __forceinline__
#define PK_NO_UNROLL _Pragma("unroll 1")
// The first architecture with programmatic dependent launch.
#define PK_OVERLAP_ARCHITECTURE 90

namespace pk {

PK_DEVICE int thread_index() { return threadIdx.x; }
PK_DEVICE uint32_t block_index() { return blockIdx.x; }
PK_DEVICE void sync_block() { __syncthreads(); }
PK_DEVICE void sync_warp() { __syncwarp(); }
PK_DEVICE bool block_any(bool condition) { return __syncthreads_or(condition); }

template <class T>
PK_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

PK_DEVICE int atomic_exchange(int& target, int value) { return atomicExch(&target, value); }
PK_DEVICE int atomic_add(int& target, int value) { return atomicAdd(&target, value); }
PK_DEVICE void atomic_add(int64_t& target, int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(&target), value);
}

// To global memory.
template <class Real>
PK_DEVICE void atomic_add(Pack<Real, 4>& target, const Pack<Real, 4>& value) {
#if __CUDA_ARCH__ >= 900
  if constexpr (std::is_same_v<Real, float>) {
    atomicAdd(reinterpret_cast<float4*>(&target), bit_cast<float4>(value));
  } else
#endif
  {
    PK_UNROLL
    for (int i = 0; i < 4; ++i) atomicAdd(&target.lane[i], value.lane[i]);
  }
}

template <class Kernel>
__global__ __launch_bounds__(Kernel::kThreads,
                             Kernel::kMinBlocks) void run(const __grid_constant__ Kernel kernel) {
#if __CUDA_ARCH__ >= 10 * PK_OVERLAP_ARCHITECTURE
  // These kernels take microseconds, so each is launched while the one before it still runs, and
  // waits here for that one's results.
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  extern __shared__ __align__(16) unsigned char memory[];
  kernel(*reinterpret_cast<typename Kernel::Shared*>(memory));
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

inline int count_multiprocessors(const GpuCall& call) {
  int count;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, call.device));
  return count;
}

// Sets up a kernel on the current device, once, and returns the virtual architecture that its
// code there was compiled for. That is below the device's own where the driver compiled older PTX.
template <class Kernel>
int prepare_kernel(int device) {
  constexpr size_t kShared = sizeof(typename Kernel::Shared);
  static_assert(kShared <= 64 << 10, "exceeds the shared memory of sm_75");
  static std::atomic<int> architectures[driver::kMaxDevices];
  if (architectures[device] == 0) {
    if constexpr (kShared > 48 << 10) {
      check(
          cudaFuncSetAttribute(run<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, kShared));
    }
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, run<Kernel>));
    architectures[device] = attributes.ptxVersion;
  }
  return architectures[device];
}

// Shared memory is taken from the L1 cache, so a launch that leaves it unused can say so.
template <class Kernel>
void launch(const GpuCall& call, int64_t blocks, const Kernel& kernel, bool uses_shared = true) {
  const driver::DeviceGuard guard(call.device);
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      .gridDim = to_checked_int32(blocks),
      .blockDim = Kernel::kThreads,
      .dynamicSmemBytes = uses_shared ? sizeof(typename Kernel::Shared) : 0,
      .stream = static_cast<cudaStream_t>(call.stream),
      .attrs = &overlap,
      // Only code that contains the wait may start before the previous kernel ends.
      .numAttrs = prepare_kernel<Kernel>(call.device) >= PK_OVERLAP_ARCHITECTURE,
  };
  check(cudaLaunchKernelEx(&config, run<Kernel>, kernel));
}

}  // namespace pk
