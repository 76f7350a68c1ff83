"""Files that earlier releases wrote must load completely. They are beside POSE_KERNELS_DATA."""

import csv
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from pose_kernels.io import read_poses
from pose_kernels.models import cli
from pose_kernels.models.ctp import Heatmaps
from pose_kernels.models.network import Network
from tests.random_cameras import make_random_cameras

POSES = "poses.npz"
CTP_WEIGHTS = "ctp-paper.safetensors"
GCN_WEIGHTS = "run/hourglass-gcn-paper.safetensors"
GCN_OUTPUTS = "hourglass-gcn-paper-outputs.npz"
CHECKPOINT = "run/checkpoint/last.ckpt"
CURVES = "run/curves/metrics.csv"
TRAIN_COMMAND = [
    *("train", "--model=hourglass-gcn", "--preset=paper", "--set=widths=[8,8,8]"),
    *("--epochs=2", "--steps-per-epoch=2", "--batch-size=8"),
]


@pytest.fixture
def release_directory(data_dir):
    return data_dir.parent / "released" / "0.2.0"


def read_curves(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_every_file_has_a_test(release_directory):
    paths = release_directory.rglob("*")
    files = {str(path.relative_to(release_directory)) for path in paths if path.is_file()}
    assert files == {POSES, CTP_WEIGHTS, GCN_WEIGHTS, GCN_OUTPUTS, CHECKPOINT, CURVES}


def test_every_array_of_the_pose_file_is_read(release_directory):
    tracks = read_poses(release_directory / POSES)
    fields = tracks._asdict() | vars(tracks.cameras) | {"format_version": 1}
    with np.load(release_directory / POSES) as stored:
        for name, expected in stored.items():
            np.testing.assert_array_equal(np.asarray(fields[name]), expected, name, strict=True)


@pytest.mark.parametrize("name", [CTP_WEIGHTS, GCN_WEIGHTS])
def test_every_stored_tensor_is_loaded(release_directory, name):
    stored = safetensors.torch.load_file(release_directory / name)
    loaded = Network.load(release_directory / name).state_dict()
    torch.testing.assert_close(dict(loaded), stored, rtol=0, atol=0, check_dtype=False)


def test_the_gcn_weights_reproduce_their_outputs(release_directory):
    with np.load(release_directory / GCN_OUTPUTS) as stored, torch.no_grad():
        outputs = Network.load(release_directory / GCN_WEIGHTS)(torch.from_numpy(stored["x"]))
        np.testing.assert_allclose(outputs.numpy(), stored["y"], rtol=1e-5, atol=1e-6)


def test_the_ctp_weights_run(release_directory):
    network, heatmaps = Network.load(release_directory / CTP_WEIGHTS), torch.rand(1, 3, 17, 12, 16)
    with torch.no_grad():
        poses, scores = network(Heatmaps(heatmaps, make_random_cameras(3)), people=2)
    assert poses.shape == (1, 2, 17, 3) and scores.isfinite().all()


def test_the_checkpoint_resumes_to_the_released_weights_and_curves(
    release_directory, tmp_path, capsys
):
    for name in (CHECKPOINT, CURVES):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copyfile(release_directory / name, tmp_path / name)
    assert cli.main([*TRAIN_COMMAND, f"--out={tmp_path / 'run'}"]) == 0
    assert "Resuming after epoch 2" in capsys.readouterr().out
    resumed, expected = (
        safetensors.torch.load_file(x / GCN_WEIGHTS) for x in (tmp_path, release_directory)
    )
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    assert read_curves(tmp_path / CURVES) == read_curves(release_directory / CURVES)


def test_checkpoint_continues_training_and_extends_its_curves(release_directory, tmp_path):
    """The stored run is complete, so its copy is given a third epoch to use the optimizer state."""
    checkpoint = torch.load(release_directory / CHECKPOINT, weights_only=True)
    checkpoint["pose_kernels"]["epochs"] = 3
    (tmp_path / CHECKPOINT).parent.mkdir(parents=True)
    torch.save(checkpoint, tmp_path / CHECKPOINT)
    assert cli.main([*TRAIN_COMMAND, "--epochs=3", f"--out={tmp_path / 'run'}"]) == 0

    *kept, added = read_curves(tmp_path / CURVES)
    assert kept == read_curves(release_directory / CURVES)
    assert (added["epoch"], added["step"]) == ("3", "6")
    (optimizer,) = torch.load(tmp_path / CHECKPOINT, weights_only=True)["optimizer_states"]
    assert {int(state["step"]) for state in optimizer["state"].values()} == {6}
