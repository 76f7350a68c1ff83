"""Checks of tensor values that neither synchronize a GPU nor break tracing.

The only user of `torch._assert_async` and `torch._C` in this package.
"""

import torch
from torch import Tensor


def raise_if_any(is_invalid: Tensor, message: str) -> None:
    """Raise `ValueError(message)` if any element of the boolean `is_invalid` is set.

    Where the values are not on the host, as on a GPU or in a traced graph, the check becomes an
    asynchronous assertion. Meta and fake tensors have no values, and pass.
    """
    if torch._C._are_functorch_transforms_active():
        # vmap can neither branch on a tensor nor batch an assertion, so check all samples at once.
        if torch.compiler.is_compiling():
            return
        is_invalid = torch.func.debug_unwrap(is_invalid)
    if _is_on_host(is_invalid):
        if is_invalid.any():
            raise ValueError(message)
    elif not torch.jit.is_tracing():
        torch._assert_async(~is_invalid.any(), message)


def _is_on_host(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    # make_fx and fake tensors report the CPU too, from a dispatch mode and a subclass.
    return tensor.is_cpu and type(tensor) is Tensor and not torch._C._len_torch_dispatch_stack()
