"""A background process that writes to a log file and is stopped at a deadline."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
_SIGINT_TIMEOUT_SECONDS = 4


class LoggedProcess:
    def __init__(
        self, name: str, command: Sequence[object], directory: Path, environment: Mapping[str, str]
    ) -> None:
        self.name, self.log = name, directory / f"{name}.log"
        self.command = [str(argument) for argument in command]
        self.start_time, self.stopped = time.monotonic(), False
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self.command,
                cwd=REPOSITORY_ROOT,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def wait(self, deadline: float, until: Callable[[], bool] = lambda: False) -> None:
        """Wait for the process to exit or for `until()`. Stop it at the monotonic `deadline`."""
        while self.process.poll() is None and not until():
            if time.monotonic() > deadline:
                self.stop()
            time.sleep(0.02)

    def stop(self) -> None:
        """Send SIGINT, so that pytest writes its report, then kill the process group."""
        if self.process.poll() is not None:
            return
        self.stopped = True
        self.process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_SIGINT_TIMEOUT_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def describe_exit(self) -> str:
        status = self.process.wait()
        if status < 0:
            return f"killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exit status {status}"

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")
