"""A reader of MATLAB files older than version 7.3."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from numpy.typing import NDArray

from pose_kernels.io.files import wrap_read_errors

_HDF5_MAJOR_VERSION = 2


@contextmanager
def open_matlab_file(path: Path, content: str, *names: str) -> Iterator[dict[str, NDArray]]:
    """Yield the variables `names`. A parse error in the block becomes an `InputError` on `path`."""
    from scipy.io.matlab import MatReadError, loadmat, matfile_version  # slow to import

    errors = (MatReadError, NotImplementedError, AttributeError, zlib.error)
    with wrap_read_errors(path, content, *errors), path.open("rb") as file:
        # SciPy's own message asks for h5py, which would not help here.
        if matfile_version(file)[0] == _HDF5_MAJOR_VERSION:
            raise ValueError("MATLAB 7.3's HDF5 format is unsupported: save it again with -v7")
        yield loadmat(file, variable_names=names)
