// The CPU kernels' entry points. Each instruction set has its own copy, in the namespace PK_ISA.
#pragma once

#include "common/tensor.h"
#include "soft_argmax/softmax_state.h"
#include "unproject/inputs.h"

namespace pk {

// As pose_kernels/ops/graph_conv/op.py checks and passes them. The tables' contents are unchecked.
struct GraphConvInputs {
  Tensor x, weight, node_weight, bias, edge_weight, sender_weight, values, edges, offsets;
  bool relu;
};

// Contiguous tensors to fill, or None where a gradient is not needed.
struct GraphConvGradients {
  Tensor x, weight, node_weight, bias, edge_weight, sender_weight;
};

// `products` is x W_c, (C, B, N, Dout) in the dtype of sums, or None. It is used only with S.
using GraphConvForward = void(int threads, const GraphConvInputs& in, const Tensor& y,
                              const Tensor& products);
using GraphConvBackward = void(int threads, const GraphConvInputs& in, const Tensor& y,
                               const Tensor& products, const Tensor& grad,
                               const GraphConvGradients& out);
using UnprojectForward = void(int threads, const GeneralUnprojectInputs& in, const Tensor& volume);
// The outputs have no gaps between their elements, and are None where they are not needed.
using UnprojectBackward = void(int threads, const GeneralUnprojectInputs& in, const Tensor& grad,
                               const Tensor& grad_heatmaps, const Tensor& grad_weights,
                               const Tensor& grad_points, const Tensor& grad_projection);
using SoftArgmaxForward = void(int threads, const SoftArgmaxInputs& in, const Tensor& result,
                               const Tensor& summary);
using SoftArgmaxBackward = void(int threads, const SoftArgmaxInputs& in, const Tensor& summary,
                                const Tensor& grad, const Tensor& grad_logits);
// `sigmas` is (B, V, N) or (B, V, N, C) in the dtype of sums, or None where `sigma` applies to all.
using RenderHeatmaps = void(int threads, const Tensor& keypoints, const Tensor& sigmas,
                            double sigma, const Tensor& heatmaps);
// `grad_sigmas` is always (B, V, N, C).
using RenderHeatmapsBackward = void(int threads, const Tensor& keypoints, const Tensor& sigmas,
                                    double sigma, const Tensor& grad, const Tensor& grad_keypoints,
                                    const Tensor& grad_sigmas);

struct CpuKernels {
  GraphConvForward* graph_conv_forward;
  GraphConvBackward* graph_conv_backward;
  UnprojectForward* unproject_forward;
  UnprojectBackward* unproject_backward;
  SoftArgmaxForward* soft_argmax_forward;
  SoftArgmaxBackward* soft_argmax_backward;
  RenderHeatmaps* render_heatmaps;
  RenderHeatmapsBackward* render_heatmaps_backward;
};

#ifdef PK_ISA
namespace PK_ISA {
GraphConvForward graph_conv_forward;
GraphConvBackward graph_conv_backward;
UnprojectForward unproject_forward;
UnprojectBackward unproject_backward;
SoftArgmaxForward soft_argmax_forward;
SoftArgmaxBackward soft_argmax_backward;
RenderHeatmaps render_heatmaps;
RenderHeatmapsBackward render_heatmaps_backward;
}  // namespace PK_ISA
#endif

}  // namespace pk
