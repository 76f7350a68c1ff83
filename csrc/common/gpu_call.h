// What the CUDA kernels' launchers get from torch, and the launchers that cuda_module.cpp binds.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "common/tensor.h"
#include "soft_argmax/softmax_state.h"
#include "unproject/inputs.h"

namespace pk {

struct GpuCall {
  int device;
  void* stream;
  // From torch's allocator, so that streams and graph capture own it. It lasts for the call.
  std::function<void*(int64_t bytes)> allocate;
  int tile;  // 0, or for tuning a tile size in place of the launcher's own choice
};

// Why the kernels cannot run on `device`, if they cannot.
std::optional<std::string> get_unusable_reason(int device);

// `sigmas` is (B, V, N) or (B, V, N, C) in the dtype of sums, or None where `sigma` applies to all.
void render_heatmaps(const GpuCall& call, const Tensor& keypoints, const Tensor& sigmas,
                     const double& sigma, const Tensor& heatmaps);
// Both outputs are contiguous, and `grad_sigmas` is always (B, V, N, C).
void render_heatmaps_backward(const GpuCall& call, const Tensor& keypoints, const Tensor& sigmas,
                              const double& sigma, const Tensor& grad, const Tensor& grad_keypoints,
                              const Tensor& grad_sigmas);

// Logits and their gradient are both contiguous, or both channels-last.
void soft_argmax_forward(const GpuCall& call, const SoftArgmaxInputs& in, const Tensor& result,
                         const Tensor& summary);
void soft_argmax_backward(const GpuCall& call, const SoftArgmaxInputs& in, const Tensor& summary,
                          const Tensor& grad, const Tensor& grad_logits);

void unproject_forward(const GpuCall& call, const GeneralUnprojectInputs& in, const Tensor& output);

// Each output may be absent. gpu_sums.py describes the parts. With fixed_scale, float64 (scale, 1 /
// scale), the heatmaps' gradient is summed in fixed point and so repeats exactly.
void unproject_backward(const GpuCall& call, const GeneralUnprojectInputs& in, const Tensor& grad,
                        const Tensor& fixed_scale, const Tensor& grad_heatmaps,
                        const Tensor& weight_parts, const Tensor& point_parts,
                        const Tensor& projection_parts);
// The chunks of channels in a backward pass with geometry gradients, and the tiles per grid.
std::pair<int64_t, int64_t> count_unproject_parts(const GeneralUnprojectInputs& in,
                                                  bool needs_weights);

}  // namespace pk
