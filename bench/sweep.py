"""Search for slow cases: `python -m bench.sweep` times each op on seeded sizes, worst first."""

import argparse
import functools
import gc
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from bench import measure
from bench.ops.benchmarks import OpBenchmark, Workload
from bench.ops.cases import CASES
from bench.ops.sweep_cases import SEARCH_SPACES, SweepCase, sample_cases
from bench.report import DIRECTIONS
from bench.results import CACHED_TABLE, KERNELS_COMPILED, Row, write_results
from bench.tables import format_duration, format_machine, format_table, update_page

INTERFACES = ("function", "module", "compile")
# Compilation dominates a first run, so it is limited to the formulations that it speeds up.
_COMPILED_BASELINES = (
    "gather",
    "linear",
    "loops apart",
    "cached grid",
    "projection",
    "marginals",
    "fusable",
)
# grid_sample is the cached grid plus a projection, so it is never the fastest.
_EXCLUDED_BASELINES = (CACHED_TABLE, "grid_sample")
# A baseline that is this much slower than the fastest in the first round is not timed further.
_PRUNING_RATIO = 1.5


def time_case(sweep_case: SweepCase, compiled: bool, rounds: int, tiny: bool = False) -> Row:
    """Check that all implementations agree, and time them interleaved."""
    case, precision, backward, threads = sweep_case
    torch.compiler.reset()
    torch.set_num_threads(threads)
    workload = Workload(case, 0, precision, backward, measure.CPU, tiny)
    inputs = workload.make_inputs()
    names = [name for name in case.formulations if name not in _EXCLUDED_BASELINES]
    baselines = {name: OpBenchmark(workload, "eager", name) for name in names}
    kernels = {
        "function": OpBenchmark(workload, "kernel", "auto"),
        "module": OpBenchmark(workload, "kernel", "auto", case.make_module(inputs)),
    }
    if compiled:
        kernels["compile"] = OpBenchmark(workload, "kernel", KERNELS_COMPILED)
        # Either of render_heatmaps' formulations can be the faster when compiled.
        is_render = case.op == "render_heatmaps"
        for name in names if is_render else filter(_COMPILED_BASELINES.__contains__, names):
            baselines[f"{name}, compiled"] = OpBenchmark(workload, "compiled", name)

    with torch.set_grad_enabled(backward):
        calls: dict[str, measure.Call] = {}
        for name, benchmark in (kernels | baselines).items():
            benchmark.assert_matches(kernels["function"], inputs, upcast=False)
            gradient = benchmark.make_output_gradient(inputs)
            calls[name] = functools.partial(benchmark.run_step, inputs, gradient)
        gc.collect()
        times = measure.time_interleaved({name: calls[name] for name in baselines}, 1)
        names = [name for name in times if times[name] < _PRUNING_RATIO * min(times.values())]
        times = measure.time_interleaved({name: calls[name] for name in (*kernels, *names)}, rounds)

    fastest = min(names, key=times.__getitem__)
    labels = {name: value for name, value in workload.labels.items() if name != "rank"}
    row = {name: float(f"{1e6 * times[name]:.4g}") for name in (*kernels, fastest)}
    return labels | {"baseline": fastest, "threads": threads, "baseline_us": row.pop(fastest)} | row


def compute_speedups(row: Row) -> dict[str, float]:
    return {name: row["baseline_us"] / row[name] for name in INTERFACES if name in row}


def format_summary_table(rows: Sequence[Row]) -> str:
    interfaces = list(compute_speedups(rows[0]))

    def make_row(op: str) -> list[object]:
        speedups = [compute_speedups(row) for row in rows if row["op"] == op]
        columns = [[speedup[name] for speedup in speedups] for name in interfaces]
        cells = [f"**{statistics.geometric_mean(c):.1f}×** ({min(c):.2f}×)" for c in columns]
        return [op, len(speedups), *cells]

    header = ["Op", "Cases", *(f"{name.capitalize()}: mean (worst)" for name in interfaces)]
    return format_table(header, map(make_row, dict.fromkeys(row["op"] for row in rows)))


def format_cases_table(rows: Sequence[Row], max_count: int | None = None) -> str:
    lines = [
        [
            *(row["op"], row["size"], row["precision"], DIRECTIONS[row["direction"]]),
            *(row["threads"], format_duration(row["function"])),
            f"{format_duration(row['baseline_us'])} ({row['baseline']})",
            *(f"{speedup:.2f}×" for speedup in compute_speedups(row).values()),
        ]
        for row in sorted(rows, key=lambda row: min(compute_speedups(row).values()))[:max_count]
    ]
    header = ["Op", "Size", "Precision", "Pass", "Threads", "Time", "Fastest baseline"]
    return format_table([*header, *map(str.capitalize, compute_speedups(rows[0]))], lines)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add: Any = parser.add_argument
    add("--seed", type=int, default=0)
    add("--cases", type=int, default=16, help="per op; 8 or more cover every range")
    add("--ops", nargs="+", choices=list(SEARCH_SPACES), default=list(SEARCH_SPACES))
    add("--eager", action="store_true", help="skip torch.compile, to time many cases quickly")
    add("--tiny", action="store_true", help="minimal sizes, for a smoke test")
    add("--results", type=Path, default=Path("build/bench/sweep.json"), help="the JSON to write")
    add("--page", type=Path, help="a docs page, to update with the means and the worst cases")
    options = parser.parse_args(arguments)

    if options.tiny:
        cases = [
            (c.op, SweepCase(c, "float32", True, 1)) for c in CASES["tiny"] if c.op in options.ops
        ]
    else:
        cases = [
            (op, c) for op in options.ops for c in sample_cases(op, options.cases, options.seed)
        ]
    machine, rows = measure.describe_machine("cpu"), []
    gc.freeze()
    for number, (op, item) in enumerate(cases, 1):
        print(f"{number}/{len(cases)} {op}, {item.case.size}", file=sys.stderr)
        row = time_case(item, not options.eager, 1 if options.tiny else 5, options.tiny)
        rows.append(row | {"op": op})
        write_results(options.results, machine=machine, seed=options.seed, rows=rows)

    summary = f"{format_machine(machine)} Seed {options.seed}.\n\n{format_summary_table(rows)}"
    print(format_cases_table(rows), summary, sep="\n")
    if options.page:
        update_page(options.page, "sweep", f"{summary}\n{format_cases_table(rows, 10)}")


if __name__ == "__main__":
    main()
