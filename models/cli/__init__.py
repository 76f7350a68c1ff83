"""The `pose-kernels` command."""

import argparse
from collections.abc import Sequence

from pose_kernels import __version__

from . import check, demo, evaluate, info, predict, train, view
from .exit_status import discard_unread_output, run_command

_COMMANDS = (info, demo, check, predict, view, evaluate, train)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 1 for an `InputError`, 128 + N for signal N."""
    parser = argparse.ArgumentParser(prog="pose-kernels", description="Multi-view 3D human pose.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    try:
        arguments = parser.parse_args(argv)
    finally:
        discard_unread_output()  # the help text
    return run_command(arguments.run, arguments)
