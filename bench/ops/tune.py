"""Sweep the GPU kernels' tile sizes, and print the best beside the shipped ones.

Worker processes compile their candidates side by side, and then time them one at a time.
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

from bench import measure
from bench.ops.benchmarks import OpBenchmark, Workload, assert_near
from bench.ops.cases import CASES
from pose_kernels.ops.availability import load_cuda_extension
from pose_kernels.ops.plan_cache import clear_plans

# graph_conv's batch, width in, width out and warps. float32 has three parts to each tile.
_PRODUCT_TILES = {
    "half": [(64, 128, 64, 4), (64, 64, 128, 4), (128, 64, 64, 4)],
    "float32": [
        (64, 32, 64, 4),
        (64, 16, 128, 4),
        (64, 32, 128, 4),
        (128, 32, 64, 4),
        (128, 32, 128, 8),
        (64, 64, 64, 4),
    ],
}
_WEIGHT_TILES = {
    "half": [(64, 64, 64, 4), (128, 64, 64, 4), (32, 64, 128, 4)],
    "float32": [(32, 64, 64, 4), (64, 64, 64, 4), (16, 64, 64, 4), (32, 128, 64, 8)],
}
_ARITHMETIC = {"bfloat16": "half", "float32": "float32", "tf32": "tf32"}


class TileSetting(NamedTuple):
    """One entry of a tile table, and a precision to time it in."""

    op: str
    backend: str
    key: Any
    precision: str
    backward: bool

    @contextlib.contextmanager
    def override(self, tile: Any) -> Iterator[None]:
        """None keeps the shipped tile."""
        with contextlib.ExitStack() as stack:
            stack.callback(clear_plans)
            clear_plans()
            if tile is not None and self.backend == "cuda":
                load_cuda_extension().set_tile(self.key, tile)
                stack.callback(load_cuda_extension().set_tile, self.key, 0)
            elif tile is not None:
                table = importlib.import_module(f"pose_kernels.ops.{self.op}.triton").TILES
                stack.enter_context(mock.patch.dict(table, {self.key: table[self.key]._make(tile)}))
            yield


def _list_candidates(precision: str) -> Iterator[tuple[TileSetting, Sequence[Any]]]:
    arithmetic = _ARITHMETIC[precision]
    for name in ("forward", "input", "weights"):
        shapes = _WEIGHT_TILES if name == "weights" else _PRODUCT_TILES
        # Where an index is loaded first, it takes two stages to get one tile ahead.
        depths = (3, 4) if name == "weights" else (3, 5)
        tiles = [
            (*s, stages) for s in shapes.get(arithmetic, shapes["float32"]) for stages in depths
        ]
        yield (
            TileSetting("graph_conv", "triton", (name, arithmetic), precision, name != "forward"),
            tiles,
        )
    if precision == "tf32":
        return
    for name, backward in (("forward", False), ("backward", True)):
        voxel_tiles = [(4, 4, 4), (4, 4, 2), (4, 8, 4), (1, 32, 4), (2, 32, 4)]
        yield TileSetting("unproject", "triton", name, precision, backward), voxel_tiles
        yield (
            TileSetting("unproject", "cuda", f"unproject_{name}", precision, backward),
            [4, 8, 16, 32],
        )
        spans = [(rows, 128 * warps, warps) for rows in (16, 32) for warps in (1, 2)]
        yield TileSetting("soft_argmax", "triton", name, precision, backward), spans
        yield (
            TileSetting("soft_argmax", "cuda", f"soft_argmax_{name}", precision, backward),
            [32, 64, 128],
        )


def _prepare_timers(setting: TileSetting, tile: Any, tiny: bool) -> list[Any]:
    """Compile and check a candidate. Returns a timer for each size of its op."""
    device = torch.device("cpu" if tiny else "cuda")
    cases = [case for case in CASES["tiny" if tiny else "cuda"] if case.op == setting.op]
    cases = cases[:2]  # the headline sizes; the rest are options
    timers = []
    for rank, case in enumerate(cases):
        load = Workload(case, rank, setting.precision, setting.backward, device, tiny)
        benchmark, inputs = OpBenchmark(load, "kernel", setting.backend), _draw_input_sets(load)
        with benchmark.apply_settings():
            gradient = benchmark.make_output_gradient(inputs[0])
            expected = benchmark.run_step(inputs[0], gradient)
            with setting.override(tile):
                results = benchmark.run_step(inputs[0], gradient)
            for result, default in zip(results, expected, strict=True):
                assert_near("the tile's result", result.float(), default.float(), tolerance=0.02)
        timers.append(functools.partial(_time_microseconds, benchmark, setting, tile))
    return timers


@functools.lru_cache(maxsize=2)
def _draw_input_sets(load: Workload) -> list[list[torch.Tensor]]:
    """Enough sets to rotate among that the L2 cache does not serve them."""
    first = load.make_inputs()
    count = 1 if load.tiny else 1 + min(11, int(150e6 / sum(x.nbytes for x in first)))
    return [first, *(load.make_inputs() for _ in range(count - 1))]


def _time_microseconds(benchmark: OpBenchmark, setting: TileSetting, tile: Any) -> float:
    load = benchmark.workload
    with benchmark.apply_settings(), setting.override(tile):
        gradient = benchmark.make_output_gradient(_draw_input_sets(load)[0])
        calls = [
            functools.partial(benchmark.run_step, inputs, gradient)
            for inputs in _draw_input_sets(load)
        ]
        if load.tiny:
            return 1e6 * measure.time_call(calls[0], load.device)
        return 1e6 * measure.time_graph_replay(calls)


def _time_candidates(
    candidates: list[tuple[TileSetting, Any]], tiny: bool, compiled: Any, timing_lock: Any
) -> list[Any]:
    """Returns each candidate's times, or what went wrong with it."""
    prepared: list[Any] = []
    for setting, tile in candidates:
        try:
            prepared.append(_prepare_timers(setting, tile, tiny))
        except Exception as error:  # a tile too large for the card must not end the sweep
            prepared.append(f"{type(error).__name__}: {error}"[:100])
    compiled.wait()
    with timing_lock:
        return [each if isinstance(each, str) else [timer() for timer in each] for each in prepared]


