"""Streaming of keypoint tables from CSV, as tools write them and as spreadsheets save them."""

import csv
import math
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import TextIOWrapper
from itertools import batched, islice
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO, cast

import numpy as np

from ..files import open_text, wrap_read_errors
from ..limits import LIMITS, check_limit
from .columns import ColumnLabel, ColumnLayout, parse_column_labels
from .detections import (
    CameraDetections,
    DetectionCollector,
    ScannedSource,
    measure_frame_labels,
    parse_frame_label,
)

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = ",;\t"
_MAX_HEADER_LINES = 200  # with any title and metadata above the header
_VALUES_PER_BLOCK = 2**13
# How spreadsheets, R and pandas write a missing number.
_MISSING = re.compile(r"(?i)|-|n/?a|<na>|null|none|#(n/a|nv|num!|value!|div/0!)")
_NUMERIC = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?%?")
# The first cell of a row that a spreadsheet computes from the others.
_SUMMARY = re.compile(r"(?i)\s*((grand |sub)?totale?|sum|summe|somme|gesamt|mean|average)\W*")
_DIGIT = re.compile(r"\d")


class TableHeader(NamedTuple):
    labels: list[ColumnLabel]  # one per column, up to the last named one
    frame_column: int
    video_column: int | None = None


class TableFormat(NamedTuple):
    name: str
    marker: str  # a cell of the header's last row, as a regular expression
    parse_header: Callable[[Iterator[list[str]]], TableHeader]  # given the rows up to that one
    has_row_per_frame: bool  # else a row per detection

    def find_marker(self, text: str) -> re.Match[str] | None:
        edge = rf"[\r\n{_DELIMITERS}]"
        return re.search(rf'(?i)(?:^|{edge})[ "]{{0,9}}(?:{self.marker})[ "]*(?:$|{edge})', text)


def scan_table(path: Path, format: TableFormat) -> ScannedSource:
    with _open_table(path, format) as table:
        layout = parse_column_labels(path, table.header.labels)
        slot_count, joint_count, _ = layout.indices.shape
        extent = measure_frame_labels(path, table.iter_frame_cells(), joint_count)
    extent = extent._replace(person_count=slot_count * extent.person_count)
    return ScannedSource(extent, lambda: _read_table(path, format, layout))


