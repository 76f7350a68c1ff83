"""Python numbers that torch.compile treats as dynamic.

A `float` argument of a torch op is compiled in as a constant, so each new value would recompile.
Multiplied into a tensor it stays an input of the graph.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .torch_internals import assert_async


def is_dynamic_number(value: Any) -> bool:
    if not is_dynamo_compiling() or not isinstance(value, int | float):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value)


def to_positive_tensor(name: str, value: Any, like: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` as a scalar on the device of `like`. It is checked there, with no wait."""
    tensor = like.new_ones((), dtype=dtype) * value
    assert_async((tensor > 0) & (tensor < math.inf), f"{name} must be positive and finite")
    return tensor
