"""render_heatmaps on the kernels in csrc/render_heatmaps/cuda.cu."""

from torch import Tensor

from ..cuda_launch import bind_launcher
from ..kernel import Kernel
from .op import BackwardInputs, Inputs


def plan_forward(inputs: Inputs) -> Kernel:
    launch = bind_launcher("render_heatmaps", inputs.keypoints)
    return lambda inputs, heatmaps: launch(inputs.keypoints, inputs.sigmas, inputs.sigma, heatmaps)


def plan_backward(call: BackwardInputs) -> Kernel:
    launch = bind_launcher("render_heatmaps_backward", call.grad)

    def run(call: BackwardInputs, grad_keypoints: Tensor, grad_sigmas: Tensor) -> None:
        keypoints, sigmas, sigma, _ = call.inputs
        launch(keypoints, sigmas, sigma, call.grad, grad_keypoints, grad_sigmas)

    return run
