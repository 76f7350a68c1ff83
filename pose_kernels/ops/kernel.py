"""What a back end's `plan_forward` and `plan_backward` return, and helpers to build it."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

# Called with inputs of the signature that it was planned for, and then each output, which it fills.
type Kernel = Callable[..., object]


def fill_zeros(inputs: tuple, *outputs: Tensor | None) -> None:
    """The kernel of a call with an empty input or output."""
    for output in outputs:
        if output is not None:
            output.zero_()


def require_contiguous(kernel: Kernel, inputs: tuple, names: Collection[str]) -> Kernel:
    """Return `kernel`, preceded by a copy of each field in `names` that is not contiguous."""
    if _make_contiguous(inputs, names) is inputs:
        return kernel
    return lambda inputs, *outputs: kernel(_make_contiguous(inputs, names), *outputs)


def _make_contiguous(inputs: Any, names: Collection[str]) -> Any:
    changes = {}
    for name, value in zip(inputs._fields, inputs, strict=True):
        if name == "inputs":  # a backward op's last field
            converted = _make_contiguous(value, names)
        else:
            converted = value.contiguous() if name in names and value is not None else value
        if converted is not value:
            changes[name] = converted
    return inputs._replace(**changes) if changes else inputs
