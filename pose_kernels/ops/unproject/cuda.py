"""unproject on the kernels in csrc/unproject/cuda_*.cu."""

from ..availability import load_cuda_extension
from ..cuda_launch import bind_launcher
from ..kernel import Kernel
from .gpu_sums import add_repeatable_sums
from .op_inputs import BackwardInputs, Inputs, NeededGradients


def plan_forward(inputs: Inputs) -> Kernel:
    return bind_launcher("unproject_forward", inputs.heatmaps)


def plan_backward(call: BackwardInputs) -> Kernel:
    needs_weights = NeededGradients(*call.needs_grad).view_weights
    part_counts = load_cuda_extension().count_unproject_parts(call.inputs, needs_weights)
    return add_repeatable_sums(bind_launcher("unproject_backward", call.grad), *part_counts)
