import re
import sys

import pytest

from pose_kernels.io import InputError
from pose_kernels.models import cli, datasets

# A MATLAB 7.3 file starts with 124 bytes of text, the version 0x0200 and the byte-order mark.
MATLAB_73_HEADER = b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM"


@pytest.fixture
def labels_without_h5py(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    path = tmp_path / "TS1" / "annot_data.mat"
    path.parent.mkdir()
    path.write_bytes(MATLAB_73_HEADER)
    return path


def test_missing_h5py_names_the_file_and_the_extra(labels_without_h5py):
    message = rf"^{re.escape(str(labels_without_h5py))}: .*install pose-kernels\[hdf5\]$"
    with pytest.raises(InputError, match=message):
        datasets.read_mpi_inf_3dhp(labels_without_h5py.parent)


def test_evaluate_reports_missing_h5py_in_one_line(labels_without_h5py, capsys):
    labels = str(labels_without_h5py.parent)
    assert cli.main(["evaluate", "--labels", labels, "--model", "hourglass-gcn"]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("install pose-kernels[hdf5]")


def test_unexpected_matlab_73_file_raises_with_conversion_advice(tmp_path):
    (tmp_path / "actorsGT.mat").write_bytes(MATLAB_73_HEADER)
    with pytest.raises(InputError, match=r"MATLAB 7\.3.*-v7"):
        datasets.read_shelf(tmp_path)
