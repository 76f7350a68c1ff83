"""graph_conv on the C++ kernels in csrc/graph_conv."""

import torch

import pose_kernels._cpu as _cpu

from ..kernel import Kernel
from .op import BackwardInputs, Inputs


def plan_forward(inputs: Inputs) -> Kernel:
    return lambda inputs, y, products=None: _cpu.graph_conv_forward(
        torch.get_num_threads(), inputs, y, products
    )


def plan_backward(call: BackwardInputs) -> Kernel:
    return lambda call, *gradients: _cpu.graph_conv_backward(
        torch.get_num_threads(), call.inputs, call.y, call.products, call.grad, gradients
    )
