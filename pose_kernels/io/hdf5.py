"""HDF5 files, including MATLAB 7.3's. h5py is optional, so only this module imports it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .files import InputError, wrap_read_errors
from .limits import check_limit


@contextmanager
def open_hdf5(path: Path, content: str) -> Iterator[Any]:
    """Yield the `h5py.File` at `path`. Errors in the block pass through `wrap_read_errors`."""
    try:
        import h5py
    except ModuleNotFoundError as error:
        raise InputError(f"{path}: HDF5 files need h5py: install pose-kernels[hdf5]") from error
    with wrap_read_errors(path, content, RuntimeError), h5py.File(path, "r") as file:
        yield file


def get_member(group: Any, name: str) -> Any:
    """Return the group or dataset `name` of `group`, if it is within the file and its limits."""
    import h5py

    if (link := group.get(name, getlink=True)) is None:
        raise KeyError(name)
    # Links, virtual datasets and external storage would read any file that they name.
    if not isinstance(link, h5py.HardLink):
        raise ValueError(f"{name!r} is a link")
    if isinstance(member := group[name], h5py.Dataset):
        if member.is_virtual or member.external:
            raise ValueError(f"{name!r} is stored in another file")
        storage = member.id.get_create_plist()
        for code, *_, label in map(storage.get_filter, range(storage.get_nfilters())):
            if not h5py.h5z.filter_avail(code):
                raise ValueError(f"h5py lacks its {label.decode()} compression: save it with zlib")
        check_limit(Path(group.file.filename), "bytes per file", member.nbytes)
    return member


def read_labels(group: Any, name: str) -> list[Any]:
    """Return the 1D dataset `name` of a few names or numbers. Bytes are decoded as UTF-8."""
    dataset = get_member(group, name)
    check_limit(Path(group.file.filename), "bytes per record", dataset.nbytes)
    return [x.decode() if isinstance(x, bytes) else x for x in dataset[:].tolist()]
