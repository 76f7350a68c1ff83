"""The benchmark suite: each implementation is compared with the reference, then timed."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import pytest
import torch

from bench import measure
from bench.networks.benchmarks import NetworkBenchmark
from bench.ops.benchmarks import OpBenchmark
from bench.ops.roofline import measure_roofline

# On a GPU, calls cycle through this much data: four times an H100's L2 cache.
WORKING_SET_BYTES = 200e6
# A GPU round lasts this long, so that the synchronization at its end is negligible.
OP_SECONDS_PER_ROUND, NETWORK_SECONDS_PER_ROUND = 2e-3, 0.02
SECONDS_PER_OP = {"cpu": 0.5, "cuda": 0.05}
MIN_ROUNDS = 5


def _measure_calls(
    calls: Sequence[measure.Call], device: torch.device, rounds: int
) -> dict[str, float]:
    """Return wall time per call and peak memory. A round makes all `calls`, then synchronizes."""

    def run_round() -> None:
        for call in calls:
            call()

    warmup_rounds = int(rounds > 1)
    times = measure.sample_times(run_round, warmup_rounds + rounds, device)[warmup_rounds:]
    median, q1, q3 = 1e6 * np.percentile(times, [50, 25, 75]) / len(calls)
    peak_mb = measure.measure_peak_bytes(calls[0], device) / 1e6
    return {"wall_us": median, "wall_q1_us": q1, "wall_q3_us": q3, "peak_mb": peak_mb}


def test_op_speed(record_row: Callable, subject: OpBenchmark) -> None:
    workload, device = subject.workload, subject.workload.device
    inputs = workload.make_inputs()
    subject.assert_matches_reference(inputs)
    with subject.apply_settings():
        gradient = subject.make_output_gradient(inputs)
        calls = [functools.partial(subject.run_step, inputs, gradient)]
        result_bytes = sum(x.nbytes for x in calls[0]())

        call_seconds = measure.time_call(calls[0], device)
        if device.type == "cuda":
            call_bytes = result_bytes + sum(x.nbytes for x in inputs)
            max_input_sets = 24 if call_seconds < OP_SECONDS_PER_ROUND else 2
            for _ in range(min(math.ceil(WORKING_SET_BYTES / call_bytes), max_input_sets) - 1):
                gradient_copy = None if gradient is None else gradient.clone()
                calls.append(
                    functools.partial(subject.run_step, workload.make_inputs(), gradient_copy)
                )
            calls *= math.ceil(OP_SECONDS_PER_ROUND / call_seconds / len(calls))

        rounds = max(MIN_ROUNDS, int(SECONDS_PER_OP[device.type] / call_seconds / len(calls)))
        metrics = _measure_calls(calls, device, 1 if workload.tiny else rounds)
        metrics["results_mb"] = result_bytes / 1e6
        if device.type == "cuda":
            metrics["device_us"] = 1e6 * measure.time_graph_replay(calls)
    if subject.kind == "kernel":
        metrics |= measure_roofline(workload)
    record_row(subject.labels, metrics)


def test_network_speed(record_row: Callable, subject: NetworkBenchmark) -> None:
    if subject.case.op == "voxel_step":
        pytest.importorskip("torchvision")
    subject.warm_up()
    with subject.apply_settings():
        step, device = subject.step_function, subject.device
        call_count = math.ceil(NETWORK_SECONDS_PER_ROUND / measure.time_call(step, device))
        call_count, rounds = (1, 1) if subject.tiny else (call_count, MIN_ROUNDS)
        metrics = _measure_calls([step] * call_count, device, rounds)
        if device.type == "cuda":
            metrics["device_us"] = 1e6 * measure.time_queued_call(step, metrics["wall_us"] / 1e6)
        assert step().isfinite().all()
    record_row(subject.labels, metrics)
