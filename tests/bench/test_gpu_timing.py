"""The benchmarks' GPU-only code paths, with CPU tensors and a mock of `torch.cuda`."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from bench import measure, report
from bench import test_speed as suite
from bench.networks.benchmarks import NetworkBenchmark
from bench.networks.cases import NETWORK_CASES
from bench.ops import roofline
from bench.ops.benchmarks import OpBenchmark, Workload
from bench.ops.cases import CASES

EVENT_MILLISECONDS = 3.0


class MockDevice(str):
    """torch accepts it as the string "cpu", but the benchmarks read its `type`."""

    type = "cuda"


GPU = MockDevice("cpu")


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    cuda = mock.Mock(spec=torch.cuda)
    cuda.Event = lambda enable_timing: SimpleNamespace(
        record=lambda: None, elapsed_time=lambda end: EVENT_MILLISECONDS
    )
    cuda.stream = cuda.graph = lambda *_, **__: contextlib.nullcontext()
    cuda.memory_allocated.return_value, cuda.max_memory_allocated.return_value = 10**6, 5 * 10**6
    cuda.get_device_name.return_value = "Mock GPU"
    monkeypatch.setattr(measure, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    monkeypatch.setattr(roofline, "_GPU_COPY_BYTES", 2**12)
    monkeypatch.setattr(suite, "SECONDS_PER_OP", {"cuda": 0})
    yield cuda
    measure._get_capture_stream.cache_clear()


def run_benchmark(function, subject):
    rows = []
    function(lambda labels, metrics: rows.append(labels | metrics), subject)
    return rows[0]


def test_graph_replay_time_is_per_call(cuda):
    assert measure.time_graph_replay([int] * 4) == pytest.approx(EVENT_MILLISECONDS / 1e3 / 4)
    assert cuda.CUDAGraph.return_value.replay.call_count == 6


def test_wall_time_synchronizes_before_and_after_the_call(cuda):
    measure.time_call(cuda.init, GPU)
    assert [name for name, _, _ in cuda.mock_calls] == ["synchronize", "init", "synchronize"]


@pytest.mark.parametrize("backward", [False, True])
def test_op_rows_have_both_clocks_and_make_a_report(backward):
    workload = Workload(CASES["tiny"][1], 0, "float32", backward, GPU, tiny=True)
    subjects = OpBenchmark(workload, "kernel", "cpu"), OpBenchmark(workload, "eager", "grid_sample")
    rows = [run_benchmark(suite.test_op_speed, subject) for subject in subjects]
    for row, clock in itertools.product(rows, (report.GPU_CLOCK, report.WALL_CLOCK)):
        assert row[clock] > 0 and row["peak_mb"] == 4
    # The mock's two copies per graph take EVENT_MILLISECONDS.
    assert rows[0]["gbps"] == pytest.approx(2**12 / (EVENT_MILLISECONDS / 2e3) / 1e9)
    text = report.format_report({"machine": measure.describe_machine("cuda"), "rows": rows}, "")
    assert text.startswith("Mock GPU") and "| GPU time | Wall time |" in text


def test_network_rows_have_both_clocks(cuda):
    subject = NetworkBenchmark(NETWORK_CASES["tiny"][0], "float32", GPU, False, "kernel", "auto")
    row = run_benchmark(suite.test_network_speed, subject)
    assert row["device_us"] == pytest.approx(1e3 * EVENT_MILLISECONDS)
    assert 0 < row["wall_q1_us"] <= row["wall_us"] <= row["wall_q3_us"]
    assert cuda._sleep.call_count == 3
