"""How every command ends: one line and a status for bad input, a signal or a closed pipe."""

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pose_kernels.io import InputError

from .flags import insert_flags

_SIGNAL_STATUS_BASE = 128  # a shell's status for a signal is this plus its number
_SIGPIPE_STATUS = 141


def run_command(run: Callable[[Namespace], None], arguments: Namespace) -> int:
    """Call `run`, and return the exit status."""
    received: list[signal.Signals] = []
    try:
        with _interrupt_on_signals(received):
            run(arguments)
            sys.stdout.flush()
    # Libraries convert a KeyboardInterrupt to other exceptions: Lightning to SystemExit.
    except BaseException as error:
        if received or isinstance(error, KeyboardInterrupt):
            stop_signal = received[0] if received else signal.SIGINT
            print(f"pose-kernels: stopped by {stop_signal.name}", file=sys.stderr)
            return _SIGNAL_STATUS_BASE + stop_signal
        if isinstance(error, BrokenPipeError):
            return _SIGPIPE_STATUS
        if not isinstance(error, InputError):
            raise
        discard_unread_output()  # in a shared log, the error must come last
        print(f"pose-kernels: {insert_flags(str(error), arguments)}", file=sys.stderr)
        return 1
    finally:
        discard_unread_output()
    return 0


def discard_unread_output() -> None:
    """Flush stdout. If its pipe is closed, redirect it, or the flush at exit prints an error."""
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _interrupt_on_signals(received: list[signal.Signals]) -> Iterator[None]:
    """Record SIGINT and SIGTERM, and raise `KeyboardInterrupt`, which removes temporary files."""

    def interrupt(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        raise KeyboardInterrupt

    previous = {}
    with suppress(ValueError):  # only the main thread can set handlers
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                previous[number] = signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
