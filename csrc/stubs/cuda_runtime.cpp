// A CUDA runtime that forwards launches to the driver and does nothing else. With the stub driver
// (bench/ops/stub_driver.c), the CUDA launchers' host code runs without a GPU.
#include <cuda_runtime_api.h>

#include "common/cuda_driver.h"

namespace {

// The stub driver exports the device's properties as variables, for tests to set.
int read_driver_variable(const char* name) {
  return *reinterpret_cast<const int*>(pk::driver::load_function<>(name));
}

}  // namespace

extern "C" {

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  static const auto launch =
      pk::driver::load_function<const void*, const void*, void**, void**>("cuLaunchKernelEx");
  const pk::driver::LaunchConfig converted = {
      .grid = {config->gridDim.x, 1, 1},
      .block = {config->blockDim.x, 1, 1},
      .shared_bytes = unsigned(config->dynamicSmemBytes),
      .stream = config->stream,
      .attributes = reinterpret_cast<pk::driver::LaunchAttribute*>(config->attrs),
      .attribute_count = config->numAttrs};
  return cudaError_t(launch(&converted, kernel, arguments, nullptr));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->ptxVersion = read_driver_variable("stub_ptx_version");
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 132;  // multiprocessors
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "stub"; }

// What nvcc's generated host code refers to.
void* __cudaRegisterFatBinary() { return nullptr; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaPopCallConfiguration() {}
void __cudaGetKernel() {}
void __cudaLaunchKernel() {}
}
