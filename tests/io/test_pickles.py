import pickle
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from pose_kernels.io import InputError
from pose_kernels.io.pickles import read_pickle, read_pickled_npz

DTYPES = st.sampled_from(["f4", "f8", ">f4", "i8", "u1", "?", "U3"])


class FileCreator:
    """Creates a file if it is unpickled without restrictions."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@given(arrays(DTYPES, array_shapes(min_dims=0, min_side=0)), st.integers(0, 5), st.integers(0, 2))
def test_arrays_round_trip_in_every_protocol_and_layout(tmp_path, array, protocol, axis):
    if axis < array.ndim:
        array = np.moveaxis(array, axis, 0)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([array, array.T], protocol))
    for loaded, saved in zip(read_pickle(tmp_path / "a.pkl"), [array, array.T], strict=True):
        assert loaded.shape == saved.shape
        np.testing.assert_array_equal(loaded, saved)


@pytest.mark.parametrize("module", [b"numpy.core.", b"numpy._core."])
def test_containers_and_scalars_round_trip_from_numpy_1_and_2(tmp_path, module):
    saved = OrderedDict(a=defaultdict(list, b=[np.float32(1.5), np.int64(2)]), c={(1, "x")})
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(saved, 2).replace(b"numpy._core.", module))
    assert read_pickle(tmp_path / "a.pkl") == saved


def test_npz_dictionaries_and_arrays_are_read(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", nested={"S9": [np.eye(2)]}, plain=np.arange(3))
    entries = read_pickled_npz(tmp_path / "a.npz")
    assert entries["nested"]["S9"][0].tolist() == [[1, 0], [0, 1]]
    assert entries["plain"].tolist() == [0, 1, 2]


def test_no_code_is_executed(tmp_path):
    marker = tmp_path / "marker"
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"0_300": FileCreator(marker)}))
    np.savez(tmp_path / "a.npz", positions_3d={"S9": FileCreator(marker)})
    for read, name in ((read_pickle, "a.pkl"), (read_pickled_npz, "a.npz")):
        with pytest.raises(InputError, match=rf"{name}: .*global '_?io.open' is not allowed"):
            read(tmp_path / name)
    assert not marker.exists()


@given(st.floats(0, 0.99))
def test_truncated_file_raises(tmp_path, fraction):
    saved = {"0_300": [{"pred": np.ones((17, 3))}]}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(saved))
    np.savez_compressed(tmp_path / "a.npz", saved=saved)
    for read, path in ((read_pickle, tmp_path / "a.pkl"), (read_pickled_npz, tmp_path / "a.npz")):
        path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
        with pytest.raises(InputError, match=path.name):
            read(path)
