"""CMU Panoptic (Joo et al.), with the frames and bodies that VoxelPose scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry.skeleton import PANOPTIC15, PANOPTIC19
from pose_kernels.io.files import InputError, read_json_object, wrap_read_errors

from .take import Take, select_takes

LABELS = "hdPose3d_stage1_coco19"
VIEWS = ("00_03", "00_06", "00_12", "00_13", "00_23")
TEST_STEP = 12
# Neighboring frames are nearly identical, so training skips some, unless a sequence is short.
_TRAINING_STEP, _MIN_SUBSAMPLED_FILE_COUNT = 3, 300
_MIN_CONFIDENCE = 0.1
_ROOT = PANOPTIC15.joint_names.index("pelvis")


class Split(NamedTuple):
    title: str
    training: tuple[str, ...]
    test: tuple[str, ...]

    def describe(self) -> str:
        return f"{self.title}, which tests on {', '.join(self.test)}"


# Each trains on a test sequence of the other.
SPLITS = {
    "voxelpose": Split(
        "VoxelPose's",
        training=(
            *("160422_ultimatum1", "160224_haggling1", "160226_haggling1", "161202_haggling1"),
            *("160906_ian1", "160906_ian2", "160906_ian3"),
            *("160906_band1", "160906_band2", "160906_band3"),
        ),
        test=("160906_pizza1", "160422_haggling1", "160906_ian5", "160906_band4"),
    ),
    "ctp": Split(
        "CTP's",
        training=("160226_haggling1", "160422_haggling1", "170915_office1", "160906_ian1"),
        test=("160224_haggling1", "160422_ultimatum1"),
    ),
}
DEFAULT_SPLIT = "voxelpose"


def read_panoptic(
    path: str | Path,
    sequences: Sequence[str] | None = None,
    step: int = TEST_STEP,
    split: str = DEFAULT_SPLIT,
) -> list[Take]:
    """Read CMU Panoptic.

    Args:
        path: one sequence's directory, or a directory of sequences.
        sequences: their names; by default the only sequence, or else the test sequences.
        step: the stride over the label files. Frames without a body are then dropped.
        split: "voxelpose" or "ctp", whose test sequences differ.

    Returns:
        One take per sequence, in metres with y down.
    """
    path = Path(path)
    paths = find_sequences(path)
    if sequences is None and len(paths) > 1:
        sequences = SPLITS[split].test
    return [_read_take(name, paths[name], step) for name in select_takes(path, paths, sequences)]


def read_training_takes(path: Path, split: str) -> list[Take]:
    """Read those training sequences of `split` that exist, or the only sequence unless it tests."""
    paths, (title, training, test) = find_sequences(path), SPLITS[split]
    selected = [x for x in paths if x in training or (len(paths) == 1 and x not in test)]
    if not selected:
        raise InputError(
            f"{path}: {title} split trains on {', '.join(training)}, but found only "
            f"{', '.join(sorted(paths))}: check `split`"
        )
    takes = []
    for name in sorted(selected):
        is_short = len(_list_files(paths[name])) < _MIN_SUBSAMPLED_FILE_COUNT
        takes.append(_read_take(name, paths[name], 1 if is_short else _TRAINING_STEP))
    return takes


def find_sequences(path: Path) -> dict[str, Path]:
    """Return each sequence's label directory, by the sequence's name."""
    if not (paths := {labels.absolute().parent.name: labels for labels in find_labels(path)}):
        raise InputError(f"{path}: not CMU Panoptic: found no directory {LABELS}")
    return paths


def find_labels(path: Path) -> list[Path]:
    return [path] if path.name == LABELS else [*path.glob(LABELS), *path.glob(f"*/{LABELS}")]


def _list_files(directory: Path) -> list[Path]:
    return sorted(directory.rglob("body3DScene_*.json"))


def _read_take(name: str, directory: Path, step: int) -> Take:
    files = _list_files(directory)[::step]
    frames = {}
    for file in files:
        with wrap_read_errors(file, "a Panoptic label file"):
            if len(bodies := _read_bodies(file)):
                frames[int(file.stem.removeprefix("body3DScene_"))] = bodies
    if not frames:
        raise InputError(f"{directory}: none of the body3DScene files that were read has a body")
    max_count = max(map(len, frames.values()))
    poses = np.full((len(frames), max_count, len(PANOPTIC15), 3), np.nan)
    for row, bodies in enumerate(frames.values()):
        poses[row, : len(bodies)] = bodies
    return Take(name, np.array(list(frames)), poses, PANOPTIC15, up=(0, -1, 0))


def _read_bodies(file: Path) -> NDArray:
    rows = [body["joints19"] for body in read_json_object(file)["bodies"]]
    joints = np.array(rows, float).reshape(len(rows), len(PANOPTIC19), 4)[:, : len(PANOPTIC15)]
    is_labeled = joints[..., 3] > _MIN_CONFIDENCE
    return np.where(is_labeled[..., None], joints[..., :3] / 100, np.nan)[is_labeled[:, _ROOT]]
