"""Overwrite protection: a command replaces no input, and no file that it was not told to write."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pose_kernels.geometry import Skeleton
from pose_kernels.io import InputError, PoseTracks, write_poses
from pose_kernels.io.files import atomic_write, check_writable, iterate_numbered_paths
from pose_kernels.io.poses import is_pose_file
from pose_kernels.io.trc import list_track_files
from pose_kernels.io.trc_rows import make_row_grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_INPUT_DEPTH = 3  # no reader descends further into a directory
_HEAD_BYTES = 4096


def check_output(path: Path, inputs: Iterable[Path | None]) -> None:
    """Raise `InputError` if `path` is not writable, or if writing it could replace an input.

    Args:
        path: the output file.
        inputs: the command's input files and directories; None for an absent option. A directory
            stands for every file in it that has an input format and is not an earlier output.
    """
    check_writable(path)
    if not path.exists():
        return
    for source in filter(None, inputs):
        if source.is_file() and source.samefile(path):
            raise InputError(f"{path}: cannot write: it is the input {source}")
        if source.is_dir() and _could_be_input(path) and _contains_file(source, path):
            raise InputError(f"{path}: cannot write: it is a file of the input directory {source}")


def check_suffix(path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        listed = " or ".join(filter(None, [", ".join(suffixes[:-1]), suffixes[-1]]))
        raise InputError(f"{path}: the output's name must end in {listed}")


def choose_default_output(path: Path, command: str) -> Path:
    """Return the first of `path`, NAME-2, NAME-3, ... that is unused, or that `command` wrote."""

    def is_available(candidate: Path) -> bool:
        if not os.path.lexists(candidate):
            return True
        return candidate.is_file() and _make_signature(command).encode() in _read_head(candidate)

    return next(filter(is_available, iterate_numbered_paths(path)))


def save_figure(path: Path, figure: "Figure", command: str) -> None:
    """Write a PNG that `choose_default_output` recognizes."""
    with atomic_write(path) as file:
        figure.savefig(file, format="png", metadata={"Software": _make_signature(command)})
    print(f"Wrote {path}")


def save_poses(path: Path, tracks: PoseTracks, source_skeleton: Skeleton) -> list[Path]:
    """Call `write_poses`, and report a TRC file's reduced rate and the files that it renamed."""
    if path.suffix.lower() != ".trc":
        return write_poses(path, tracks)
    earlier = list_track_files(path)
    written = write_poses(path, tracks, source_skeleton)
    if renamed := [file.name for file in earlier if file not in written]:
        print(f"Renamed the previous run's other tracks to *.bak: {', '.join(renamed)}")
    if tracks.fps and (period := make_row_grid(tracks.frames).period) > 1:
        print(
            f"Frame numbers are {period:.4g} apart, so the TRC has {tracks.fps / period:.4g} rows "
            "per second. For timestamps, --fps is their rate: 1000 for milliseconds"
        )
    return written


def _make_signature(command: str) -> str:
    """Return the PNG's Software field, or the page's generator."""
    return f"Written by pose-kernels {command}"


def _read_head(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_HEAD_BYTES)
    return b""


def _is_metrics_file(path: Path) -> bool:
    return _read_head(path).startswith(b'{\n  "dataset": ')


# The output formats that inputs have too, each with the test for an earlier output.
_OUTPUT_TESTS: dict[str, Callable[[Path], bool]] = {
    ".npz": is_pose_file,
    ".csv": is_pose_file,
    ".json": _is_metrics_file,
}


def _could_be_input(path: Path) -> bool:
    is_output = _OUTPUT_TESTS.get(path.suffix.lower())
    # A link's target may have any format.
    return not is_output(path) if is_output else path.resolve().suffix != path.suffix


def _contains_file(directory: Path, file: Path, depth: int = _MAX_INPUT_DEPTH) -> bool:
    """Whether `directory` has `file` or a link to it, within `depth` levels."""
    with suppress(OSError), os.scandir(directory) as entries:
        expected = file.stat()
        for entry in entries:
            # A broken link is skipped.
            with suppress(OSError):
                if entry.is_dir():
                    if depth > 1 and _contains_file(Path(entry), file, depth - 1):
                        return True
                elif os.path.samestat(entry.stat(), expected):
                    return True
    return False
