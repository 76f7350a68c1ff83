"""Measure how often the rig check blames a healthy rig, and how often it names an injected fault.

python -m bench.rig [--poses DIRECTORY] [--seed N]
"""

import re
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.rig.faults import FAULTS
from bench.rig.simulated_rig import SceneSettings, SimulatedRig
from bench.tables import Cells, print_table

_FAULT_FRAME_COUNTS = (100, 300)


class Outcome(NamedTuple):
    settings: SceneSettings
    fault: str | None
    is_diagnosed: bool  # the message has the cause, the camera and the frame
    blames_only_healthy: bool


def check_healthy_rig(seed: int, poses: Path | None) -> Outcome:
    rng = np.random.default_rng(seed)
    scene = SimulatedRig(rng, SceneSettings.draw(rng), poses)
    fault = scene.check(scene.record()).fault
    return Outcome(scene.settings, fault, False, fault is not None)


def check_faulty_rig(kind: str, seed: int, poses: Path | None) -> Outcome:
    """The rig is drawn as a healthy one, but with enough frames and motion to reveal any fault."""
    rng = np.random.default_rng([seed, list(FAULTS).index(kind)])
    frame_count = int(rng.integers(*_FAULT_FRAME_COUNTS))
    settings = SceneSettings.draw(rng)._replace(frame_count=frame_count, fps=30, speed=1)
    scene = SimulatedRig(rng, settings, poses)
    points, expected = FAULTS[kind](scene, int(rng.integers(settings.view_count)))
    fault = scene.check(points).fault
    named = {int(view) for view in re.findall(r"'cam(\d+)'", fault or "")}
    # With two cameras, most faults are relative, and so either camera may be named.
    blames_only_healthy = bool(named) and expected.view not in {*named, None}
    blames_only_healthy &= settings.view_count > 2
    if settings.view_count == 2 and "sync" in expected.pattern:
        expected = expected._replace(view=None)
    return Outcome(settings, fault, expected.matches(fault or ""), blames_only_healthy)


def _tabulate_false_alarms(seeds: range, poses: Path | None) -> Iterator[Cells]:
    yield "seed", "cameras", "people", "frames", "false alarm"
    alarm_count = 0
    for seed in seeds:
        settings, fault, *_ = check_healthy_rig(seed, poses)
        if fault:
            alarm_count += 1
            yield seed, settings.view_count, settings.person_count, settings.frame_count, fault
    yield "all", "", "", "", f"{alarm_count} of {len(seeds)}"


def _tabulate_detections(seeds: range, poses: Path | None) -> Iterator[Cells]:
    yield f"fault, in {len(seeds)} rigs", "stopped", "diagnosed", "only healthy cameras named"
    for kind in FAULTS:
        _, faults, diagnosed, misattributed = zip(
            *(check_faulty_rig(kind, seed, poses) for seed in seeds), strict=True
        )
        yield kind, sum(map(bool, faults)), sum(diagnosed), sum(misattributed)


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--poses", type=Path, help="a pose bank at 30 Hz; default: procedural motion")
    add("--seed", type=int, default=10_000, help="the first; thresholds were set on those below")
    add("--healthy", type=int, default=200, help="the number of healthy rigs")
    add("--faulty", type=int, default=20, help="the number of rigs for each fault")
    arguments = parser.parse_args(argv)
    seeds = range(arguments.seed, arguments.seed + max(arguments.healthy, arguments.faulty))
    print_table("Healthy rigs", _tabulate_false_alarms(seeds[: arguments.healthy], arguments.poses))
    if arguments.faulty:
        print_table("Faulty rigs", _tabulate_detections(seeds[: arguments.faulty], arguments.poses))
