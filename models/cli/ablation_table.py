"""Run Hourglass-GCN's ablations at reduced size. The same command resumes an interrupted run."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from ..training.ablations import ABLATIONS, LEARNING_RATE, AblationStudy
from .arguments import parse_positive_float, parse_positive_int
from .exit_status import run_command


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--poses", type=Path, required=True, help="the pose bank's directory")
    parser.add_argument("--out", type=Path, required=True, help="receives a directory per run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--only", nargs="+", choices=ABLATIONS, default=list(ABLATIONS))
    parser.add_argument("--epochs", type=parse_positive_int, default=20)
    parser.add_argument("--steps-per-epoch", type=parse_positive_int, default=100)
    parser.add_argument("--learning-rate", type=parse_positive_float, default=LEARNING_RATE)
    arguments = parser.parse_args(argv)
    if min(arguments.seeds) < 0:
        parser.error(f"--seeds must not be negative, got {min(arguments.seeds)}")
    if status := run_command(_print_table, arguments):
        sys.exit(status)


def _print_table(arguments: Namespace) -> None:
    schedule = arguments.epochs, arguments.steps_per_epoch, arguments.learning_rate
    study = AblationStudy(arguments.poses, *schedule)
    print("| Run | Paper | Each view | By seed | Views averaged |\n|---|---|---|---|---|")
    for name in arguments.only:
        errors = [study.run_ablation(name, seed, arguments.out) for seed in arguments.seeds]
        per_view, averaged = zip(*errors, strict=True)
        by_seed = ", ".join(f"{error:.1f}" for error in per_view)
        cells = f"{mean(per_view):.1f} | {by_seed} | {mean(averaged):.1f}"
        print(f"| {name} | {ABLATIONS[name].paper_mpjpe or ''} | {cells} |", flush=True)
