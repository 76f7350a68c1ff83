// Whether the driver and the card can run this build.
#include "common/simt.h"

namespace pk {

#ifdef __CUDACC__
namespace {
__global__ void probe() {}
}  // namespace

std::optional<std::string> get_unusable_reason(int device) {
  try {
    const driver::DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe));
    return std::nullopt;
  } catch (const std::runtime_error& error) {
    return "built with CUDA " PK_CUDA_TOOLKIT ", which gives: " + std::string(error.what());
  }
}
#else
std::optional<std::string> get_unusable_reason(int) { return std::nullopt; }
#endif

}  // namespace pk
