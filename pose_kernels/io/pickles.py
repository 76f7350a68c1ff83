"""A restricted unpickler for containers, numbers, text and numpy arrays. It executes no code."""

import io
import math
import pickle
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from .arrays import open_npz, read_npy_header
from .files import wrap_parse_errors, wrap_read_errors

# A corrupt pickle can raise these, besides the errors that `wrap_read_errors` always converts.
_ERRORS = (pickle.UnpicklingError, MemoryError)
# Python 2 wrote array bytes as text, which only Latin-1 decodes losslessly.
_ENCODING = "latin1"


def read_pickle(path: str | Path) -> Any:
    path = Path(path)
    with wrap_read_errors(path, "a pickle of plain data", *_ERRORS), path.open("rb") as file:
        return _Unpickler(file, encoding=_ENCODING).load()


def parse_pickle(data: bytes) -> Any:
    """Unpickle `data`, such as an HDF5 attribute. Call it inside `wrap_read_errors`."""
    with wrap_parse_errors("pickle", *_ERRORS):
        return _Unpickler(io.BytesIO(data), encoding=_ENCODING).load()


def read_pickled_npz(path: str | Path) -> dict[str, Any]:
    """Return the entries of an npz file. 0-d object arrays, such as saved dicts, are unwrapped."""
    entries = {}
    with wrap_read_errors(Path(path), "an npz file", *_ERRORS), open_npz(Path(path)) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                entries[member.removesuffix(".npy")] = _read_npy(file)
    return entries


def _read_npy(file: IO[bytes]) -> Any:
    shape, _, dtype = read_npy_header(file)
    if not dtype.hasobject:
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
    array = _Unpickler(file, encoding=_ENCODING).load()
    return array if shape else array.item()


class _DtypeProxy:
    """A proxy for a dtype, whose pickled state could make numpy interpret bytes as pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufSUO":
            raise ValueError(f"unsupported array dtype {self.dtype}")

    def __setstate__(self, state: tuple) -> None:
        _, byte_order, *_ = state
        self.dtype = self.dtype.newbyteorder(byte_order)


class _CheckedArray(np.ndarray):
    """An array that checks its item count against its shape when it is unpickled."""

    def __new__(cls, *_: Any) -> "_CheckedArray":
        return np.empty(0).view(cls)

    def __setstate__(self, state: Any) -> None:
        version, shape, proxy, fortran, items = state
        if proxy.dtype.hasobject and len(items) != math.prod(shape):
            raise ValueError(f"an object array of shape {shape} has {len(items)} items")
        super().__setstate__((version, shape, proxy.dtype, fortran, items))


def _load_array(buffer: Any, proxy: _DtypeProxy, shape: Any, order: Any, axes: Any = None) -> Any:
    array = np.frombuffer(buffer, proxy.dtype)
    if axes is None:
        return array.reshape(shape, order=order)
    return array.reshape(shape).transpose(axes)


def _load_scalar(proxy: _DtypeProxy, raw: bytes | str) -> Any:
    return np.frombuffer(raw.encode("latin1") if isinstance(raw, str) else raw, proxy.dtype)[0]


_ALLOWED_GLOBALS: dict[str, Any] = {
    "numpy.dtype": _DtypeProxy,
    "numpy.ndarray": _CheckedArray,
    "numpy.core.multiarray._reconstruct": _CheckedArray,
    "numpy.core.multiarray.scalar": _load_scalar,
    "numpy.core.numeric._frombuffer": _load_array,
    # Protocols 0 to 2 encode bytes with these two.
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "builtins.bytes": lambda: b"",
    "builtins.dict": dict,
    "builtins.list": list,
    "builtins.set": set,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": defaultdict,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        requested = f"{module}.{name}"
        key = requested.replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        if key not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"the pickled global {requested!r} is not allowed")
        return _ALLOWED_GLOBALS[key]
