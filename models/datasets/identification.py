"""Identification of the dataset in a file or directory."""

import zipfile
from pathlib import Path

from pose_kernels.io.files import InputError, wrap_read_errors

from . import human36m, mpi_inf_3dhp, panoptic, shelf


def identify_dataset(path: Path) -> str:
    """Return "shelf", "campus", "panoptic", "human36m", "mpi-inf-3dhp" or "poses"."""
    if not path.exists():
        raise InputError(f"{path}: No such file or directory")
    if path.is_dir():
        if (path / shelf.LABELS).exists():
            return identify_dataset(path / shelf.LABELS)
        if (path / human36m.LABELS).exists():
            return "human36m"
        if panoptic.find_labels(path):
            return "panoptic"
        if mpi_inf_3dhp.find_labels(path):
            return "mpi-inf-3dhp"
        raise InputError(
            f"{path}: no labels found: expected {shelf.LABELS}, {human36m.LABELS}, "
            f"{panoptic.LABELS}, {mpi_inf_3dhp.TEST_LABELS} or {mpi_inf_3dhp.STUDIO_LABELS}"
        )
    if path.name in (mpi_inf_3dhp.TEST_LABELS, mpi_inf_3dhp.STUDIO_LABELS):
        return "mpi-inf-3dhp"
    if path.suffix.lower() != ".npz":
        return "campus" if shelf.is_campus(path) else "shelf"
    with wrap_read_errors(path, "an npz file"), zipfile.ZipFile(path) as archive:
        return "poses" if "poses.npy" in archive.namelist() else "human36m"
