from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.transform import Rotation

import pose_kernels as pk
from pose_kernels.models import CTP, RayGCN
from pose_kernels.models.data import PoseBank, sample_scenes
from pose_kernels.models.pipeline import MODELS, PoseEstimator, estimator
from pose_kernels.models.pipeline.estimator import _compute_window_centers
from tests.io.recordings import make_ring_cameras, simulate_recording


@cache
def load_pretrained(kind):
    return kind.pretrained()


def make_estimator(model, cameras):
    networks = [load_pretrained(kind) if kind in MODELS[model] else None for kind in (CTP, RayGCN)]
    return PoseEstimator(cameras, *networks)


def assert_poses_match(people, truth, tolerance=0.035):
    errors = (people.poses[:, None] - truth).norm(dim=-1).mean(-1)
    assert errors.shape == (len(truth), len(truth))
    assert errors.amin(0).max() < tolerance


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("views", [2, 3, 12])
def test_people_are_found_in_shuffled_detections(model, views):
    cameras, truth, keypoints = simulate_recording(
        make_ring_cameras(views, distortion=[-0.2, 0.05, 0, 0, 0])
    )
    shuffled = torch.stack([view[torch.randperm(3)] for view in keypoints[0]])
    people = make_estimator(model, cameras)(shuffled)
    # With few views, CTP alone may misplace a wrist that is near another person.
    assert_poses_match(people, truth[0], tolerance=0.08 if model == "ctp" else 0.035)
    assert 0.6 < people.confidence.mean() <= 0.8


@pytest.mark.parametrize("model", MODELS)
def test_capture_space_is_the_whole_overlap(model):
    rig, truth, keypoints = simulate_recording(
        make_ring_cameras(4, radius=22), positions=[(-7, 0, 0), (6, 4, 0), (0, -5, 2)]
    )
    shift = torch.tensor([100.0, -40, -3])
    cameras = rig.replace(t=rig.t - rig.R @ shift)
    assert_poses_match(
        make_estimator(model, cameras)(keypoints[0]), truth[0] + shift, tolerance=0.06
    )


@pytest.mark.parametrize("model", MODELS)
def test_fewer_than_two_views_give_no_poses(model):
    cameras, _, keypoints = simulate_recording(make_ring_cameras(3))
    one_view = keypoints[0] * torch.tensor([1, 0, 0]).view(3, 1, 1, 1)
    for frame in (one_view, 0 * one_view, one_view[:, :0]):
        people = make_estimator(model, cameras)(frame)
        assert people.poses.shape == (0, 17, 3) and people.confidence.shape == (0, 17)


@pytest.mark.parametrize("model", MODELS)
def test_confidence_reflects_the_view_count(model):
    cameras, truth, keypoints = simulate_recording(make_ring_cameras(4), positions=[(0, 0, 0)])
    keypoints[0, 3] = 0
    keypoints[0, :, 0, 9] = torch.nan
    keypoints[0, 1:, 0, 10] = 0
    people = make_estimator(model, cameras)(keypoints[0])
    unseen, once, thrice = people.confidence[0, 9:12]
    if model == "triangulate":
        assert people.poses[0].isnan().any(1).nonzero().flatten().tolist() == [9, 10]
        assert (people.poses - truth[0]).nan_to_num().abs().max() < 0.02
        assert unseen == once == 0 < 0.6 < thrice
    else:
        assert_poses_match(people, truth[0], tolerance=0.08)
        assert unseen == 0 < once <= 0.4 < 0.6 < thrice
    assert people.views[0, 9:12].tolist() == [0, 1, 3]
    assert people.residual[0, 9].isnan() and 0 < people.residual[0, 11] < 0.05


@pytest.mark.parametrize("model", MODELS)
def test_detection_indices_refer_to_the_padded_input(model):
    cameras, _, keypoints = simulate_recording(make_ring_cameras(3), positions=[(0, 0, 0)])
    padded = torch.zeros(3, 5, 17, 3)
    padded[0, 4], padded[2, 1] = keypoints[0, 0, 0], keypoints[0, 2, 0]
    assert make_estimator(model, cameras)(padded).detections.tolist() == [[4, -1, 1]]


