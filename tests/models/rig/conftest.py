import numpy as np
import pytest

from tests.models.rig.simulation import (
    RigRecording,
    draw_random_cameras,
    make_walking_poses,
    simulate_recording,
)


@pytest.fixture(scope="session")
def recording():
    """Two synthetic people in four cameras, with detector noise."""
    rng = np.random.default_rng(0)
    return simulate_recording(draw_random_cameras(rng, 4), make_walking_poses(rng, 48, 2), rng)


@pytest.fixture(scope="session")
def beam(data_dir):
    return RigRecording.from_files(
        data_dir / "pose2sim/Calib_scene.toml", data_dir / "pose2sim/pose"
    )


@pytest.fixture(scope="session")
def shelf(data_dir):
    directory = data_dir / "shelf"
    return RigRecording.from_files(
        directory / "calibration_shelf.json", directory / "openpose_body25"
    )
