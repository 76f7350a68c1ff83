"""Allocation of the ops' results and scratch."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .torch_internals import allocate_strided, get_use_count

MIN_POOLED_BYTES = 2 << 20
MAX_POOL_BYTES = 256 << 20


class _Block(NamedTuple):
    storage: torch.UntypedStorage
    address: int
    byte_count: int

    def count_references(self) -> tuple[int, int]:
        """From tensors, and from Python to the storage object itself."""
        return get_use_count(self.storage), sys.getrefcount(self.storage)


class StoragePool:
    """Reuses the storages of large CPU results once nothing else refers to them.

    The system zeroes new memory page by page on first touch, which can take longer than the kernel
    that fills it, and malloc returns large blocks as soon as they are freed. The storages are
    torch's own, so results can be resized, shared and saved like any tensor.
    """

    def __init__(self) -> None:
        self._idle_references = _Block(torch.UntypedStorage(), 0, 0).count_references()
        self.clear()
        os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self._blocks: list[_Block] = []  # least recently used first
        self._lock = threading.Lock()

    def allocate(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, byte_count: int
    ) -> Tensor:
        with self._lock:
            block = self._take_idle_block(byte_count)
            if block is None:
                tensor = allocate_strided(shape, strides, dtype, -1)
                block = _Block(tensor.untyped_storage(), tensor.data_ptr(), byte_count)
            else:
                tensor = allocate_strided((0,), (1,), dtype, -1)
                tensor.set_(block.storage, 0, shape, strides)
            self._blocks.append(block)
            while sum(block.byte_count for block in self._blocks) > MAX_POOL_BYTES:
                del self._blocks[0]
        return tensor

    def _take_idle_block(self, byte_count: int) -> _Block | None:
        # The most recent is the likeliest to be in the processor's cache.
        for index in reversed(range(len(self._blocks))):
            block = self._blocks[index]
            if block.byte_count == byte_count and block.count_references() == self._idle_references:
                del self._blocks[index]
                # Its last user may have resized it, shared it, or fixed its size for NumPy.
                storage = block.storage
                unchanged = (storage.data_ptr(), storage.nbytes()) == (block.address, byte_count)
                if unchanged and storage.resizable() and not storage.is_shared():
                    return block
        return None


pool = StoragePool()


def make_allocator(template: Tensor) -> Callable[[], Tensor]:
    """Return a function that allocates uninitialised tensors like the dense `template`."""
    layout = tuple(template.shape), template.stride(), template.dtype
    if template.is_cpu and MIN_POOLED_BYTES <= template.nbytes <= MAX_POOL_BYTES:
        return functools.partial(pool.allocate, *layout, template.nbytes)
    return functools.partial(allocate_strided, *layout, template.get_device())


def allocate_scratch(byte_count: int, device_index: int) -> Tensor:
    """Bytes from torch's allocator, so that streams and graph capture manage their lifetime."""
    return allocate_strided((byte_count,), (1,), torch.uint8, device_index)
