"""A run's per-epoch metrics, as a CSV file and as a plot."""

import csv
import io
from pathlib import Path

from pose_kernels.io.files import atomic_write

# The keys are "epoch" and "step", which count completed ones, "train/NAME" and "held_out/NAME".
MetricRow = dict[str, float]


def write_metrics_csv(path: Path, rows: list[MetricRow]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, _list_columns(rows))
    writer.writeheader()
    writer.writerows({key: f"{value:.8g}" for key, value in row.items()} for row in rows)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode())


def plot_curves(path: Path, rows: list[MetricRow]) -> None:
    from matplotlib.figure import Figure

    names = [key.partition("/")[2] for key in _list_columns(rows) if key.startswith("held_out/")]
    figure = Figure((3.5 * len(names), 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for split in ("train", "held_out"):
            logged = [row for row in rows if f"{split}/{name}" in row]
            values = [row[f"{split}/{name}"] for row in logged]
            axes.plot([row["epoch"] for row in logged], values, ".-", label=split)
        low, high = axes.dataLim.intervaly
        axes.set(title=name, xlabel="epoch", yscale="log" if high > 10 * low > 0 else "linear")
        axes.legend()
    with atomic_write(path) as file:
        figure.savefig(file, format="png")


def _list_columns(rows: list[MetricRow]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))
