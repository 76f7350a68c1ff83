"""OpenSim's TRC: one person's markers at a constant rate, in metres, with y up."""

import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..geometry.skeleton import BODY_25, SKELETONS, Skeleton, convert_poses
from .files import InputError, atomic_write, iterate_numbered_paths, wrap_read_errors
from .limits import check_limit
from .pose_tracks import LENGTH_FORMAT, PoseTracks
from .trc_rows import RowGrid, make_row_grid

# As in Pose2Sim's marker sets.
_MARKER_NAMES = {
    name: name.title().replace("Left_", "L").replace("Right_", "R").replace("_", "")
    for skeleton in SKELETONS.values()
    for name in skeleton.joint_names
} | {"pelvis": "Hip", "head_top": "Head", "upper_neck": "Neck"}
_BODY_25_MARKER_NAMES = _MARKER_NAMES | {"pelvis": "CHip"}
_MAX_AXIS_COSINE = 0.9  # above it, the world's x is too close to `up` to define a horizontal axis
# A file that exceeds both limits would consist almost entirely of gaps.
_MAX_ROWS_PER_FRAME, _MAX_SPARSE_ROW_COUNT = 100, 10_000
# Follows the name in the main file's first line, and precedes the other files' checksums.
_CHECKSUM_LABEL = " with track files of CRC-32"
_MAX_LINE_BYTES = 2**24


class _MarkerTrack(NamedTuple):
    names: list[str]  # (M,)
    frames: NDArray  # (N,) ascending
    positions: NDArray  # (N, M, 3), NaN in gaps


def write_trc(path: Path, tracks: PoseTracks, source_skeleton: Skeleton | None) -> list[Path]:
    """Write the longest track to `path`, and each other one to a sibling NAME_P<id>.trc.

    Call `check_track_files` first: existing siblings are replaced, or renamed to *.bak.
    """
    rows, slots = np.nonzero(tracks.track_id >= 0)
    if not len(rows):
        raise InputError(f"{path}: a TRC file needs at least one track, and there is none")
    order = np.lexsort((tracks.frames[rows], tracks.track_id[rows, slots]))
    ids, starts = np.unique(tracks.track_id[rows, slots][order], return_index=True)
    groups = dict(zip(ids, np.split(order, starts[1:]), strict=True))
    longest_id, *other_ids = sorted(groups, key=lambda track_id: -len(groups[track_id]))
    paths = {i: path.with_stem(f"{path.stem}_P{i}") for i in other_ids} | {longest_id: path}

    joints = Skeleton("joints", tuple(map(str, tracks.joint_names)))
    marker_set = _add_trunk_joints(joints)
    is_body_25 = {*(source_skeleton or joints).joint_names} == {*BODY_25.joint_names}
    names = _make_marker_names(marker_set, _BODY_25_MARKER_NAMES if is_body_25 else _MARKER_NAMES)
    axes = _compute_y_up_axes((0, 0, 1) if tracks.up is None else tracks.up)
    grid, measured, checksums = make_row_grid(tracks.frames), tracks.measured, ""
    # No file is replaced until all are written.
    with ExitStack() as files:
        for track_id, track_path in paths.items():
            index = rows[groups[track_id]], slots[groups[track_id]]
            poses = np.where(measured[index][..., None], tracks.poses[index], np.nan).astype(float)
            positions = convert_poses(poses, joints, marker_set) @ axes.T
            positions[..., 1] -= tracks.floor or 0
            track = _MarkerTrack(names, tracks.frames[index[0]], positions)
            note = _CHECKSUM_LABEL + checksums if checksums and track_path == path else ""
            checksum = 0
            with files.enter_context(atomic_write(track_path)) as file:
                for line in _format_lines(track_path, note, track, grid, float(tracks.fps or 0)):
                    file.write(data := f"{line}\n".encode(errors="replace"))
                    checksum = zlib.crc32(data, checksum)
            checksums += f" {checksum:08x}"
        _rename_to_backups({*list_track_files(path)} - {*paths.values()})
    return [path, *(paths[track_id] for track_id in other_ids)]


def list_track_files(path: Path) -> list[Path]:
    """Return the existing siblings NAME_P<id>.trc of `path`."""
    # A file system may ignore case.
    pattern = re.compile(rf"{re.escape(path.stem)}_P(\d+){re.escape(path.suffix)}", re.IGNORECASE)
    with wrap_read_errors(path.parent, "a directory"):
        matches = filter(None, (pattern.fullmatch(entry.name) for entry in path.parent.iterdir()))
        siblings = sorted({path.with_stem(f"{path.stem}_P{match[1]}") for match in matches})
    return [sibling for sibling in siblings if sibling.exists() or sibling.is_symlink()]


