"""Fit the built-in poses' Gaussian mixture to a pose bank."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from ..data import PoseBank
from ..data.prior import fit_prior
from .exit_status import run_command
from .outputs import check_output, check_suffix


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser("python -m pose_kernels.models.data.prior", description=__doc__)
    parser.add_argument("bank", type=Path, help="the pose bank's directory")
    parser.add_argument("file", type=Path, help="the .npz file to write")
    if status := run_command(_run, parser.parse_args(argv)):
        sys.exit(status)


def _run(arguments: Namespace) -> None:
    check_suffix(arguments.file, ".npz")
    check_output(arguments.file, [arguments.bank])
    fit_prior(PoseBank.load(arguments.bank), arguments.file)
