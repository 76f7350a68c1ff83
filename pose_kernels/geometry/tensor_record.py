"""The base class of Cameras, VoxelGrid and CategoryGraph: pytrees of tensors with `.to()`.

The only user of torch's private `_pytree` module in this package.
"""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_MAX_FILLED_LENGTH = 8  # the length of the longest distortion vector


def as_geometry_tensor(value: Any, like: Tensor | None = None) -> Tensor:
    """Convert `value` to a tensor of at least float32, or to the dtype and device of `like`."""
    if like is not None and isinstance(value, int | float):
        return like.new_full((), value)
    if like is not None and is_number_sequence(value):
        # Filled on the device: a host-to-device copy would synchronize and break graph capture.
        return torch.stack([like.new_full((), number) for number in value])
    if isinstance(value, tuple | list) and value and isinstance(value[0], Tensor):
        value = torch.stack(list(value))
    if not isinstance(value, Tensor):
        value = torch.from_numpy(np.array(value))
    if like is not None:
        return value.to(like)
    return value.to(torch.promote_types(value.dtype, torch.float32))


def is_number_sequence(value: Any) -> bool:
    """Whether `value` is a short list or tuple of Python numbers."""
    is_short = isinstance(value, tuple | list) and 0 < len(value) <= _MAX_FILLED_LENGTH
    return is_short and all(isinstance(item, int | float) for item in value)


def check_shape(name: str, tensor: Tensor, *allowed: tuple[int, ...]) -> None:
    """Raise unless `tensor` has one of the allowed shapes."""
    shape = tensor.shape
    for candidate in allowed:
        # Ranks first: comparing sizes across ranks specializes a dynamic batch in torch.export.
        if len(shape) == len(candidate) and shape == candidate:
            return
    expected = " or ".join(dict.fromkeys(str(tuple(candidate)) for candidate in allowed))
    raise ValueError(f"{name} must have shape {expected}, got {tuple(shape)}")


class TensorRecord:
    """A pytree whose leaves are the attributes in `_tensors`; those in `_constants` are static."""

    _tensors: ClassVar[tuple[str, ...]]
    _constants: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        pytree.register_pytree_node(
            cls,
            cls._flatten,
            cls._unflatten,
            serialized_type_name=f"pose_kernels.{cls.__name__}",
            flatten_with_keys_fn=cls._flatten_with_keys,
        )
        # They are plain data, so torch.load and torch.export.load can use weights_only.
        torch.serialization.add_safe_globals([cls])

    def _flatten(self) -> tuple[list[Tensor], list]:
        # Fields that are None are not leaves, so that tree_map receives only tensors.
        names = [name for name in self._tensors if getattr(self, name) is not None]
        constants = [list(getattr(self, name)) for name in self._constants]
        return [getattr(self, name) for name in names], [names, constants]

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Tensor]], list]:
        _, context = self._flatten()
        names, _ = context
        return [(pytree.GetAttrKey(name), getattr(self, name)) for name in names], context

    @classmethod
    def _unflatten(cls, leaves: Iterable[Any], context: list) -> Self:
        """Rebuild without the constructor's checks: tracers pass proxies as leaves."""
        names, constants = context
        fields = dict(zip(names, leaves, strict=True))
        record = object.__new__(cls)
        for name in cls._tensors:
            setattr(record, name, fields.get(name))
        for name, constant in zip(cls._constants, constants, strict=True):
            setattr(record, name, tuple(constant))
        return record

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Like `Tensor.to`, but floating-point fields keep at least float32, and indices stay."""
        target = getattr(self, self._tensors[0]).new_empty(0).to(*args, **kwargs)
        device, dtype = target.device, torch.promote_types(target.dtype, torch.float32)
        non_blocking = kwargs.get("non_blocking", False)
        return map_tensors(
            lambda x: x.to(device, dtype if x.is_floating_point() else x.dtype, non_blocking), self
        )

    def pin_memory(self) -> Self:
        """Return a copy in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        # A broadcast tensor cannot be pinned: its elements overlap.
        return map_tensors(lambda leaf: leaf.contiguous().pin_memory(), self)

    @property
    def device(self) -> torch.device:
        return getattr(self, self._tensors[0]).device

    @property
    def dtype(self) -> torch.dtype:
        return getattr(self, self._tensors[0]).dtype


def map_tensors[Record: TensorRecord](function: Callable[..., Tensor], *records: Record) -> Record:
    """Apply `function` to the corresponding tensors of `records`, which have the same fields."""
    leaves, contexts = zip(*[record._flatten() for record in records], strict=True)
    return records[0]._unflatten([function(*x) for x in zip(*leaves, strict=True)], contexts[0])
