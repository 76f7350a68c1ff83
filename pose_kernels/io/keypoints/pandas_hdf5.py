"""A pandas DataFrame with multi-level columns in HDF5, in the "fixed" or the "table" layout.

pandas reads these files through PyTables, which unpickles their attributes without restriction.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..hdf5 import get_member, read_labels
from ..limits import check_limit
from ..pickles import parse_pickle

_PANDAS_TYPES = ("frame", "frame_table")
# Booleans, such as Anipose's "interpolated", are bit fields, which h5py lists as unsigned.
_NUMBER_KINDS = "fi"


class StoredFrame(NamedTuple):
    """A DataFrame's numeric columns. Its functions need the file to be open."""

    columns: list[tuple[str, ...]]  # (C,) each column's label in each level
    row_count: int
    read_index: Callable[[slice], NDArray]  # to (R,) numbers or bytes, of the last level
    read_values: Callable[[slice], NDArray]  # to (R, C)


def find_stored_frame(file: Any) -> StoredFrame | None:
    """Return the first DataFrame with multi-level columns in the `h5py.File`, or None."""
    for name in file:
        group = get_member(file, name)
        if (pandas_type := _get_text_attribute(group, "pandas_type")) in _PANDAS_TYPES:
            frame = _open_fixed(group) if pandas_type == "frame" else _open_table(group)
            if frame.columns:
                return frame
    return None


def _get_text_attribute(member: Any, name: str) -> str | None:
    value = member.attrs.get(name)
    return value.decode() if isinstance(value, bytes) else value


def _open_fixed(group: Any) -> StoredFrame:
    """Open the layout with a dataset per dtype, and per level a dataset of names and of codes."""
    columns: list[tuple[str, ...]] = []
    blocks = []
    for block in range(group.attrs["nblocks"]):
        values, key = get_member(group, f"block{block}_values"), f"block{block}_items"
        if values.dtype.kind in _NUMBER_KINDS and (
            level_count := group.attrs.get(f"{key}_nlevels")
        ):
            check_limit(Path(group.file.filename), "columns", len(columns) + values.shape[-1])
            levels = [_read_level(group, key, level) for level in range(level_count)]
            if values.ndim != 2 or values.shape[1] != len(levels[0]):
                raise ValueError(f"{len(levels[0])} columns have values of shape {values.shape}")
            columns += zip(*levels, strict=True)
            blocks.append(values)

    # Labelled images have their path in three levels, of which the last is the file name.
    last_level = group.attrs.get("axis1_nlevels", 0) - 1
    index = get_member(group, f"axis1_label{last_level}" if last_level >= 0 else "axis1")
    names = np.array(read_labels(group, f"axis1_level{last_level}")) if last_level >= 0 else None
    return StoredFrame(
        columns,
        len(index),
        lambda rows: index[rows] if names is None else names[index[rows]],
        lambda rows: np.concatenate([values[rows] for values in blocks], 1),
    )


def _read_level(group: Any, key: str, level: int) -> list[str]:
    names = read_labels(group, f"{key}_level{level}")
    return [str(names[code]) for code in read_labels(group, f"{key}_label{level}")]


def _open_table(group: Any) -> StoredFrame:
    """Open the layout with one record per row, whose column labels are pickled attributes."""
    table = get_member(group, "table")
    columns: list[tuple[str, ...]] = []
    fields = []
    for field in table.dtype.names:
        if field.startswith("values_block_") and table.dtype[field].base.kind in _NUMBER_KINDS:
            labels = parse_pickle(table.attrs[f"{field}_kind"])
            if table.dtype[field].shape != (len(labels),):
                raise ValueError(f"{len(labels)} columns have values of type {table.dtype[field]}")
            if all(isinstance(label, tuple) for label in labels):
                columns += [tuple(_check_name(name) for name in label) for label in labels]
                fields.append(field)
    return StoredFrame(
        columns,
        len(table),
        lambda rows: table[rows, "index"],
        lambda rows: np.concatenate([table[rows, field] for field in fields], 1),
    )


def _check_name(name: Any) -> str:
    # A pickle can nest shared references whose text is exponentially longer than the file.
    if not isinstance(name, str | int | float | np.generic):
        raise ValueError(f"a column label is a {type(name).__name__}, expected text")
    return str(name)