def _read_table(path: Path, format: TableFormat, layout: ColumnLayout) -> CameraDetections:
    with _open_table(path, format) as table:
        collector = DetectionCollector(path)
        rows = table.iter_values(layout.columns)
        for block in batched(rows, max(1, _VALUES_PER_BLOCK // layout.indices.size)):
            frames, values = zip(*block, strict=True)
            collector.add_block(
                np.asarray(array("q", frames)), layout.gather_points(np.array(values))
            )
        omits_empty_frames = not format.has_row_per_frame
        return collector.build(
            format.name,
            layout.joint_names,
            omits_empty_frames=omits_empty_frames,
            notes=layout.notes,
        )


@contextmanager
def _open_table(path: Path, format: TableFormat) -> Iterator["_Table"]:
    with wrap_read_errors(path, f"a {format.name} file"), open_text(path) as file:
        # Spreadsheets save names in the system's code page. The numbers are ASCII in all of them.
        cast(TextIOWrapper, file).reconfigure(errors="backslashreplace")
        yield _Table(path, file, format)


class _Table:
    """A CSV file that is positioned after its header."""

    def __init__(self, path: Path, file: TextIO, format: TableFormat) -> None:
        self._path, self._file, self._format = path, file, format
        self._record_length, self._is_line_terminated = 0, True
        header_lines = islice(self._iter_lines(), _MAX_HEADER_LINES)
        marked = ((count, x) for count, x in enumerate(header_lines, 1) if format.find_marker(x))
        line_count, marked_line = next(marked, (0, ""))
        if not line_count:
            raise ValueError(f"its header has no {format.marker.replace('.', '_')!r} cell")
        self._delimiter = max(_DELIMITERS, key=marked_line.count)
        file.seek(0)
        self._record_length = 0
        self._rows = self._split_lines(self._iter_lines())
        self.header = format.parse_header(self._iter_header_rows(line_count))

    def iter_frame_cells(self) -> Iterator[str]:
        """Yield each row's frame label, several times faster than `iter_values`."""
        column = self.header.frame_column
        for line in self._iter_lines():
            self._record_length = 0
            if '"' in line:
                cells = next(self._split_lines(iter([line])))
            else:
                cells = line.split(self._delimiter, column + 1)
            if column < len(cells) and _DIGIT.search(cells[column]):
                yield cells[column]

    def iter_values(self, columns: list[int]) -> Iterator[tuple[int, list[float]]]:
        """Yield each row's frame number and the values of its `columns`."""
        labels, frame_column, video_column = self.header
        get_cells, seen_frames, videos = itemgetter(*columns), set(), set()
        number_columns = [frame_column, *columns]
        for row in self._rows:
            self._record_length = 0
            # Empty rows, units, the index name that pandas writes below the header, code fences.
            cells = (row[column] for column in number_columns if column < len(row))
            if not any(map(_DIGIT.search, cells)) or _SUMMARY.fullmatch(row[0]):
                continue
            try:
                row = row if len(row) == len(labels) else self._pad_row(row)
                frame = _parse_frame_cell(row[frame_column].strip())
                if self._format.has_row_per_frame:
                    if frame in seen_frames:
                        raise ValueError(f"duplicate frame {frame}")
                    seen_frames.add(frame)
                if video_column is not None:
                    videos.add(row[video_column])
                    if len(videos) > 1:
                        raise ValueError("a second video starts: export one file per video")
                values = _parse_numbers(get_cells(row))
            except ValueError as error:
                raise ValueError(f"line {self._rows.line_num}: {error}") from error
            yield frame, values

    def _iter_lines(self) -> Iterator[str]:
        max_length = LIMITS["bytes per record"]
        while line := self._file.readline(max_length + 1):
            self._record_length += len(line)
            check_limit(self._path, "bytes per record", self._record_length)
            self._is_line_terminated = line[-1] in "\r\n"
            yield line

    def _split_lines(self, lines: Iterator[str]) -> "Reader":
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)

    def _iter_header_rows(self, line_count: int) -> Iterator[list[str]]:
        while self._rows.line_num < line_count:
            check_limit(self._path, "columns", len(row := next(self._rows)))
            yield [cell.strip() for cell in row]

    def _pad_row(self, row: list[str]) -> list[str]:
        """Return `row` with a cell per label, unless its values may have moved to other columns."""
        labels, cell_count = self.header.labels, len(row)
        if cell_count > len(labels):
            is_shifted = any(_NUMERIC.fullmatch(cell.strip()) for cell in row[len(labels) :])
        else:
            # Spreadsheets and editors omit the empty cells of a row's last joints.
            last, following = labels[cell_count - 1 : cell_count + 1]
            is_inside_joint = (last.individual, last.joint) == (
                following.individual,
                following.joint,
            )
            is_shifted = is_inside_joint or not self._is_line_terminated
        if is_shifted:
            raise ValueError(
                f"truncated or corrupt row: expected {len(labels)} cells, got {cell_count}"
            )
        return row + [""] * (len(labels) - cell_count)


def _parse_frame_cell(cell: str) -> int:
    """Parse a frame number, also as 12.0 or 1.2e1, or the image name that labels have."""
    if cell.isdecimal():
        return int(cell)
    return parse_frame_label(_parse_number(cell) if _NUMERIC.fullmatch(cell) else cell)


def _parse_numbers(cells: Sequence[str]) -> list[float]:
    try:
        return [float(cell or "nan") for cell in cells]
    except ValueError:
        values = [_parse_number(cell.strip()) for cell in cells]
    # With both decimal marks in one row, "1,234" could be either 1234 or 1.234.
    with_comma = next((x for x in cells if x.rfind(",") > x.rfind(".")), None)
    with_point = next((x for x in cells if x.rfind(".") > x.rfind(",")), None)
    if with_comma and with_point:
        raise ValueError(
            f"{with_comma!r} and {with_point!r} have different decimal marks: save the numbers "
            "without thousands separators"
        )
    return values


def _parse_number(cell: str) -> float:
    """Parse a number with a decimal point or comma, or a percentage. Missing numbers are NaN."""
    if _MISSING.fullmatch(cell):
        return math.nan
    number = cell.removesuffix("%")
    # If it has both marks, the first separates thousands.
    if number.rfind(",") > number.rfind("."):
        number = number.replace(".", "").replace(",", ".")
    try:
        return float(number.replace(",", "")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        raise ValueError(f"{cell!r} is not a number") from None
