"""Loaders of the labeled benchmark datasets, in their commonly distributed layouts."""

from .human36m import read_human36m
from .mpi_inf_3dhp import read_mpi_inf_3dhp
from .panoptic import read_panoptic
from .shelf import read_campus, read_shelf
from .take import Take

__all__ = [
    "Take",
    "read_campus",
    "read_human36m",
    "read_mpi_inf_3dhp",
    "read_panoptic",
    "read_shelf",
]
