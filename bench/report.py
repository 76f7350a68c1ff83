"""Tables and a chart from benchmark results: `python -m bench.report RESULTS [--page PAGE]`.

Results from a GPU have two clocks, and every report shows both.
"""

import argparse
import itertools
from collections.abc import Iterable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from bench import results
from bench.results import CACHED_TABLE, KERNELS_COMPILED, NETWORKS, OPS, Row
from bench.tables import format_duration, format_machine, format_table, update_page

DIRECTIONS = {"forward": "forward", "training": "+ backward", "step": "train step"}
GPU_CLOCK, WALL_CLOCK = "device_us", "wall_us"
_WORKLOAD_HEADER = ["Op", "Size", "Precision", "Pass"]


class WorkloadResults:
    """The rows of all implementations on one workload."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows, row = rows, rows[0]
        self.labels = [row["op"], row["size"], row["precision"], DIRECTIONS[row["direction"]]]
        self.is_network = row["op"] in NETWORKS
        self.clocks = [clock for clock in (GPU_CLOCK, WALL_CLOCK) if clock in row]
        self.main_clock = self.clocks[0]
        self.kernels = sorted((r for r in rows if r["kind"] == "kernel"), key=itemgetter("name"))
        self.baselines = [r for r in rows if r["kind"] != "kernel" and r["name"] != CACHED_TABLE]

    def find_fastest(self, clock: str, kind: str | None = None) -> Row | None:
        """Return the fastest baseline by `clock`, of `kind` if that is given."""
        rows = [row for row in self.baselines if kind in (None, row["kind"])]
        return min(rows, key=itemgetter(clock), default=None)

    def find_baseline(self, kernel: Row, clock: str) -> Row | None:
        """Return the baseline of `kernel`'s speed-up. A network's has the same compilation."""
        return self.find_fastest(clock, _get_compilation(kernel) if self.is_network else None)

    def format_speedup(self, kernel: Row, clock: str) -> str:
        baseline = self.find_baseline(kernel, clock)
        return f"{baseline[clock] / kernel[clock]:.1f}×" if baseline else "–"

    def format_efficiency(self, kernel: Row) -> str:
        """Return the roofline limit as a percentage of `kernel`'s time."""
        limit = kernel.get("limit_us")
        return "–" if limit is None else f"{limit / kernel[self.main_clock]:.0%}"

    def format_times(self, row: Row) -> list[str]:
        return [format_duration(row[clock]) for clock in self.clocks]


def group_by_workload(rows: Iterable[Row]) -> list[WorkloadResults]:
    def get_key(row: Row) -> tuple:
        is_reduced = row["precision"] != "float32"
        return OPS.index(row["op"]), row["rank"], is_reduced, row["precision"], row["direction"]

    groups = itertools.groupby(sorted(rows, key=get_key), get_key)
    return [WorkloadResults(list(group)) for _, group in groups]


def _get_compilation(kernel: Row) -> str:
    return "compiled" if kernel["name"] == KERNELS_COMPILED else "eager"


def _format_baseline(row: Row | None, clock: str) -> str:
    return f"{format_duration(row[clock])} ({row['name']})" if row else "–"


def _is_on_gpu(workloads: list[WorkloadResults]) -> bool:
    return any(GPU_CLOCK in workload.clocks for workload in workloads)


def format_speed_table(workloads: list[WorkloadResults]) -> str:
    def make_row(workload: WorkloadResults, kernel: Row) -> list[str]:
        clock = workload.main_clock
        cells = [*workload.labels, kernel["name"], *workload.format_times(kernel)]
        for kind in ("eager", "compiled"):
            cells.append(_format_baseline(workload.find_fastest(clock, kind), clock))
        cells += [f"**{workload.format_speedup(kernel, clock)}**" for clock in workload.clocks]
        return [*cells, workload.format_efficiency(kernel)]

    header = ["Time", "Best eager", "Best compiled", "Speed-up"]
    if _is_on_gpu(workloads):
        header = ["GPU time", "Wall time", "Best eager, GPU", "Best compiled, GPU"]
        header += ["GPU speed-up", "Wall speed-up"]
    rows = (make_row(workload, kernel) for workload in workloads for kernel in workload.kernels)
    return format_table([*_WORKLOAD_HEADER, "Back end", *header, "Of limit"], rows)


