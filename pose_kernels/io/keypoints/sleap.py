"""SLEAP's analysis files: CSV with a row per instance, and HDF5 with a slot per track."""

import json
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import split_rows
from ..hdf5 import get_member, open_hdf5, read_labels
from ..limits import check_limit
from .columns import ColumnLabel
from .csv_tables import TableFormat, TableHeader, scan_table
from .detections import CameraDetections, DetectionCollector, Extent, ScannedSource

_CONTENT = "a SLEAP analysis file"
_FRAME_COLUMN = "frame.idx"
# sleap-io's layout with a row per frame prefixes each column with its instance.
_POINT_COLUMN = re.compile(r"(?is)(?:(inst\d+)\.)?(.+)\.(x|y|z|score)")
_AXES = ("frame", "track", "node", "xy")
_MATLAB_AXES = ("track", "xy", "node", "frame")


def scan_sleap_csv(path: Path) -> ScannedSource:
    extent, read = scan_table(path, SLEAP_CSV)
    return ScannedSource(extent, lambda: _score_user_labels(read()))


def _parse_csv_header(rows: Iterator[list[str]]) -> TableHeader:
    (row,) = deque(rows, maxlen=1)
    while not row[-1]:
        row.pop()
    points = [_POINT_COLUMN.fullmatch(cell) for cell in row]
    # Not every score belongs to a joint: instance.score has no x and y.
    joints = {match[2] for match in points if match and match[3].lower() != "score"}
    labels = [
        ColumnLabel(*match.groups())
        if match and match[2] in joints
        else ColumnLabel(None, cell, "")
        for cell, match in zip(row, points, strict=True)
    ]

    def find_column(pattern: str) -> int | None:
        return next((i for i, cell in enumerate(row) if re.fullmatch(pattern, cell, re.I)), None)

    if (frame_column := find_column(_FRAME_COLUMN)) is None:
        raise ValueError("its header has no 'frame_idx' cell")
    return TableHeader(labels, frame_column, find_column("video_(path|idx)"))


SLEAP_CSV = TableFormat("SLEAP CSV", _FRAME_COLUMN, _parse_csv_header, has_row_per_frame=False)


def _score_user_labels(detections: CameraDetections) -> CameraDetections:
    """Give confidence 1 to the points that a user placed, which have no score."""
    confidence = detections.points[..., 2]
    confidence[np.isnan(confidence)] = 1
    return detections


def is_sleap_analysis(file: Any) -> bool:
    return "node_names" in file and "tracks" in file and 2 in get_member(file, "tracks").shape


def scan_sleap_hdf5(path: Path) -> ScannedSource:
    with open_hdf5(path, _CONTENT) as file:
        names = read_labels(file, "node_names")
        axes = _get_axes(tracks := get_member(file, "tracks"), len(names))
        frame_count, track_count = (tracks.shape[axes.index(axis)] for axis in ("frame", "track"))
        check_limit(path, "frames", frame_count)
        check_limit(path, "bytes per record", tracks.nbytes // max(1, frame_count))
        # Tracking errors create many short tracks, so the track count is no count of people.
        person_count = 1
        occupancy = get_member(file, "track_occupancy") if "track_occupancy" in file else None
        if occupancy is not None and occupancy.shape == (frame_count, track_count):
            blocks = (occupancy[rows] for rows in split_rows(frame_count, 8 * track_count))
            person_count = max((int(np.count_nonzero(x, 1).max()) for x in blocks), default=1)
    extent = Extent(frame_count, person_count, len(names))
    return ScannedSource(extent, lambda: _read_hdf5(path, axes, names))


def _get_axes(tracks: Any, node_count: int) -> list[str]:
    """Return the names of the axes of `tracks`. SLEAP writes `_MATLAB_AXES`, or their reverse."""
    stored = [json.loads(tracks.attrs["dims"])] if "dims" in tracks.attrs else []
    for axes in stored or (_MATLAB_AXES, _MATLAB_AXES[::-1]):
        sizes = dict(zip(axes, tracks.shape, strict=False))
        if tracks.ndim == len(_AXES) and (sizes["node"], sizes["xy"]) == (node_count, 2):
            return list(axes)
    raise ValueError(f"tracks has shape {tracks.shape}, expected (tracks, 2, {node_count}, frames)")


def _read_hdf5(path: Path, axes: list[str], names: list[str]) -> CameraDetections:
    with open_hdf5(path, _CONTENT) as file:
        tracks, collector = get_member(file, "tracks"), DetectionCollector(path)
        scores = get_member(file, "point_scores") if "point_scores" in file else None
        score_axes = [axis for axis in axes if axis != "xy"]
        expected_shape = tuple(tracks.shape[axes.index(axis)] for axis in score_axes)
        if scores is not None and scores.shape != expected_shape:
            raise ValueError(f"point_scores has shape {scores.shape}, expected {expected_shape}")
        frame_count = tracks.shape[axes.index("frame")]
        for rows in split_rows(frame_count, tracks.nbytes // max(1, frame_count)):
            points = _read_frames(tracks, axes, rows)
            if scores is not None:
                points = np.concatenate(
                    [points, _read_frames(scores, score_axes, rows)[..., None]], -1
                )
            collector.add_block(np.arange(rows.start, rows.stop), points)
        return _score_user_labels(collector.build("SLEAP HDF5", names))


def _read_frames(dataset: Any, axes: list[str], rows: slice) -> NDArray:
    """Return the frames `rows` of `dataset`, with its `axes` in the order of `_AXES`."""
    block = dataset[tuple(rows if axis == "frame" else slice(None) for axis in axes)]
    return block.transpose([axes.index(axis) for axis in _AXES if axis in axes])
