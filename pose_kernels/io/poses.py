"""Pose files: npz (read and write), CSV and TRC (write only)."""

import csv
import io
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..geometry import Cameras, Skeleton
from .arrays import read_arrays
from .files import InputError, atomic_write, check_writable, wrap_read_errors
from .pose_tracks import LENGTH_FORMAT, PoseTracks
from .trc import check_track_files, write_trc

# Readers ignore unknown arrays, so adding an array does not change the version.
# The exception is version 2's `fisheye`, without which the distortion would be misread.
FORMAT_VERSION = 2
_REQUIRED_CAMERA_ARRAYS = ("K", "R", "t", "image_size")
_OPTIONAL_CAMERA_ARRAYS = ("distortion", "fisheye")
_CSV_HEADER = re.compile(rb"(\xef\xbb\xbf)?frame,(time,)?track_id,.*_z\"?,")
_MAX_HEADER_BYTES = 4096


def check_poses_output(path: str | Path, fps: float | None = None) -> None:
    """Raise the `InputError` that `write_poses` would raise for `path` and `tracks.fps`."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".npz", ".csv", ".trc"):
        raise InputError(f"{path}: the output's name must end in .npz, .csv or .trc")
    if suffix == ".trc" and fps is None:
        raise InputError(f"{path}: a TRC file needs the frame rate: pass `fps`")
    check_writable(Path(path))
    if suffix == ".trc":
        check_track_files(Path(path))


def is_pose_file(path: Path) -> bool:
    """Whether `path` has the arrays or the header of an npz or CSV file from `write_poses`."""
    with suppress(OSError, zipfile.BadZipFile), path.open("rb") as file:
        if _CSV_HEADER.match(file.readline(_MAX_HEADER_BYTES)):
            return True
        return {"format_version.npy", "poses.npy"} <= set(zipfile.ZipFile(file).namelist())
    return False


def write_poses(
    path: str | Path, tracks: PoseTracks, source_skeleton: Skeleton | None = None
) -> list[Path]:
    """Write tracked poses atomically.

    Args:
        path: the output file. Its suffix, .npz, .csv or .trc, selects the format.
        tracks: the poses, in metres. TRC requires `tracks.fps`.
        source_skeleton: the detector's skeleton, which selects a TRC file's marker names. By
            default, that of `tracks.joint_names`.

    Returns:
        The files written: `path`, and for TRC one more per additional track.
    """
    check_poses_output(path, tracks.fps)
    tracks.check_fields()
    path = Path(path)
    if path.suffix.lower() == ".trc":
        return write_trc(path, tracks, source_skeleton)
    (_write_npz if path.suffix.lower() == ".npz" else _write_csv)(path, tracks)
    return [path]


def read_poses(path: str | Path) -> PoseTracks:
    """Read tracked poses.

    Args:
        path: an npz file from `write_poses`.

    Returns:
        The tracks, in metres. Optional fields that the file lacks are None.
    """
    path = Path(path)
    if path.suffix.lower() in (".csv", ".trc"):
        raise InputError(f"{path}: poses are read from npz files only")
    with wrap_read_errors(path, "a pose_kernels pose file"):
        arrays: dict[str, Any] = read_arrays(path)
        if (version := arrays["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{path}: format_version {version} needs a newer release")
        for name in arrays.keys() & {"floor", "fps", "camera_names"}:
            arrays[name] = arrays[name].tolist()
        arrays["cameras"] = None
        if "K" in arrays:
            fields = {name: arrays[name] for name in _REQUIRED_CAMERA_ARRAYS}
            fields |= {name: arrays.get(name) for name in _OPTIONAL_CAMERA_ARRAYS}
            arrays["cameras"] = Cameras(**fields)
        values = PoseTracks._field_defaults | arrays
        tracks = PoseTracks(*(values[name] for name in PoseTracks._fields))
        tracks.check_fields()
    return tracks


def _write_npz(path: Path, tracks: PoseTracks) -> None:
    arrays: dict[str, Any] = tracks._asdict()
    if cameras := arrays.pop("cameras"):
        names = _REQUIRED_CAMERA_ARRAYS + _OPTIONAL_CAMERA_ARRAYS
        fields = {name: getattr(cameras, name) for name in names}
        arrays |= {name: x.numpy(force=True) for name, x in fields.items() if x is not None}
    present = {name: value for name, value in arrays.items() if value is not None}
    version = FORMAT_VERSION if np.any(present.get("fisheye", False)) else 1
    with atomic_write(path) as file:
        np.savez_compressed(file, format_version=version, **present)


def _write_csv(path: Path, tracks: PoseTracks) -> None:
    """Write one row per person and frame."""
    poses = np.where(tracks.measured[..., None], tracks.poses, np.nan)
    all_fields = {
        **{axis: (poses[..., i], LENGTH_FORMAT) for i, axis in enumerate("xyz")},
        "confidence": (tracks.confidence, "%.3f"),
        "residual": (tracks.residual, LENGTH_FORMAT),
        "views": (tracks.views, "%d"),
    }
    fields = {name: (x, spec) for name, (x, spec) in all_fields.items() if x is not None}
    names = [_escape_formula(f"{joint!s}_{key}") for joint in tracks.joint_names for key in fields]
    row_format = ",".join([spec for _, spec in fields.values()] * len(tracks.joint_names))
    # Without a byte-order mark, Excel misreads non-ASCII names.
    encoding = "utf-8" if "".join(names).isascii() else "utf-8-sig"
    with atomic_write(path) as file, io.TextIOWrapper(file, encoding, newline="") as text:
        csv.writer(text).writerow(["frame", *["time"] * bool(tracks.fps), "track_id", *names])
        for row, slot in np.argwhere(tracks.track_id >= 0):
            frame = tracks.frames[row]
            time = f"{frame / tracks.fps:.6f}," if tracks.fps else ""
            values = np.array([array[row, slot] for array, _ in fields.values()]).T.ravel()
            cells = (row_format % tuple(values.tolist())).replace("nan", "")
            text.write(f"{frame},{time}{tracks.track_id[row, slot]},{cells}\r\n")


def _escape_formula(name: str) -> str:
    """Prevent formula injection in spreadsheets: joint names come from input files."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
