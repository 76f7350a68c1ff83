"""The layout of a table that has a column per individual, joint and coordinate."""

from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..limits import check_limit
from .pairing import format_name_list

_COMPONENTS = {"x": 0, "y": 1, "likelihood": 2, "score": 2}
# The indices of the two constant columns that `gather_points` appends.
_NAN_COLUMN, _ONE_COLUMN = -2, -1
# DeepLabCut stores landmarks that belong to no animal under this individual.
_LANDMARKS = "single"


class ColumnLabel(NamedTuple):
    individual: Hashable
    joint: str
    coordinate: str


class ColumnLayout(NamedTuple):
    columns: list[int]  # (C,) the columns that are read
    indices: NDArray  # (N, J, 3) each value's index into `columns`, or a constant column
    joint_names: list[str]
    notes: tuple[str, ...]

    def gather_points(self, values: NDArray) -> NDArray:
        """Return the (R, N, J, 3) keypoints of rows whose `columns` have the (R, C) `values`."""
        constants = np.broadcast_to([np.nan, 1.0], (len(values), 2))
        return np.concatenate([values, constants], 1)[:, self.indices]


def parse_column_labels(path: Path, labels: Iterable[ColumnLabel]) -> ColumnLayout:
    """Find the x, y and confidence columns among `labels`, and ignore all others."""
    individuals: dict[Hashable, dict[str, dict[int, int]]] = {}
    joints_with_z = set()
    for column, (individual, joint, coordinate) in enumerate(labels):
        if (component := _COMPONENTS.get(coordinate.lower())) is not None:
            joints = individuals.setdefault(individual, {})
            if joints.setdefault(joint, {}).setdefault(component, column) != column:
                raise ValueError(f"its header repeats {joint}'s {coordinate}")
            check_limit(path, "people per image", len(individuals))
            check_limit(path, "joints", len(joints))
        elif coordinate.lower() == "z":
            joints_with_z.add(joint)
    notes: tuple[str, ...] = ()
    if len(individuals) > 1 and (landmarks := individuals.pop(_LANDMARKS, None)):
        notes = (f"Skipped the landmarks that belong to no animal ({format_name_list(landmarks)})",)
    names = list(dict.fromkeys(name for joints in individuals.values() for name in joints))
    if not names:
        raise ValueError("its header has no x and y columns")
    check_limit(path, "joints", len(names))

    columns: list[int] = []
    indices = np.full((len(individuals), len(names), 3), [_NAN_COLUMN, _NAN_COLUMN, _ONE_COLUMN])
    for slot, joints in enumerate(individuals.values()):
        for joint_index, name in enumerate(names):
            if name in joints and not {0, 1} <= joints[name].keys():
                raise ValueError(f"{name} has no {'y' if 0 in joints[name] else 'x'} column")
            if name in joints and name in joints_with_z and 2 not in joints[name]:
                raise ValueError(f"{name} has x, y and z: expected a camera's 2D keypoints")
            for component, column in joints.get(name, {}).items():
                indices[slot, joint_index, component] = len(columns)
                columns.append(column)
    return ColumnLayout(columns, indices, names, notes)
