"""Op benchmarks: one implementation on one workload, which gives one row of the results."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

import pose_kernels as pk
from bench.ops.baselines import Function
from bench.ops.cases import CASES
from bench.ops.op_case import OpCase
from bench.results import CACHED_TABLE, KERNELS_COMPILED, Row

# "tf32" is float32 with TF32 matrix products enabled.
DTYPES = {
    "float32": torch.float32,
    "tf32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float64": torch.float64,
}
# Relative to the result's norm. Loose, since the baselines round often; tests/ops is strict.
TOLERANCES = {torch.float64: 5e-3, torch.float32: 5e-3, torch.bfloat16: 0.03, torch.float16: 0.03}
# These formulations only avoid overheads of the CPU's libraries.
_CPU_ONLY_BASELINES = ("products", "convolution")
Kind = Literal["kernel", "eager", "compiled"]


@contextlib.contextmanager
def use_torch_settings(backend: str, precision: str, grad_enabled: bool) -> Iterator[None]:
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    with (
        pk.use_backend(backend.partition("+")[0]),
        torch.set_grad_enabled(grad_enabled),
        # A forced back end disables autograd's threads, but by default users pay for waking them.
        torch.autograd.set_multithreading_enabled(True),
    ):
        yield


def assert_near(name: str, result: Tensor, expected: Tensor, tolerance: float) -> None:
    assert result.shape == expected.shape
    error, max_error = float((result - expected).norm()), tolerance * float(expected.norm())
    assert error <= max_error, f"{name} has error norm {error:.3g}, above {max_error:.3g}"


@dataclass(frozen=True)
class Workload:
    case: OpCase
    size_index: int  # among the cases of the same op; "rank" in the results
    precision: str
    backward: bool
    device: torch.device
    tiny: bool

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def labels(self) -> Row:
        labels = {"op": self.case.op, "size": self.case.size, "rank": self.size_index}
        direction = "training" if self.backward else "forward"
        return labels | {"precision": self.precision, "direction": direction}

    def make_inputs(self, seed: int = 0) -> list[Tensor]:
        torch.manual_seed(seed)
        inputs = self.case.make_inputs(self.device, self.dtype)
        return [x.requires_grad_(self.backward) for x in inputs]


@dataclass(frozen=True)
class OpBenchmark:
    workload: Workload
    kind: Kind
    name: str  # a back end, or a baseline's formulation
    override: Function | None = None  # replaces the function that `kind` and `name` select

    @property
    def labels(self) -> Row:
        return self.workload.labels | {"kind": self.kind, "name": self.name}

    @functools.cached_property
    def function(self) -> Function:
        case, device = self.workload.case, self.workload.device
        if self.override:
            return self.override
        if self.kind == "kernel":
            function = case.make_kernel_function(device)
        else:
            function = case.make_baseline(self.name, device, self.workload.dtype)
        if self.kind != "compiled" and self.name != KERNELS_COMPILED:
            return function
        backend = "eager" if self.workload.tiny else "inductor"
        return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)

    def apply_settings(self) -> contextlib.AbstractContextManager:
        backend = self.name if self.kind == "kernel" else "reference"
        return use_torch_settings(backend, self.workload.precision, self.workload.backward)

    def warm_up(self) -> None:
        """Run one step, which triggers any compilation."""
        self.compute_results(self.workload.make_inputs())

    def make_output_gradient(self, inputs: Sequence[Tensor]) -> Tensor | None:
        """Return the same values for every implementation, in the layout of this one's output."""
        if not self.workload.backward:
            return None
        output = self.function(*inputs)
        generator = torch.Generator(output.device).manual_seed(0)
        values = torch.randn(output.shape, generator=generator, device=output.device)
        return torch.empty_like(output).copy_(values)

    def run_step(self, inputs: Sequence[Tensor], gradient: Tensor | None) -> tuple[Tensor, ...]:
        """Run the timed step. Return the output and, given `gradient`, the inputs' gradients."""
        output = self.function(*inputs)
        if gradient is None:
            return (output,)
        return output.detach(), *torch.autograd.grad(output, inputs, gradient)

    def compute_results(self, inputs: Sequence[Tensor], mask: Tensor | None = None) -> list[Tensor]:
        """Return a step's results in float32, with the output gradient zeroed where `mask` is."""
        with self.apply_settings():
            gradient = self.make_output_gradient(inputs)
            if gradient is not None and mask is not None:
                gradient.masked_fill_(mask, 0)
            return [result.float() for result in self.run_step(inputs, gradient)]

    def assert_matches(self, oracle: "OpBenchmark", inputs: Sequence[Tensor], upcast: bool) -> None:
        """Compare output and gradients with `oracle`, which gets float32 inputs if `upcast`."""
        backward = self.workload.backward
        copies = [x.detach().float().requires_grad_(backward) if upcast else x for x in inputs]
        actual, expected = self.compute_results(inputs), oracle.compute_results(copies)
        assert [x.shape for x in actual] == [x.shape for x in expected]
        # Rounding can flip a ReLU. Its output stays near zero and is compared; its gradient jumps.
        flipped = (actual[0] == 0) != (expected[0] == 0)
        if backward and flipped.any():
            actual = self.compute_results(inputs, flipped)
            expected = oracle.compute_results(copies, flipped)
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_near(f"result {index}", *pair, TOLERANCES[self.workload.dtype])

    def assert_matches_reference(self, inputs: Sequence[Tensor]) -> None:
        self.assert_matches(OpBenchmark(self.workload, "kernel", "reference"), inputs, upcast=True)


def _list_implementations(workload: Workload, backends: Sequence[str]) -> Iterator[OpBenchmark]:
    for backend in backends:
        if (workload.case.op, backend) != ("graph_conv", "cuda"):
            yield OpBenchmark(workload, "kernel", backend)
    for name in workload.case.formulations:
        if name in _CPU_ONLY_BASELINES and workload.device.type != "cpu":
            continue
        # The table is one library call, which no compiler improves, and its backward is slow.
        if name != CACHED_TABLE or not workload.backward:
            yield OpBenchmark(workload, "eager", name)
        if name != CACHED_TABLE:
            yield OpBenchmark(workload, "compiled", name)


def list_op_benchmarks(
    device: torch.device, backends: Sequence[str], precisions: Sequence[str], tiny: bool
) -> list[OpBenchmark]:
    cases = CASES["tiny" if tiny else device.type]
    workloads = [
        Workload(case, [c.op for c in cases[:i]].count(case.op), precision, backward, device, tiny)
        for i, case in enumerate(cases)
        for precision in precisions
        if precision != "tf32" or case.op == "graph_conv"
        for backward in (False, True)
    ]
    return [item for workload in workloads for item in _list_implementations(workload, backends)]
