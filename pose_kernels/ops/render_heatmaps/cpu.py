"""render_heatmaps on the C++ kernels in csrc/render_heatmaps."""

import torch
from torch import Tensor

import pose_kernels._cpu as _cpu

from ..kernel import Kernel
from .op import BackwardInputs, Inputs


def plan_forward(inputs: Inputs) -> Kernel:
    return lambda inputs, heatmaps: _cpu.render_heatmaps(
        torch.get_num_threads(), inputs.keypoints, inputs.sigmas, inputs.sigma, heatmaps
    )


def plan_backward(call: BackwardInputs) -> Kernel:
    def run(call: BackwardInputs, grad_keypoints: Tensor, grad_sigmas: Tensor) -> None:
        keypoints, sigmas, sigma, _ = call.inputs
        _cpu.render_heatmaps_backward(
            torch.get_num_threads(),
            keypoints,
            sigmas,
            sigma,
            call.grad,
            grad_keypoints,
            grad_sigmas,
        )

    return run
