"""Calls into the CUDA extension."""

import functools
from collections.abc import Callable

from torch import Tensor

from .availability import load_cuda_extension
from .memory import allocate_scratch
from .torch_internals import make_stream_getter


def bind_launcher(name: str, like: Tensor) -> Callable[..., None]:
    """Return a launcher of csrc/common/gpu_call.h, bound to the device of `like`. It runs on the
    stream that is current there at each call."""
    launcher, index = getattr(load_cuda_extension(), name), like.get_device()
    return functools.partial(launcher, index, make_stream_getter(index), allocate_scratch)
