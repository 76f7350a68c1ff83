"""soft_argmax on the kernels in csrc/soft_argmax/cuda.cu."""

from torch import Tensor

from ..cuda_launch import bind_launcher
from ..kernel import Kernel, require_contiguous
from .op import BackwardInputs, Inputs


def plan_forward(inputs: Inputs) -> Kernel:
    launch = bind_launcher("soft_argmax_forward", inputs.logits)
    return require_contiguous(launch, inputs, inputs.list_logits_to_copy())


def plan_backward(call: BackwardInputs) -> Kernel:
    launch = bind_launcher("soft_argmax_backward", call.grad)

    def run(call: BackwardInputs, grad_logits: Tensor) -> None:
        launch(call.inputs, call.summary, call.grad, grad_logits)

    return require_contiguous(run, call, call.inputs.list_logits_to_copy())
