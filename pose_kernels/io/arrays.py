"""Readers of npy and npz files, which reject pickles and check sizes before they decompress."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from .files import wrap_parse_errors
from .limits import check_limit

_BLOCK_BYTES = 2**24


class ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_npy_header(file: IO[bytes]) -> ArrayHeader:
    """Read the header of an npy stream, and leave `file` at the first value."""
    is_version_1 = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    with wrap_parse_errors("npy header", TokenError):
        return ArrayHeader(*read_header(file))


@contextmanager
def open_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    """Yield the archive, if its uncompressed size is within the limit."""
    # zipfile raises RuntimeError for encrypted members and unknown compression methods.
    errors = wrap_parse_errors("zip archive", zipfile.BadZipFile, RuntimeError)
    with errors, zipfile.ZipFile(path) as archive:
        check_limit(path, "bytes per file", sum(x.file_size for x in archive.infolist()))
        yield archive


def read_arrays(path: Path) -> dict[str, NDArray]:
    """Return every array of an npz file. Call it inside `wrap_read_errors`."""
    with open_npz(path) as archive:
        return {name: read_member(archive, name) for name in list_members(archive)}


def list_members(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_member_header(archive: zipfile.ZipFile, name: str) -> ArrayHeader:
    """Return the header of the array `name`, if it agrees with the size of the member."""
    if name not in list_members(archive):
        raise KeyError(name)
    with archive.open(f"{name}.npy") as file:
        header = read_npy_header(file)
    if header.dtype.hasobject:
        raise ValueError(f"{name} is a pickled object array")
    if min(header.shape, default=0) < 0 or header.byte_count > archive.getinfo(file.name).file_size:
        raise ValueError(f"{name} has fewer values than its shape {header.shape}")
    return header


def read_member(archive: zipfile.ZipFile, name: str) -> NDArray:
    read_member_header(archive, name)
    with archive.open(f"{name}.npy") as file:
        return npy.read_array(file, allow_pickle=False)


def iter_member_blocks(archive: zipfile.ZipFile, name: str, rows: list[slice]) -> Iterator[NDArray]:
    """Yield `array[block]` for the consecutive blocks `rows`, decompressing one at a time."""
    with archive.open(f"{name}.npy") as file:
        (_, *row_shape), fortran_order, dtype = read_npy_header(file)
        if fortran_order:  # its rows are not contiguous
            yield from map(read_member(archive, name).__getitem__, rows)
            return
        for block in rows:
            shape = (block.stop - block.start, *row_shape)
            yield np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def split_rows(row_count: int, row_bytes: int) -> list[slice]:
    """Partition `range(row_count)` into blocks of about `_BLOCK_BYTES`."""
    step = max(1, _BLOCK_BYTES // max(1, row_bytes))
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]
