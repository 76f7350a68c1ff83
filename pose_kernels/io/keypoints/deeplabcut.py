"""DeepLabCut's CSV and HDF5: predictions or labels, of one animal or several."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import split_rows
from ..hdf5 import open_hdf5
from .columns import ColumnLabel, ColumnLayout, parse_column_labels
from .csv_tables import TableFormat, TableHeader
from .detections import (
    CameraDetections,
    DetectionCollector,
    Extent,
    ScannedSource,
    parse_frame_label,
)
from .pandas_hdf5 import StoredFrame, find_stored_frame

_CONTENT = "a DeepLabCut HDF5 file"
_LEVELS = ("scorer", "individuals", "bodyparts", "coords")
_PATH_CELLS = 3  # labels may split an image's path into directory, video and file name


def _parse_csv_header(rows: Iterator[list[str]]) -> TableHeader:
    levels: dict[str, list[str]] = {}
    for row in rows:
        if level := next((cell.lower() for cell in row if cell.lower() in _LEVELS), None):
            levels[level] = row
    if "bodyparts" not in levels:
        raise ValueError("its header has no 'bodyparts' row")
    frame_column = [cell.lower() for cell in levels["coords"]].index("coords")
    is_named = [
        any(row[x] for row in levels.values() if x < len(row))
        for x in range(max(map(len, levels.values())))
    ]
    width = len(is_named) - is_named[::-1].index(True)
    if is_named[frame_column + 1 : frame_column + _PATH_CELLS + 1] == [False, False, True]:
        frame_column += _PATH_CELLS - 1

    def pad_row(row: list[str]) -> list[str]:
        return row[:width] + [""] * (width - len(row))

    def fill_merged_cells(row: list[str]) -> Iterator[str]:
        """A spreadsheet saves merged cells as one name followed by empty cells."""
        return accumulate(pad_row(row), lambda previous, cell: cell or previous)

    individuals, joints = (
        fill_merged_cells(levels.get(x, [])) for x in ("individuals", "bodyparts")
    )
    labels = list(map(ColumnLabel, individuals, joints, pad_row(levels["coords"])))
    return TableHeader(labels, frame_column)


DEEPLABCUT_CSV = TableFormat("DeepLabCut CSV", "coords", _parse_csv_header, has_row_per_frame=True)


def is_deeplabcut_hdf5(file: Any) -> bool:
    frame = find_stored_frame(file)
    return frame is not None and any(label[-1] == "x" for label in frame.columns)


def scan_deeplabcut_hdf5(path: Path) -> ScannedSource:
    with open_hdf5(path, _CONTENT) as file:
        frame = _get_stored_frame(file)
        # The levels are the scorer, the individual if there are several, the joint and x, y, ...
        labels = (ColumnLabel(x[-3] if len(x) > 2 else None, x[-2], x[-1]) for x in frame.columns)
        layout = parse_column_labels(path, labels)
    extent = Extent(frame.row_count, layout.indices.shape[0], len(layout.joint_names))
    return ScannedSource(extent, lambda: _read_hdf5(path, layout))


def _get_stored_frame(file: Any) -> StoredFrame:
    if (frame := find_stored_frame(file)) is None:
        raise ValueError("it has no pandas table with bodyparts and coords")
    return frame


def _read_hdf5(path: Path, layout: ColumnLayout) -> CameraDetections:
    with open_hdf5(path, _CONTENT) as file:
        frame, collector = _get_stored_frame(file), DetectionCollector(path)
        for rows in split_rows(frame.row_count, 8 * max(len(frame.columns), layout.indices.size)):
            labels = (
                x.decode() if isinstance(x, bytes) else x for x in frame.read_index(rows).tolist()
            )
            frames = np.fromiter(map(parse_frame_label, labels), np.int64)
            values = frame.read_values(rows)[:, layout.columns]
            collector.add_block(frames, layout.gather_points(values))
        detections = collector.build("DeepLabCut HDF5", layout.joint_names, notes=layout.notes)
        if len(detections.frames) < frame.row_count:
            raise ValueError("two rows have the same frame number")
        return detections