def format_network_table(workloads: list[WorkloadResults]) -> str:
    def make_cells(workload: WorkloadResults, kernel: Row, clock: str) -> list[str]:
        if clock not in kernel:
            return ["–"] * 3
        baseline = _format_baseline(workload.find_baseline(kernel, clock), clock)
        speedup = workload.format_speedup(kernel, clock)
        return [format_duration(kernel[clock]), baseline, f"**{speedup}**"]

    rows = [
        [
            *workload.labels,
            _get_compilation(kernel),
            *make_cells(workload, kernel, WALL_CLOCK),
            *make_cells(workload, kernel, GPU_CLOCK),
        ]
        for workload in workloads
        for kernel in workload.kernels
    ]
    header = ["Network", *_WORKLOAD_HEADER[1:], "Compilation", "Wall time", "Plain"]
    return format_table([*header, "Wall speed-up", "GPU time", "Plain", "GPU speed-up"], rows)


def format_terminal_summary(workloads: list[WorkloadResults]) -> str:
    """Return one short line per workload."""

    def format_cell(workload: WorkloadResults, row: Row) -> str:
        clock = workload.main_clock
        ratios = f"{workload.format_speedup(row, clock)} {workload.format_efficiency(row)}"
        wall = f"[{row[WALL_CLOCK]:.0f} {workload.format_speedup(row, WALL_CLOCK)}]"
        return f"{row['name']} {row[clock]:.1f} {ratios} {wall}".ljust(38)

    lines = ["workload, best baseline µs | back end, µs, speed-up, of limit [wall µs, speed-up]"]
    for workload in workloads:
        (op, _, precision, direction), clock = workload.labels, workload.main_clock
        best = f"{row[clock]:.0f}" if (row := workload.find_fastest(clock)) else "–"
        label = f"{op:13} size {workload.rows[0]['rank']} {precision:8} {direction:10} {best:>6}"
        cells = [format_cell(workload, kernel) for kernel in workload.kernels]
        lines.append(" | ".join([label, *cells]).rstrip())
    return "\n".join(lines) + "\n"


def format_memory_table(workloads: list[WorkloadResults]) -> str:
    def make_row(workload: WorkloadResults) -> list[str]:
        kernels = ", ".join(f"{row['peak_mb']:.1f} ({row['name']})" for row in workload.kernels)
        min_peak = min((f"{r['peak_mb']:.1f}" for r in workload.baselines), key=float, default="–")
        return [*workload.labels, f"{workload.rows[0]['results_mb']:.1f}", kernels, min_peak]

    header = [*_WORKLOAD_HEADER, "Results, MB", "Peak, MB", "Lowest baseline peak, MB"]
    return format_table(header, map(make_row, workloads))


def format_cached_table_comparison(workloads: list[WorkloadResults]) -> str:
    def make_row(workload: WorkloadResults, baseline: Row) -> list[str]:
        speedups = [
            ", ".join(f"{baseline[clock] / k[clock]:.1f}× ({k['name']})" for k in workload.kernels)
            for clock in workload.clocks
        ]
        return [*workload.labels, *workload.format_times(baseline), *speedups]

    header = ["Cached table", "Speed-up"]
    if _is_on_gpu(workloads):
        header = [f"{column}, {clock}" for column in header for clock in ("GPU", "wall")]
    rows = [make_row(w, row) for w in workloads for row in w.rows if row["name"] == CACHED_TABLE]
    return format_table([*_WORKLOAD_HEADER, *header], rows)


