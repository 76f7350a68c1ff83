#include "common/cpu_kernels.h"

namespace pk::PK_ISA {

// Constant, so that loading the module runs no code of an instruction set that the machine lacks.
extern constexpr CpuKernels kKernels = {
    graph_conv_forward,  graph_conv_backward,  unproject_forward, unproject_backward,
    soft_argmax_forward, soft_argmax_backward, render_heatmaps,   render_heatmaps_backward,
};

}  // namespace pk::PK_ISA
