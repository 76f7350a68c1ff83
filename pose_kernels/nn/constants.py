"""Constant tensors that follow their module's device without being buffers."""

from collections.abc import Callable
from typing import ClassVar, Self

from torch import Tensor, nn


class ModuleWithConstants(nn.Module):
    """Moves the attributes in `constant_names` to the device of the module's parameters.

    Buffers do not suit constants: `AveragedModel` averages them, `half()` rounds them, `to_empty()`
    discards them, and `DistributedDataParallel` broadcasts them at every step.
    """

    constant_names: ClassVar[tuple[str, ...]] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        parameter = next(self.parameters(), None)
        # Constants are not moved to the meta device, since no state dict would restore them.
        if parameter is not None and not parameter.is_meta:
            for name in self.constant_names:
                setattr(self, name, getattr(self, name).to(parameter.device))
        return self
