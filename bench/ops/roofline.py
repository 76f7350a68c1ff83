"""Lower bounds on an op's time, from the machine's measured matmul rate and memory bandwidth."""

import functools
import math
from collections.abc import Sequence

import torch

from bench import measure
from bench.ops.benchmarks import Workload

_GPU_COPY_BYTES = 2**31


def measure_roofline(workload: Workload) -> dict[str, float]:
    """Return the results row's "limit_us", "gflops" and "gbps"."""
    case, device = workload.case, workload.device
    work = case.count_work(workload.dtype.itemsize, workload.backward)
    # Only graph_conv's arithmetic is a matrix product, which lower precision speeds up.
    dtype = workload.dtype if case.op == "graph_conv" else torch.float32
    size = 64 if workload.tiny else {"cpu": 1536, "cuda": 16384 // dtype.itemsize}[device.type]
    flop_rate = _measure_matmul_rate(device, dtype, workload.precision == "tf32", size)
    # GPU timings bypass the cache, so their limit is a large copy. CPU timings do not, so their
    # limit is measured on as many bytes as the op moves.
    bandwidth = _measure_bandwidth(device, _GPU_COPY_BYTES if device.type == "cuda" else work.bytes)
    limit = max(work.flops / flop_rate, work.bytes / bandwidth)
    return {"limit_us": 1e6 * limit, "gflops": flop_rate / 1e9, "gbps": bandwidth / 1e9}


def _time_fastest(calls: Sequence[measure.Call], device: torch.device, count: int) -> float:
    if device.type == "cuda":
        return min(measure.time_graph_replay([call] * 2) for call in calls)
    return min(min(measure.sample_times(call, count)) for call in calls)


@functools.cache
def _measure_bandwidth(device: torch.device, byte_count: int) -> float:
    """Return bytes read plus written per second, by a copy or, if faster on a CPU, by a sum."""
    buffers = torch.rand(2, math.ceil(byte_count / 512), 64, device=device)
    source, target = buffers
    calls: list[measure.Call] = [
        lambda: target.copy_(source),
        lambda: torch.neg(source, out=target),
    ]
    if device.type == "cpu":
        calls.append(buffers.sum)
    return buffers.nbytes / _time_fastest(calls, device, 20)


@functools.cache
def _measure_matmul_rate(device: torch.device, dtype: torch.dtype, tf32: bool, size: int) -> float:
    """Return the FLOP/s of a product of two `size` × `size` matrices."""
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    a, b, product = torch.randn(3, size, size, device=device, dtype=dtype)
    calls: list[measure.Call] = [lambda: torch.mm(a, b, out=product)]
    if device.type == "cpu" and dtype == torch.float32:
        # MKL does not use AVX-512 on AMD processors; oneDNN does.
        calls.append(functools.partial(torch.nn.functional.linear, a.to_mkldnn(), b.to_mkldnn()))
    min_seconds = _time_fastest(calls, device, 10)
    torch.set_float32_matmul_precision(previous_precision)
    return 2 * size**3 / min_seconds
