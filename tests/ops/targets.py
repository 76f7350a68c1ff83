"""Where an op can run: each back end, on each instruction set or device that this machine has.

A back end that is missing fails its tests. Leave one out on purpose with `-m "not cuda"`.
"""

from dataclasses import dataclass

import pytest
import torch

try:
    from pose_kernels import _cpu

    INSTRUCTION_SETS = list(_cpu.instruction_sets())
except ImportError:
    INSTRUCTION_SETS = [None]

_HEATMAP_OPS = ("soft_argmax_2d", "render_heatmaps")
OPS = ("graph_conv", "unproject", "soft_argmax", *_HEATMAP_OPS)


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"
    instruction_set: str | None = None

    @property
    def id(self):
        location = "gpu" if self.on_gpu else "emulated" if self.emulated else self.instruction_set
        return f"{self.backend}-{location}" if location else self.backend

    @property
    def on_gpu(self):
        return self.device == "cuda"

    @property
    def is_kernel(self):
        return self.backend != "reference"

    @property
    def emulated(self):
        """A GPU kernel on the CPU, which is slow."""
        return self.backend in ("triton", "cuda") and not self.on_gpu

    @property
    def examples(self):
        """How many random shapes to try: Triton interprets or compiles each one anew."""
        return 25 if self.backend != "triton" else 3 if self.on_gpu else 6

    @property
    def marks(self):
        return [getattr(pytest.mark, self.backend), *[pytest.mark.gpu] * self.on_gpu]

    def serves(self, op):
        return (op, self.backend) != ("graph_conv", "cuda")


_GPU_OR_CPU = "cuda" if torch.cuda.is_available() else "cpu"
TARGETS = [
    *(Target("reference", device) for device in sorted({"cpu", _GPU_OR_CPU})),
    *(Target("cpu", instruction_set=name) for name in INSTRUCTION_SETS),
    Target("triton", _GPU_OR_CPU),
    Target("cuda", _GPU_OR_CPU),
]


def each_target(op, where=lambda target: True, exhaustive=lambda target: False):
    """Run a test on each `target` that serves one op. `exhaustive` selects those to mark so."""
    cases = [
        pytest.param(t, id=t.id, marks=[*t.marks, *[pytest.mark.exhaustive] * exhaustive(t)])
        for t in TARGETS
        if t.serves(op) and where(t)
    ]
    return pytest.mark.parametrize("target", cases, indirect=True)


def each_op_and_target(where=lambda target: True, ops=OPS, always=False):
    """Run a test for each `op`, on each `target` that serves it.

    Unless `always`, emulating one of `_HEATMAP_OPS` is exhaustive: CI has no time for all of them.
    """

    def get_marks(op, target):
        is_exhaustive = target.emulated and op in _HEATMAP_OPS and not always
        return [*target.marks, *[pytest.mark.exhaustive] * is_exhaustive]

    cases = [
        pytest.param(op, t, id=f"{op}-{t.id}", marks=get_marks(op, t))
        for op in ops
        for t in TARGETS
        if t.serves(op) and where(t)
    ]
    return pytest.mark.parametrize(("op", "target"), cases, indirect=["target"])


def is_kernel(target):
    return target.is_kernel


def is_native_kernel(target):
    return target.is_kernel and not target.emulated


def is_gpu_kernel(target):
    return target.is_kernel and target.on_gpu


def is_default_kernel(target):
    """One CPU instruction set is enough for what happens in Python, or takes long."""
    return target.is_kernel and target.instruction_set in (None, INSTRUCTION_SETS[0])


def is_interpreted(target):
    return target.backend == "triton" and target.emulated


def is_reference(target):
    return not target.is_kernel
