"""Direct calls of the torch ops, recorded from public ones, since their schemas are private."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .harness import differentiate


class TorchOpCalls(TorchDispatchMode):
    """Records the calls of the library's torch ops, whose schemas are private."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "pose_kernels":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def record_torch_op_calls(problem):
    with TorchOpCalls() as recorder:
        differentiate(problem)
    assert len(recorder.calls) == 2
    return recorder.calls


def detach_all(arguments):
    return tree_map_only(torch.Tensor, torch.detach, arguments)