def check_track_files(path: Path) -> None:
    """Raise `InputError` unless each sibling of `path` was written with it, and is unchanged."""
    checksums = []
    with suppress(OSError), path.open("rb") as file:
        checksums = file.readline(_MAX_LINE_BYTES).partition(_CHECKSUM_LABEL.encode())[2].split()
    for sibling in list_track_files(path):
        with wrap_read_errors(sibling, "a TRC file"):
            if not sibling.is_file() or b"%08x" % zlib.crc32(sibling.read_bytes()) not in checksums:
                raise InputError(
                    f"{sibling}: cannot write {path.name} beside it: it is named like one of that "
                    "output's track files, but has other content. Move it, or use another name"
                )


def _rename_to_backups(paths: set[Path]) -> None:
    for path in paths:
        backups = iterate_numbered_paths(path.with_name(f"{path.name}.bak"))
        path.rename(next(backup for backup in backups if not backup.exists()))


def _add_trunk_joints(joints: Skeleton) -> Skeleton:
    """Add the neck and pelvis, which COCO lacks and by which Pose2Sim's models are scaled."""
    if not joints.is_human:
        return joints
    present = _make_marker_names(joints, _MARKER_NAMES)
    added = [joint for joint in ("neck", "pelvis") if _MARKER_NAMES[joint] not in present]
    return Skeleton("markers", (*joints.joint_names, *added))


def _make_marker_names(joints: Skeleton, standard_names: dict[str, str]) -> list[str]:
    names: list[str] = []
    for joint in joints.joint_names:
        # OpenSim splits names at white space, and a spreadsheet would evaluate a formula.
        name = re.sub(r"\s|^[=+\-@\"]|^$", "_", standard_names.get(joint, joint))
        while name in names:
            name += "_"
        names.append(name)
    return names


def _compute_y_up_axes(up: NDArray | tuple[int, ...]) -> NDArray:
    """Return the rows x, y, z, with y along `up` and x as close as possible to the world's x."""
    y = np.asarray(up, float) / np.linalg.norm(up)
    z = np.cross([1, 0, 0] if abs(y[0]) < _MAX_AXIS_COSINE else [0, 1, 0], y)
    z /= np.linalg.norm(z)
    return np.stack([np.cross(y, z), y, z])


def _format_lines(
    path: Path, note: str, track: _MarkerTrack, grid: RowGrid, fps: float
) -> Iterator[str]:
    frame_indices = grid.frames.searchsorted(track.frames)
    filled_numbers = grid.row_numbers[frame_indices]
    row_count = int(filled_numbers[-1] - filled_numbers[0]) + 1
    frame_count = int(frame_indices[-1] - frame_indices[0]) + 1
    if row_count > max(_MAX_ROWS_PER_FRAME * frame_count, _MAX_SPARSE_ROW_COUNT):
        raise InputError(
            f"{path}: a TRC file has a constant rate, so these {frame_count:,} frames from "
            f"{track.frames[0]} to {track.frames[-1]} need {row_count:,} rows: write a .csv or .npz"
        )
    check_limit(path, "frames", row_count)
    marker_count = len(track.names)
    header = {
        "DataRate": f"{fps / grid.period:.10g}",
        "CameraRate": f"{fps:.10g}",
        "NumFrames": row_count,
        "NumMarkers": marker_count,
        "Units": "m",
        "OrigDataRate": f"{fps:.10g}",
        "OrigDataStartFrame": filled_numbers[0],
        "OrigNumFrames": row_count,
    }
    yield f"PathFileType\t4\t(X/Y/Z)\t{' '.join(path.name.split())}{note}"
    yield "\t".join(header)
    yield "\t".join(map(str, header.values()))
    yield "Frame#\tTime" + "".join(f"\t{name}\t\t" for name in track.names)
    yield "\t" + "".join(f"\tX{n}\tY{n}\tZ{n}" for n in range(1, marker_count + 1))
    yield ""
    row_format, gap = f"\t{LENGTH_FORMAT}" * (3 * marker_count), "\tNaN" * (3 * marker_count)
    numbers = filled_numbers[0] + np.arange(row_count)
    times, indices = grid.interpolate_frames(numbers) / fps, filled_numbers.searchsorted(numbers)
    for number, time, index in zip(numbers, times, indices, strict=True):
        cells = gap
        if filled_numbers[index] == number:
            cells = row_format % tuple(track.positions[index].ravel().tolist())
        yield f"{number}\t{time:.6f}{cells.replace('nan', 'NaN')}"