def _print_ranking(setting: TileSetting, outcomes: dict[Any, Any], shown: int) -> None:
    timed = {tile: times for tile, times in outcomes.items() if not isinstance(times, str)}
    fastest = [min(column) for column in zip(*timed.values(), strict=True)]
    ranked = sorted(timed, key=lambda tile: sum(map(float.__truediv__, timed[tile], fastest)))
    print(setting.op, setting.backend, setting.key, setting.precision)
    for tile in dict.fromkeys([*ranked[:shown], None, *(outcomes.keys() - timed.keys())]):
        times = " ".join(f"{time:.1f}" for time in timed[tile]) if tile in timed else outcomes[tile]
        print(f"  {tile or 'shipped'}: {times}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", default=["graph_conv", "unproject", "soft_argmax"])
    parser.add_argument("--backends", nargs="+", default=["triton", "cuda"])
    parser.add_argument("--precisions", nargs="+", choices=_ARITHMETIC, default=list(_ARITHMETIC))
    parser.add_argument("--show", type=int, default=3, help="how many of the best tiles to print")
    parser.add_argument("--tiny", action="store_true", help="run on the CPU at tiny sizes")
    options = parser.parse_args()
    if options.tiny:
        os.environ.update(TRITON_INTERPRET="1", POSE_KERNELS_CUDA_ON_HOST="1")
    candidates = [
        (setting, tile)
        for precision in options.precisions[: 1 if options.tiny else None]
        for setting, tiles in _list_candidates(precision)
        if setting.op in options.ops and setting.backend in options.backends
        for tile in [None, *tiles[: 1 if options.tiny else None]]
    ]
    workers = 1 if options.tiny else min(len(os.sched_getaffinity(0)), len(candidates))
    partitions = [candidates[worker::workers] for worker in range(workers)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(workers) as pool:
        shared = options.tiny, manager.Barrier(workers), manager.Lock()
        results = pool.starmap(
            _time_candidates, [(candidates, *shared) for candidates in partitions], chunksize=1
        )
    outcomes = dict(zip(itertools.chain(*partitions), itertools.chain(*results), strict=True))

    print("Microseconds at each size of bench/ops/cases.py. Backward tiles are timed with forward.")
    for setting in dict.fromkeys(setting for setting, _ in candidates):
        _print_ranking(
            setting,
            {tile: outcomes[k, tile] for k, tile in candidates if k == setting},
            options.show,
        )
    return any(
        isinstance(outcomes[setting, tile], str) for setting, tile in candidates if tile is None
    )


if __name__ == "__main__":
    raise SystemExit(main())
