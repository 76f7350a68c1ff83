"""The entry point of `pose-kernels`, which handles signals while torch is imported.

It is outside `pose_kernels`, since importing any module there imports torch first.
"""

import os
import signal
import sys


def main() -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_immediately)
    from pose_kernels.models import cli

    return cli.main()


def _exit_immediately(number: int, _: object) -> None:
    """No file is open yet, and an exception inside torch's import can abort the process."""
    print(f"pose-kernels: stopped by {signal.Signals(number).name}", file=sys.stderr, flush=True)
    os._exit(128 + number)