def format_limits_table(workloads: list[WorkloadResults]) -> str:
    header = [*_WORKLOAD_HEADER, "Matmul rate, GFLOP/s", "Bandwidth, GB/s", "Limit"]
    rows = [
        [*w.labels, f"{r['gflops']:,.0f}", f"{r['gbps']:,.0f}", format_duration(r["limit_us"])]
        for w in workloads
        for r in w.kernels[:1]
        if "limit_us" in r
    ]
    return format_table(header, rows)


def format_stages_table(stages: list[Row]) -> str:
    rows = [[s["stage"], s["outcome"], f"{s['seconds']:.0f} s", s["summary"]] for s in stages]
    return format_table(["Stage", "Outcome", "Duration", "Summary"], rows)


def format_report(run: dict[str, Any], chart_name: str) -> str:
    workloads = group_by_workload(run["rows"])
    ops = [workload for workload in workloads if not workload.is_network]
    sections = {"Speed": format_speed_table(ops)}
    if networks := [workload for workload in workloads if workload.is_network]:
        sections["Whole networks"] = format_network_table(networks)
    sections["Against a cached table"] = format_cached_table_comparison(ops)
    sections |= {"Memory": format_memory_table(ops), "Limits": format_limits_table(ops)}
    if "stages" in run:
        sections["Checks"] = format_stages_table(run["stages"])
    preamble = f"{format_machine(run['machine'])}\n\n![Speed-ups]({chart_name})\n"
    return preamble + "".join(f"\n### {title}\n\n{body}" for title, body in sections.items())


def draw_chart(run: dict[str, Any], path: Path) -> None:
    """Draw each back end's speed-up over the fastest baseline, for each workload."""
    from matplotlib.figure import Figure

    workloads = [workload for workload in group_by_workload(run["rows"]) if workload.baselines]
    backends = sorted({row["name"] for workload in workloads for row in workload.kernels})
    height = 1.2 + 0.3 * sum(max(len(workload.kernels), 1) ** 0.5 for workload in workloads)
    figure = Figure((9, height), layout="constrained")
    axes = figure.subplots()
    for workload_index, workload in enumerate(workloads):
        for kernel_index, kernel in enumerate(workload.kernels):
            clock, bar_height = workload.main_clock, 0.8 / len(workload.kernels)
            if (baseline := workload.find_baseline(kernel, clock)) is None:
                continue
            y = workload_index - 0.4 + (kernel_index + 0.5) * bar_height
            color = f"C{backends.index(kernel['name'])}"
            bar = axes.barh(y, baseline[clock] / kernel[clock], bar_height, color=color)
            label = f"{{:.1f}}×  {kernel['name']}, {format_duration(kernel[clock])}"
            if clock == GPU_CLOCK:
                wall_speedup = workload.format_speedup(kernel, WALL_CLOCK)
                label += f"; wall {wall_speedup}, {format_duration(kernel[WALL_CLOCK])}"
            axes.bar_label(bar, fmt=label, padding=3, fontsize=7, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(workloads)), [", ".join(w.labels) for w in workloads], fontsize=8)
    axes.set_ylim(len(workloads) - 0.4, -0.6)
    axes.margins(x=0.7 if _is_on_gpu(workloads) else 0.3)
    axes.set_xlabel("Speed-up over the fastest baseline (networks: with the same compilation)")
    axes.set_title(run["machine"]["device"])
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--page", type=Path, help="a docs page, to update with its JSON and chart")
    options = parser.parse_args(arguments)
    run = results.read_results(options.results)
    chart_path = (options.page or options.results).with_suffix(".png")
    text = format_report(run, chart_path.name)
    if options.page:
        update_page(options.page, "results", text)
        results.write_results(options.page.with_suffix(".json"), **run)
    draw_chart(run, chart_path)
    print(text)


if __name__ == "__main__":
    main()
