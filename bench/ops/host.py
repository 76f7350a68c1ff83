"""Times each op's Python and launch cost against stub drivers, with no GPU.

The inputs are small, since the host's work does not depend on their size. A real driver adds a few
microseconds for each launch.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import pose_kernels as pk
from bench import measure, tables
from bench.ops import stub_gpu
from bench.ops.graph_conv_cases import GraphConvCase
from bench.ops.op_case import OpCase
from bench.ops.render_heatmaps_cases import RenderHeatmapsCase
from bench.ops.soft_argmax_cases import SoftArgmax2dCase, SoftArgmaxCase
from bench.ops.unproject_cases import UnprojectCase

# A batch of 32 takes the same launches as any larger one.
_CASES: tuple[OpCase, ...] = (
    GraphConvCase(32, views=1, widths=(32, 32)),
    UnprojectCase(1, heatmap=(12, 16), shape=(8, 8, 8)),
    SoftArgmaxCase(1, shape=(8, 8, 8)),
    SoftArgmax2dCase(1, heatmap=(8, 8)),
    RenderHeatmapsCase(1, (12, 16), 1.3),
)
_CALLS_PER_SAMPLE = 50
_EMPTY = ("empty autograd.Function", "", "")


class EmptyFunction(torch.autograd.Function):
    """The least that an op written in Python can cost."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _make_calls(
    function: Callable[..., Tensor], inputs: list[Tensor], backend: str
) -> Iterator[measure.Call]:
    """Forward, and forward with backward, each repeated so that the timer's own cost vanishes."""

    def run_forward() -> None:
        with pk.use_backend(backend):
            for _ in range(_CALLS_PER_SAMPLE):
                function(*inputs)

    def run_training(leaves: list[Tensor], gradient: Tensor) -> None:
        with pk.use_backend(backend):
            for _ in range(_CALLS_PER_SAMPLE):
                torch.autograd.grad(function(*leaves), leaves, gradient)

    yield run_forward
    with pk.use_backend(backend):
        gradient = torch.zeros_like(function(*inputs))
    yield functools.partial(run_training, [x.clone().requires_grad_() for x in inputs], gradient)


def measure_host_times(rounds: int) -> dict[tuple[str, str, str], list[float]]:
    """Median microseconds of forward and of forward with backward, by op, back end and dtype."""
    cpu = torch.device("cpu")
    calls = {_EMPTY: list(_make_calls(EmptyFunction.apply, [torch.zeros(4)], "auto"))}
    for case in _CASES:
        variants = [("triton", "float32"), ("cuda", "float32")]
        if case.op == "graph_conv":
            variants = [("triton", "float32"), ("triton", "bfloat16")]
        for backend, dtype in variants:
            inputs = case.make_inputs(cpu, getattr(torch, dtype))
            made = _make_calls(case.make_kernel_function(cpu), inputs, backend)
            calls[case.op, backend, dtype] = list(made)
    named = {f"{key}{i}": call for key, each in calls.items() for i, call in enumerate(each)}
    for call in named.values():
        call()  # compiles and plans
    seconds = measure.time_interleaved(named, rounds)
    return {
        key: [1e6 * seconds[f"{key}{i}"] / _CALLS_PER_SAMPLE for i in range(len(each))]
        for key, each in calls.items()
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41, help="samples of each call")
    parser.add_argument("--page", type=Path, help="a docs page, to update with the table")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory:
        stub_gpu.install(Path(directory))
        times = measure_host_times(options.rounds)
    _, empty_training = times[_EMPTY]
    lines = [
        [
            *key,
            *map(tables.format_duration, (forward, training)),
            f"{training / empty_training:.1f}×",
        ]
        for key, (forward, training) in times.items()
    ]
    header = ["Op", "Back end", "Precision", "Forward", "With backward", "Of the empty function"]
    machine = tables.format_machine(measure.describe_machine("cpu"))
    text = f"{machine}\n\n{tables.format_table(header, lines)}"
    print(text)
    if options.page:
        tables.update_page(options.page, "host", text)


if __name__ == "__main__":
    main()
