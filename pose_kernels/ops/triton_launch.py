"""Triton launches: recorded by a plan's first call, and then replayed from C++.

Triton's own launcher binds, specialises and looks up a kernel on every call, which takes longer
than these kernels run. All private Triton APIs are used here.
"""

import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .kernel import Kernel
from .memory import allocate_scratch
from .triton_math import INTERPRETED

# As `maxnreg`, for large kernels. Without it, ptxas spills to raise occupancy.
ALL_REGISTERS = 255
# Values of `Launcher.architecture`, which is 0 in the interpreter.
HOPPER, BLACKWELL = 90, 100
_SCRATCH_ALIGNMENT = 256
# Triton appends two pointers to every kernel's parameters: to global and to profiling scratch.
_HIDDEN_PARAMETERS = 2
_FLOAT_FORMATS = {"fp32": "<f", "fp64": "<d"}


def get_driver() -> Any:
    """Triton's driver. The first call compiles its binding, and raises if that fails."""
    return triton.runtime.driver.active


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def clamp_block_size(block: int, size: int, min_block: int = 1) -> int:
    """The smallest power of two from `min_block` on that covers `size`, but at most `block`."""
    return min(block, max(min_block, 1 << (size - 1).bit_length()))


class _RecordedLaunch(NamedTuple):
    compiled: Any  # Triton unloads a kernel that nothing refers to
    programs: int
    parameters: list[tuple[int, int]]


class Launcher:
    """Launches kernels through Triton on the current device, and records how.

    Args:
        tensors: those that kernels may take besides scratch. They are told apart by identity.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._device_index = tensors[0].get_device()
        # By id: the tensor, the index of its base address among a replay's, and its byte offset.
        self._sources = {id(x): (x, index, 0) for index, x in enumerate(tensors)}
        self._scratch_source, self._scratch_bytes = len(tensors), 0
        self._launches: list[_RecordedLaunch] = []
        self._is_replayable = not INTERPRETED
        self.architecture = 0 if INTERPRETED else get_driver().get_current_target().arch

    def new_scratch(
        self, shape: Sequence[int], dtype: torch.dtype, reuse: Tensor | None = None
    ) -> Tensor:
        """An uninitialised buffer that lasts for the call. Only kernels may touch it.

        It overwrites the start of `reuse`, if that is scratch and large enough.
        """
        byte_count = math.prod(shape) * dtype.itemsize
        _, source, offset = self._sources.get(id(reuse), (None, None, 0))
        if reuse is not None and source == self._scratch_source and reuse.nbytes >= byte_count:
            buffer = reuse.flatten().view(torch.uint8)[:byte_count]
        else:
            buffer, offset = allocate_scratch(byte_count, self._device_index), self._scratch_bytes
            self._scratch_bytes += ceil_div(byte_count, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        scratch = buffer.view(dtype).view(shape)
        self._sources[id(scratch)] = scratch, self._scratch_source, offset
        return scratch

    def slice_rows(self, tensor: Tensor, start: int, end: int) -> Tensor:
        """`tensor[start:end]`, which kernels may then take."""
        _, source, offset = self._sources[id(tensor)]
        rows = tensor[start:end]
        self._sources[id(rows)] = rows, source, offset + start * tensor.stride(0) * tensor.itemsize
        return rows

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        """Grids are flat, because the other axes end at 65535 programs."""
        if programs == 0:
            return
        # Fused multiply-add is explicit, because Triton 3.10 turns it off by default.
        compiled = kernel.run(grid=(programs,), warmup=False, enable_fp_fusion=True, **arguments)
        self._is_replayable &= compiled is not None
        if self._is_replayable:
            kinds = tuple(compiled.src.signature[name] for name in kernel.arg_names)
            values = [arguments[name] for name in kernel.arg_names]
            parameters = [*self._encode(kinds, values), *[(-1, 0)] * _HIDDEN_PARAMETERS]
            self._launches.append(_RecordedLaunch(compiled, programs, parameters))
            self._is_replayable = _has_known_parameters(self._launches[-1])

    def finish_recording(self) -> Callable[[], Kernel] | None:
        """Return a function that builds the replay, if there can be one. It holds no tensor."""
        if not self._is_replayable:
            return None
        allocate: Callable[[], Tensor | None] = type(None)
        if self._scratch_bytes:
            allocate = functools.partial(allocate_scratch, self._scratch_bytes, self._device_index)
        device = get_driver().get_current_device()
        return functools.partial(_build_replay, self._launches, device, allocate)

    def _encode(self, kind: Any, value: Any) -> Iterator[tuple[int, int]]:
        """The source and value of each kernel parameter, as csrc/runtime/launch_plan.h has them."""
        if isinstance(kind, tuple):
            for pair in zip(kind, value, strict=True):
                yield from self._encode(*pair)
        elif kind.startswith("*"):
            _, source, offset = self._sources[id(value)]
            yield source, offset
        elif kind in _FLOAT_FORMATS:
            yield -1, int.from_bytes(struct.pack(_FLOAT_FORMATS[kind], value), "little")
        elif kind != "constexpr":
            yield -1, value % 2**64


def _has_known_parameters(launch: _RecordedLaunch) -> bool:
    """False where instrumentation or a later Triton adds parameters that its launcher must fill."""
    metadata, ptx = launch.compiled.metadata, launch.compiled.asm["ptx"]
    start = ptx.index(".entry")
    count = ptx.count(".param ", start, ptx.index(")", start))
    needs_scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    return count == len(launch.parameters) and not needs_scratch


def _build_replay(
    launches: list[_RecordedLaunch], device: int, allocate: Callable[[], Tensor | None]
) -> Kernel:
    from pose_kernels._runtime import Launch, LaunchPlan

    descriptions = [
        Launch(
            function=compiled.function,
            programs=programs,
            threads=32 * compiled.metadata.num_warps,
            shared_bytes=compiled.metadata.shared,
            overlaps_previous=compiled.metadata.launch_pdl,
            parameters=parameters,
        )
        for compiled, programs, parameters in launches
    ]
    replay = LaunchPlan(device, descriptions).replay
    get_stream = get_driver().get_current_stream
    return lambda *arguments: replay(get_stream(device), (arguments, allocate()))


def _detach_tensors(value: Any, found: list[Tensor]) -> Any:
    """Give each tensor in nested tuples an identity of its own, and append it to `found`."""
    if isinstance(value, Tensor):
        found.append(value.detach())
        return found[-1]
    if isinstance(value, tuple):
        items = [_detach_tensors(item, found) for item in value]
        return getattr(value, "_make", tuple)(items)
    return value


def record_launches(function: Callable[..., None]) -> Kernel:
    """Return a kernel that runs `function(launcher, *arguments)` once, and then replays it.

    Every call must have the first one's signature. The function may read the arguments' metadata
    and call the launcher, but no torch op, which a replay would skip. The launches run on the
    device of the first tensor.
    """
    build_replay: Callable[[], Kernel] | None = None
    replay: Kernel | None = None

    def run(*arguments: Any) -> None:
        nonlocal build_replay, replay
        if replay is None and build_replay is not None:
            replay = build_replay()  # only now, since many plans serve a single call
        if replay is not None:
            replay(*arguments)
            return
        tensors: list[Tensor] = []
        detached = _detach_tensors(arguments, tensors)
        with torch.cuda.device(tensors[0].get_device()):
            launcher = Launcher(tensors)
            function(launcher, *detached)
            build_replay = launcher.finish_recording()

    return run
