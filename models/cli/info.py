"""List the back ends, with the reason for each that is unavailable."""

from argparse import ArgumentParser, Namespace

import torch

from pose_kernels import __version__, backend_report


def add_arguments(parser: ArgumentParser) -> None:
    """The command has no arguments."""


def run(arguments: Namespace) -> None:
    print(f"pose_kernels {__version__}, torch {torch.__version__}")
    for backend in backend_report():
        state = "available" if backend.available else "unavailable"
        print(f"{backend.name:<10} {state:<12} {backend.detail}")
