import numpy as np
import pytest
import torch

from pose_kernels.geometry.rays import Rays
from pose_kernels.geometry.skeleton import HUMAN36M
from pose_kernels.io import InputError
from pose_kernels.models.cli import ablation_table
from pose_kernels.models.data import CaptureArea, CapturedPoses, PoseBank, prior, sample_scenes
from pose_kernels.models.data.capture_area import make_cameras
from pose_kernels.models.training.muon import Muon
from pose_kernels.models.training.shipped_recipes import SHIPPED_RECIPES
from tests.io.recordings import make_ring_cameras

WALK = PoseBank.make_walk_cycle()


@pytest.fixture
def bank(tmp_path):
    """The procedural walk cycle as a pose bank of 16 clips, rotated about z."""
    pairs = ["shoulder", "elbow", "wrist", "hip", "knee", "ankle"]
    joints = np.concatenate([WALK.limbs.reshape(64, 12, 3), WALK.head[:, None]], 1)
    (tmp_path / "bank").mkdir()
    np.savez(
        tmp_path / "bank/walk.npz",
        joints=joints @ np.array([[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, 1]]),
        joint_names=[*(f"{side}_{pair}" for pair in pairs for side in "lr"), "head_top"],
        clip=np.arange(64) // 4,
    )
    return tmp_path / "bank"


def test_bank_is_split_by_clip_and_normalized_in_heading(bank):
    held_out = np.isin(np.arange(64) // 4, [0, 10])
    np.testing.assert_allclose(PoseBank.load(bank).limbs, WALK.limbs[~held_out], atol=1e-6)
    np.testing.assert_allclose(PoseBank.load(bank, True).limbs, WALK.limbs[held_out], atol=1e-6)
    with pytest.raises(InputError, match="no npz file"):
        PoseBank.load(bank.parent)


def test_simulated_detector_error_statistics():
    cameras, poses, keypoints = sample_scenes(WALK, np.random.default_rng(0), 200, 4, people=3)
    rays = Rays.from_keypoints(keypoints[:, :, 0], cameras)
    seen = rays.confidence > 0
    residuals = rays.compute_offsets(poses[:, 0]).norm(dim=-1)[seen]
    assert 0.7 < seen.float().mean() < 0.9
    assert 0.015 < residuals.median() < 0.03
    assert 0.04 < (residuals > 0.1).float().mean() < 0.12
    hips = poses[:, :, 11:13, :2].mean(2)
    assert (hips - hips.roll(1, 1)).norm(dim=-1).min() > 0.449


@pytest.mark.parametrize("model", SHIPPED_RECIPES)
def test_recipe_reduces_the_error(model):
    recipe = SHIPPED_RECIPES[model]
    network, batch = recipe.make_network(), recipe.simulate_batch(WALK, np.random.default_rng(3), 2)
    optimizer, errors = Muon(network, 2e-3, weight_decay=0), []
    for _ in range(40):
        optimizer.zero_grad()
        losses = recipe.compute_losses(network, batch)
        losses["loss"].backward()
        optimizer.step()
        errors.append(losses["error_mm"].item())
    assert errors[-1] < 0.6 * errors[0]


def test_muon_trains_a_network_with_only_narrow_layers():
    network = torch.nn.Linear(3, 2)
    optimizer, before = Muon(network, 0.1, weight_decay=0), network.weight.detach().clone()
    network(torch.ones(3)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(network.weight, before - 0.1)


def test_prior_matches_the_statistics_of_its_bank(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.01, (640, 6, 2, 3))
    bank = PoseBank(WALK.limbs.repeat(10, 0) + noise, WALK.head.repeat(10, 0))
    prior.fit_prior(bank, tmp_path / "prior.npz")
    bones = [
        np.diff(b.limbs, axis=1)
        for b in (bank, prior.sample_builtin_bank(path=tmp_path / "prior.npz"))
    ]
    np.testing.assert_allclose(bones[1].mean(0), bones[0].mean(0), atol=0.01)
    np.testing.assert_allclose(bones[1].std(0), bones[0].std(0), atol=0.01)

    thighs = np.linalg.norm(np.diff(prior.sample_builtin_bank().limbs[:, 3:5], axis=1), axis=-1)
    assert 0.3 < np.quantile(thighs, 0.01) < np.quantile(thighs, 0.99) < 0.55


def test_people_are_sampled_inside_the_capture_area():
    cameras = make_ring_cameras(3, distortion=[-0.3, 0.05, 0, 0])
    scenes = sample_scenes(WALK, np.random.default_rng(0), 100, 3, 3, CaptureArea(cameras))
    waists = scenes.poses[:, :, 11:13].mean(2).flatten(0, 1)
    waists[:, 2] = 1
    assert (cameras.sees(waists).sum(0) >= 2).float().mean() > 0.98
    assert waists[:, :2].std(0).min() > 1 and scenes.locatable.float().mean() > 0.85
    assert (waists.view(100, 3, 3).diff(dim=1).norm(dim=-1) > 0.449).all()


def test_cameras_without_overlap_raise():
    position = np.array([[3.0, 0, 1.5], [-3, 0, 1.5]])
    with pytest.raises(InputError, match="no standing person is visible to 2 cameras"):
        CaptureArea(make_cameras(position, position * [1, 0, 0], [0, 0, 1], 800, (1000, 1000)))


def test_ablations_print_a_table_and_resume(bank, tmp_path, capsys):
    with pytest.raises(InputError, match="no npz file with training clips of pelvis"):
        CapturedPoses.load(bank)
    joints = np.random.default_rng(0).normal(0, 0.3, (20, 17, 3))
    np.savez(bank / "whole.npz", joints=joints, joint_names=HUMAN36M.joint_names, clip=range(20))
    command = [f"--poses={bank}", f"--out={tmp_path}/runs", "--only=1-view", "--seeds=0"]
    tables = []
    for _ in range(2):
        ablation_table.main([*command, "--epochs=1", "--steps-per-epoch=2"])
        tables.append(capsys.readouterr().out)
    assert tables[0] == tables[1] and "\n| 1-view | 51.55 | " in tables[0]
