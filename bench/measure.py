"""Measurement of wall time, GPU time and peak memory. All times are in seconds.

`time_call` is the only wall-clock timer. The benchmarks' private torch APIs are all in this file.
"""

import ctypes
import datetime
import functools
import itertools
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import pose_kernels as pk
from pose_kernels.ops import memory

Call = Callable[[], object]
Calls = Mapping[str, Call]
CPU = torch.device("cpu")
# An upper bound on a GPU's clock rate, and the longest delay of `time_queued_call`.
_GPU_HERTZ, _MAX_DELAY_SECONDS = 3e9, 0.03


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_call(call: Call, device: torch.device = CPU) -> float:
    """Return the wall time of `call`, including the work that it queues on `device`."""
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def sample_times(call: Call, count: int, device: torch.device = CPU) -> list[float]:
    return [time_call(call, device) for _ in range(count)]


def time_interleaved(calls: Calls, rounds: int, slice_seconds: float = 4e-3) -> dict[str, float]:
    """Return each call's median wall time on the CPU.

    In each round, each call repeats for `slice_seconds`, so that all are exposed to the same noise.
    """
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(rounds), calls.items()):
        # The first call has cold caches, which is negligible only if it is long.
        cold_time = time_call(call)
        samples = [cold_time if cold_time > 5 * slice_seconds else time_call(call)]
        while sum(samples) < slice_seconds:
            samples.append(time_call(call))
        medians[name].append(statistics.median(samples))
    return {name: statistics.median(times) for name, times in medians.items()}


@functools.cache
def _get_capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def time_graph_replay(calls: Sequence[Call], rounds: int = 5) -> float:
    """Return the median GPU time per call, replayed from a CUDA graph with no host overhead."""
    graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()  # libraries allocate their workspace for a stream on first use
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        # Live outputs have distinct addresses, so the L2 cache cannot absorb the writes.
        outputs = [call() for call in calls]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    del outputs
    milliseconds = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return statistics.median(milliseconds) / 1e3 / len(calls)


def time_queued_call(call: Call, wall_seconds: float, rounds: int = 3) -> float:
    """Return the median GPU time of a call that cannot be captured, e.g. one that replays graphs.

    A spinning kernel delays the stream while the host queues the call, so the GPU never idles. If
    the call synchronizes with the GPU, the host time after that point is included.
    """
    milliseconds = []
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(_GPU_HERTZ * min(1.5 * wall_seconds + 1e-3, _MAX_DELAY_SECONDS)))
        start.record()
        call()
        end.record()
        torch.cuda.synchronize()
        milliseconds.append(start.elapsed_time(end))
    return statistics.median(milliseconds) / 1e3


def measure_peak_bytes(call: Call, device: torch.device = CPU) -> int:
    """Return the peak memory that `call` allocates, its outputs included.

    On the CPU this is resident memory, so it includes allocations made by the C++ kernels.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    # Reuse of freed pages would not be counted. Baselines may run before the extension is built.
    if extension := sys.modules.get("pose_kernels._cpu"):
        extension.release_memory()
    memory.pool.clear()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    initial_bytes = _read_status_bytes("VmRSS")
    outputs = call()
    high_water_mark = _read_status_bytes("VmHWM")
    del outputs
    return max(high_water_mark - initial_bytes, 0)


def _read_status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def warm_up_cpu(duration_seconds: float = 4) -> None:
    """Load all cores: after a single-threaded period they run at half speed for 1 to 2 seconds."""
    matrix = torch.randn(512, 512)
    while duration_seconds > 0:
        duration_seconds -= time_call(lambda: matrix @ matrix)


def raise_recompile_limit() -> None:
    """Benchmarks share their functions, and torch.compile specializes each one for every size."""
    torch._dynamo.config.recompile_limit = 256


def describe_machine(device_type: str) -> dict[str, Any]:
    statuses = [status for status in pk.backend_report() if device_type in status.device_types]
    cpu_names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name = cpu_names[0] if cpu_names else platform.machine()
    return {
        "date": datetime.date.today().isoformat(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "backends": {status.name: status.detail for status in statuses},
        "device": torch.cuda.get_device_name() if device_type == "cuda" else cpu_name,
    }