@pytest.mark.parametrize("model", MODELS)
def test_keypoint_without_a_ray_is_ignored(model):
    cameras, truth, keypoints = simulate_recording(
        make_ring_cameras(3, distortion=[-0.45, 0, 0, 0]), positions=[(0, 0, 0)]
    )
    keypoints[0, 0, 0, 9, :2] = torch.tensor([1020, 760])
    assert_poses_match(make_estimator(model, cameras)(keypoints[0]), truth[0])


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=4, derandomize=True, deadline=None)
@given(seed=st.integers(0, 2**16), angle=st.floats(0, 6.3), order=st.permutations(range(4)))
def test_poses_are_invariant_to_camera_order_and_world_frame(model, seed, angle, order):
    rig, _, keypoints = sample_scenes(
        PoseBank.make_walk_cycle(), np.random.default_rng(seed), 1, 4, 1
    )
    cameras = pk.Cameras(rig.K[0], rig.R[0], rig.t[0], rig.image_size[0])
    rotation = torch.from_numpy(Rotation.from_euler("z", angle).as_matrix()).float()
    shift = torch.tensor([30.0, -8, 2])
    R = cameras.R @ rotation.T
    transformed = cameras.replace(R=R, t=cameras.t - R @ shift).select(order)
    expected = make_estimator(model, cameras)(keypoints[0]).poses @ rotation.T + shift
    actual = make_estimator(model, transformed)(keypoints[0, order]).poses
    assert expected.shape == actual.shape == (1, 17, 3)
    # Voxels are aligned with the world's axes, so CTP alone is not rotation-equivariant.
    assert (expected - actual).norm(dim=-1).median() < (0.03 if model == "ctp" else 0.001)


def test_triangulation_accepts_any_skeleton():
    cameras, truth, keypoints = simulate_recording(make_ring_cameras(3))
    assert_poses_match(PoseEstimator(cameras)(keypoints[0, :, :, 5:]), truth[0, :, 5:])
    with pytest.raises(ValueError, match="COCO's 17 joints, got 12"):
        make_estimator("ctp", cameras)(keypoints[0, :, :, 5:])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    arrays(
        np.float32, st.tuples(st.integers(1, 30), st.just(3)), elements=st.floats(-4, 4, width=32)
    )
)
def test_windows_cover_every_point_and_are_shared(points):
    windows = _compute_window_centers(torch.from_numpy(points)).numpy()
    assert (abs(points[:, None] - windows) <= [0.601, 0.601, 0.301]).all(-1).any(1).all()
    assert len(_compute_window_centers(torch.from_numpy(points / 14))) == 1


@pytest.mark.parametrize("model", MODELS)
def test_duplicate_or_split_detections_give_one_pose(model):
    cameras, truth, keypoints = simulate_recording(make_ring_cameras(4), positions=[(0, 0, 0)])
    duplicated = keypoints[0].repeat(1, 2, 1, 1)
    duplicated[:, 1, :, :2] += 4
    split = duplicated.clone()
    split[:2, 0, 11:] = split[:2, 1, :11] = split[2:, 1] = 0
    for frame in (duplicated, split):
        assert_poses_match(make_estimator(model, cameras)(frame), truth[0], tolerance=0.05)


@pytest.mark.parametrize("model", ["ctp+gcn", "hourglass-gcn", "triangulate"])
def test_adjacent_people_in_the_same_pose_stay_separate(model):
    cameras, truth, _ = simulate_recording(make_ring_cameras(4), positions=[(0, 0, 0)])
    both = truth[0] + torch.tensor([[[0, 0, 0]], [[0.2, 0.15, 0]]])
    keypoints = torch.nn.functional.pad(cameras.project(both)[0], (0, 1), value=0.8)
    assert_poses_match(make_estimator(model, cameras)(keypoints.transpose(0, 1)), both)


@pytest.mark.parametrize("model", ["ctp+gcn", "ctp"])
def test_crowded_frame_is_searched_in_batches_or_by_rays(model, monkeypatch):
    cameras, truth, keypoints = simulate_recording(make_ring_cameras(4))
    monkeypatch.setattr(estimator, "_MAX_SEARCHED_CANDIDATES", 4)
    monkeypatch.setattr(estimator, "_MAX_CROPS_PER_BATCH", 4)
    assert_poses_match(make_estimator(model, cameras)(keypoints[0]), truth[0], tolerance=0.05)


def test_ctp_without_a_center_gives_no_poses(monkeypatch):
    cameras, _, keypoints = simulate_recording(make_ring_cameras(3))
    monkeypatch.setattr(estimator, "_MIN_SCORE", 1)
    assert make_estimator("ctp", cameras)(keypoints[0]).poses.shape == (0, 17, 3)
