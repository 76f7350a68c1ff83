"""Time both papers' networks on the ops and on plain PyTorch: `python -m bench.steps`."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench import measure
from bench.networks.cases import TINY_PAPER_CTP
from bench.networks.plain_layers import LINEARS, PREMULTIPLIED, replace_layers, use_plain_ops
from bench.ops.graph_conv_cases import GraphConvCase
from bench.tables import format_duration, format_machine, format_table, update_page
from pose_kernels.models import CTP, HourglassGCN
from pose_kernels.models.data import PoseBank
from pose_kernels.models.training.paper_ctp import PAPER_CTP
from pose_kernels.models.training.paper_gcn import PAPER_GCN
from pose_kernels.models.training.recipe import Recipe

_CONVOLUTIONS = ("aten::convolution", "aten::convolution_backward")
_TINY_NETWORKS: dict[str, Callable[[], Any]] = {
    "Hourglass-GCN": functools.partial(HourglassGCN.preset, "paper", widths=(8, 8, 8)),
    "CTP": functools.partial(CTP.preset, "paper", **TINY_PAPER_CTP),
}


class Task(NamedTuple):
    name: str
    recipe: Recipe
    batch_size: int
    training: bool
    rounds: int


TASKS = (
    Task("Hourglass-GCN", PAPER_GCN, PAPER_GCN.batch_size, training=True, rounds=7),
    Task("Hourglass-GCN", PAPER_GCN, PAPER_GCN.batch_size, training=False, rounds=9),
    Task("Hourglass-GCN", PAPER_GCN, 1, training=False, rounds=15),
    Task("CTP", PAPER_CTP, 1, training=True, rounds=2),
)


def _make_step(task: Task, plain: bool, compiled: bool, tiny: bool) -> Callable[[], Tensor]:
    """Return inference, or a whole training step: batch generation, losses, backward and Adam."""
    torch.manual_seed(0)
    recipe, bank = task.recipe, PoseBank.make_walk_cycle()
    network = (_TINY_NETWORKS[task.name] if tiny else recipe.make_network)()
    network = network if task.training else network.fuse_for_inference()
    if plain and not compiled:
        replace_layers(network, [*GraphConvCase.formulations, PREMULTIPLIED], list(LINEARS))
    elif plain:
        # The choice is fixed, so that the compiler's cache serves the next run.
        is_batched = task.batch_size > 1
        graph_conv, linear = ("loop", "convolution") if is_batched else ("products", "linear")
        replace_layers(network, [graph_conv], [linear])
    optimizer = recipe.make_optimizer(network, recipe.learning_rate)
    use_layers: Any = use_plain_ops if plain else contextlib.nullcontext

    def make_batch() -> Any:
        return recipe.simulate_batch(bank, np.random.default_rng(0), 1 if tiny else task.batch_size)

    def run_training_step() -> Tensor:
        with use_layers():
            loss = recipe.compute_losses(network, make_batch())["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def run_inference(batch: Any) -> Tensor:
        with use_layers(), torch.no_grad():
            return network(batch.inputs)

    if compiled:
        network.compile(fullgraph=True, dynamic=False, backend="eager" if tiny else "inductor")
    return run_training_step if task.training else functools.partial(run_inference, make_batch())


def _profile_step(step: measure.Call) -> tuple[int, float]:
    """Return one call's peak memory in bytes, and the fraction of its time in convolutions."""
    times: list[float] = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        peak = measure.measure_peak_bytes(lambda: times.append(measure.time_call(step)))
    microseconds = sum(e.cpu_time_total for e in profile.key_averages() if e.key in _CONVOLUTIONS)
    return peak, microseconds / 1e6 / times[0]


def _measure_task(task: Task, compiles: bool, tiny: bool) -> Iterator[list[str]]:
    # CTP's step has shapes that depend on the data, and little but convolutions to compile.
    modes = (False, True) if compiles and task.name != "CTP" else (False,)
    steps = {
        name + ", compiled" * compiled: _make_step(task, name == "plain", compiled, tiny)
        for name in ("ops", "plain")
        for compiled in modes
    }
    outputs = {}
    for name, step in steps.items():
        torch.manual_seed(0)  # for the same dropout
        outputs[name] = step()
    torch.testing.assert_close(outputs["plain"], outputs["ops"], rtol=1e-3, atol=1e-4)
    times = measure.time_interleaved(steps, 1 if tiny else task.rounds, 0 if tiny else 0.02)
    plain_time = min(times[name] for name in times if name.startswith("plain"))
    mode = "training step" if task.training else "inference"
    for name, step in steps.items():
        peak, fraction = _profile_step(step)
        yield [
            f"{task.name}, {mode}, batch {task.batch_size}",
            name,
            format_duration(1e6 * times[name]),
            f"**{plain_time / times[name]:.2f}×**" if name.startswith("ops") else "",
            f"{peak / 1e6:,.0f}",
            f"{fraction:.0%}" if task.name == "CTP" else "",
        ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add: Any = parser.add_argument
    add("--networks", nargs="+", choices=list(_TINY_NETWORKS), default=list(_TINY_NETWORKS))
    add("--eager", action="store_true", help="skip torch.compile")
    add("--tiny", action="store_true", help="minimal sizes, for a smoke test")
    add("--page", type=Path, help="a docs page, to update with the table")
    options = parser.parse_args(arguments)
    measure.raise_recompile_limit()
    header = ["Task", "Layers", "Time", "Speed-up", "Peak, MB", "In convolutions"]
    tasks = [task for task in TASKS if task.name in options.networks]
    rows = [row for task in tasks for row in _measure_task(task, not options.eager, options.tiny)]
    text = f"{format_machine(measure.describe_machine('cpu'))}\n\n{format_table(header, rows)}"
    print(text)
    if options.page:
        update_page(options.page, "networks", text)


if __name__ == "__main__":
    main()
