"""unproject on the C++ kernels in csrc/unproject."""

import torch

import pose_kernels._cpu as _cpu

from ..kernel import Kernel
from .op_inputs import BackwardInputs, Inputs


def plan_forward(inputs: Inputs) -> Kernel:
    return lambda inputs, volume: _cpu.unproject_forward(torch.get_num_threads(), inputs, volume)


def plan_backward(call: BackwardInputs) -> Kernel:
    return lambda call, *gradients: _cpu.unproject_backward(
        torch.get_num_threads(), call.inputs, call.grad, *gradients
    )
