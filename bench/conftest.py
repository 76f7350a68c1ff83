"""Options and session fixtures of the benchmarks."""

import contextlib
import gc
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pytest
import torch

from bench import measure
from bench.networks.benchmarks import NetworkBenchmark, list_network_benchmarks
from bench.ops.benchmarks import OpBenchmark, list_op_benchmarks
from bench.results import Row, write_results

_ID_TEMPLATE = "{op}-size{rank}-{precision}-{direction}-{kind}_{name}"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("pose_kernels").addoption
    add("--device", default="cpu", choices=["cpu", "cuda"])
    add("--backends", default="cpu", help="comma-separated")
    add("--precisions", default="float32", help="comma-separated: float32, tf32, bfloat16, float16")
    add("--tiny", action="store_true", help="minimal sizes, for a smoke test")
    add("--results", type=Path, default=Path("build/bench/cpu.json"), help="the JSON to write")
    add("--gate", type=Path, help="a file created before and after timing; blocks until deleted")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.option
    device, precisions = torch.device(option.device), option.precisions.split(",")
    benchmarks: Sequence[OpBenchmark | NetworkBenchmark]
    if metafunc.function.__name__ == "test_network_speed":
        benchmarks = list_network_benchmarks(device, precisions, option.tiny)
    else:
        benchmarks = list_op_benchmarks(device, option.backends.split(","), precisions, option.tiny)
    ids = [re.sub(r"[^\w-]", "_", _ID_TEMPLATE.format(**item.labels)) for item in benchmarks]
    # Not "benchmark": pytest-benchmark, where it is installed, rejects other uses of that name.
    metafunc.parametrize("subject", benchmarks, ids=ids)


@pytest.fixture(scope="session", autouse=True)
def _compile_before_timing(request: pytest.FixtureRequest) -> Iterator[None]:
    """With --gate, processes can then compile in parallel and be timed one at a time."""
    measure.raise_recompile_limit()
    for item in request.session.items:
        # A benchmark that fails here fails again in its test, without affecting the others.
        with contextlib.suppress(Exception):
            item.callspec.params["subject"].warm_up()  # type: ignore[attr-defined]
        torch.cuda.empty_cache()
    gc.collect()
    gc.freeze()  # otherwise a collection of the compiler's objects would fall in some timing
    _wait_for_gate(request.config.option.gate)
    yield
    _wait_for_gate(request.config.option.gate)


def _wait_for_gate(gate: Path | None) -> None:
    if gate is not None:
        torch.cuda.empty_cache()
        gate.touch()
        while gate.exists():
            time.sleep(0.05)


@pytest.fixture(scope="session")
def record_row(request: pytest.FixtureRequest) -> Callable[[Row, dict[str, float]], None]:
    """Rewrites the JSON after every row, so that an interrupted run keeps its measurements."""
    option = request.config.option
    machine, rows = measure.describe_machine(option.device), []
    if option.device == "cpu" and not option.tiny:
        measure.warm_up_cpu()

    def append_row(labels: Row, metrics: dict[str, float]) -> None:
        rows.append(labels | {name: float(f"{value:.4g}") for name, value in metrics.items()})
        write_results(option.results, machine=machine, rows=rows)

    return append_row
