"""MPI-INF-3DHP (Mehta et al., 2017): its test set of single views, and its 14-camera takes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.skeleton import HUMAN36M
from pose_kernels.io.files import InputError, wrap_read_errors
from pose_kernels.io.hdf5 import open_hdf5

from .matlab import open_matlab_file
from .take import Take, append_confidence, select_takes

TEST_LABELS = "annot_data.mat"
STUDIO_LABELS = "annot.mat"

# Indices into the 28 studio joints: of Human3.6M's 17, and of the test set's 17.
_FROM_STUDIO = [4, 23, 24, 25, 18, 19, 20, 3, 5, 6, 7, 9, 10, 11, 14, 15, 16]
_TEST_JOINTS = [7, 5, 14, 15, 16, 9, 10, 11, 23, 24, 25, 18, 19, 20, 4, 3, 6]
_FROM_TEST = [_TEST_JOINTS.index(joint) for joint in _FROM_STUDIO]


def read_mpi_inf_3dhp(path: str | Path, subjects: Sequence[str] | None = None) -> list[Take]:
    """Read MPI-INF-3DHP, with Human3.6M's joint names.

    Args:
        path: the dataset's directory, a subdirectory or a label file.
        subjects: subjects or takes. By default the test set if it is present, else all takes.

    Returns:
        Takes in metres. A test take, "TS1" to "TS6", has the valid frames of `univ_annot3` in
        camera coordinates. A studio take such as "S8/Seq1" has `annot3` in world coordinates with
        y up, its cameras, and `annot2` as keypoints.
    """
    path = Path(path)
    files = {_get_take_name(file): file for file in find_labels(path)}
    if not files:
        raise InputError(f"{path}: not MPI-INF-3DHP: found no {TEST_LABELS} or {STUDIO_LABELS}")
    test_names = [name for name in files if files[name].name == TEST_LABELS]
    return [
        (_read_test_take if name in test_names else _read_studio_take)(name, files[name])
        for name in select_takes(path, files, subjects or test_names or None)
    ]


def find_labels(path: Path) -> list[Path]:
    test = [f"{prefix}{TEST_LABELS}" for prefix in ("", "TS*/", "*/TS*/", "*/*/TS*/")]
    studio = [f"{prefix}{STUDIO_LABELS}" for prefix in ("", "Seq*/", "S*/Seq*/", "*/S*/Seq*/")]
    matches = (match for pattern in test + studio for match in sorted(path.glob(pattern)))
    return [path] if path.is_file() else list(matches)


def _get_take_name(file: Path) -> str:
    parent = file.absolute().parent
    return parent.name if file.name == TEST_LABELS else f"{parent.parent.name}/{parent.name}"


def _read_test_take(name: str, path: Path) -> Take:
    with open_hdf5(path, f"MPI-INF-3DHP's {TEST_LABELS}") as file:
        frames = np.flatnonzero(file["valid_frame"][()])
        poses = file["univ_annot3"][()].reshape(-1, 1, len(_TEST_JOINTS), 3)[frames]
    return Take(name, frames, poses[:, :, _FROM_TEST].astype("f4") / 1000, HUMAN36M, (0, -1, 0))


def _read_studio_take(name: str, path: Path) -> Take:
    views, cameras = _read_cameras(path.with_name("camera.calibration"))
    with open_matlab_file(path, f"MPI-INF-3DHP's {STUDIO_LABELS}", "annot2", "annot3") as variables:
        pixels = [view.reshape(len(view), 28, 2) for view in variables["annot2"].ravel()]
        if len(pixels) != len(views):
            raise ValueError(f"annot2 has {len(pixels)} cameras, but the calibration {len(views)}")
        in_camera = variables["annot3"].flat[0]
        count = min(len(in_camera), *map(len, pixels))
        in_camera = in_camera[:count].reshape(count, 1, 28, 3)[:, :, _FROM_STUDIO] / 1000
    poses = (in_camera - cameras.t[0].numpy()) @ cameras.R[0].numpy()
    keypoints = append_confidence(np.stack([view[:count, _FROM_STUDIO] for view in pixels], 1))
    take = Take(name, np.arange(count), poses.astype("f4"), HUMAN36M, (0, 1, 0), views, cameras)
    return take._replace(keypoints=keypoints, keypoint_skeleton=HUMAN36M)


def _read_cameras(path: Path) -> tuple[tuple[str, ...], Cameras]:
    """Parse Skeletool's text format: per camera, a line `name N` and then one line per field."""
    with wrap_read_errors(path, "a Skeletool calibration"):
        blocks: list[dict[str, list[str]]] = []
        for key, *values in filter(None, map(str.split, path.read_text("latin1").splitlines())):
            if key == "name":
                blocks.append({})
            if blocks:
                blocks[-1][key] = values
        K, extrinsics = (
            np.array([block[key] for block in blocks], "f4").reshape(len(blocks), 4, 4)
            for key in ("intrinsic", "extrinsic")
        )
        sizes = np.array([block["size"] for block in blocks], "f4")
        cameras = Cameras(K[:, :3, :3], extrinsics[:, :3, :3], extrinsics[:, :3, 3] / 1000, sizes)
        return tuple(block["name"][0] for block in blocks), cameras
