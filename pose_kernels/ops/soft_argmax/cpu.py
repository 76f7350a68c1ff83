"""soft_argmax on the C++ kernels in csrc/soft_argmax."""

import torch

import pose_kernels._cpu as _cpu

from ..kernel import Kernel
from .op import BackwardInputs, Inputs


def plan_forward(inputs: Inputs) -> Kernel:
    return lambda inputs, result, summary: _cpu.soft_argmax_forward(
        torch.get_num_threads(), inputs, result, summary
    )


def plan_backward(call: BackwardInputs) -> Kernel:
    return lambda call, grad_logits: _cpu.soft_argmax_backward(
        torch.get_num_threads(), call.inputs, call.summary, call.grad, grad_logits
    )
