"""Signals and closed pipes."""

import os
import signal
import subprocess
import sys

import pytest

from pose_kernels.io.files import atomic_write
from pose_kernels.models.cli import info, main
from tests.doc_examples import REPOSITORY_ROOT

SIGNAL_DURING_IMPORT = """
import signal, sys
from pose_kernels_launcher import main

class SignalingFinder:
    def find_spec(name, *_):
        if name == "pose_kernels":
            signal.raise_signal(int(sys.argv[1]))

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, SignalingFinder)
main()
"""

parametrize_signal = pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)]
)


@pytest.fixture(autouse=True)
def _handle_sigint():
    """A shell starts background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@parametrize_signal
def test_signal_during_a_write_prints_one_line_and_leaves_no_file(
    tmp_path, monkeypatch, capsys, number, status
):
    def write_until_signal(arguments):
        with atomic_write(tmp_path / "poses.npz"):
            signal.raise_signal(number)

    handler = signal.getsignal(number)
    monkeypatch.setattr(info, "run", write_until_signal)
    assert main(["info"]) == status
    assert capsys.readouterr().err == f"pose-kernels: stopped by {number.name}\n"
    assert not list(tmp_path.iterdir()) and signal.getsignal(number) == handler


@parametrize_signal
def test_signal_during_training_prints_one_line(tmp_path, monkeypatch, capfd, number, status):
    from pose_kernels.models.training.loop import _TrainingModule

    command = ["train", "--model=hourglass-gcn", "--preset=paper", "--set=widths=[8,8,8]"]
    command += [f"--out={tmp_path}", "--epochs=1", "--steps-per-epoch=1", "--batch-size=4"]
    monkeypatch.setattr(
        _TrainingModule, "on_train_batch_start", lambda *_: signal.raise_signal(number)
    )
    # The second run replaces the curves that the first left without a checkpoint.
    for _ in range(2):
        assert main(command) == status
        assert capfd.readouterr().err == f"pose-kernels: stopped by {number.name}\n"
    assert [path.name for path in tmp_path.rglob("*.*")] == ["metrics.csv"]


@parametrize_signal
def test_signal_during_the_imports_prints_one_line(number, status):
    command = [sys.executable, "-c", SIGNAL_DURING_IMPORT, str(number.value)]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (
        status,
        f"pose-kernels: stopped by {number.name}\n",
    )


def test_closed_pipe_prints_nothing(monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["info"]) == 141
    assert capsys.readouterr().err == ""
