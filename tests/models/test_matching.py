import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pose_kernels.geometry.rays import Rays, is_locatable
from pose_kernels.models.data import PoseBank, sample_scenes
from pose_kernels.models.pipeline import matching
from tests.io.recordings import make_ring_cameras, simulate_recording

derandomized = settings(max_examples=15, derandomize=True, deadline=None)


def make_detections(keypoints, cameras):
    return Rays.from_keypoints(keypoints[0].transpose(0, 1), cameras)


@derandomized
@given(seed=st.integers(0, 2**16), views=st.integers(2, 5), offset=st.floats(0, 300))
def test_affinity_matches_the_direct_distances(seed, views, offset):
    rng = np.random.default_rng(seed)
    cameras, poses, keypoints = sample_scenes(PoseBank.make_walk_cycle(), rng, 1, views, 3)
    rays = make_detections(keypoints, cameras)
    rays, poses = rays._replace(origins=rays.origins + offset), poses[0] + offset
    joint_mask = torch.from_numpy(rng.random((3, 17)) < 0.7)
    weights = rays.confidence * joint_mask[:, None, None]
    distances = matching.compute_joint_distances(poses[:, None], rays).clamp_max(0.3)
    mean_distance = ((weights * distances).sum(-1) / weights.sum(-1)).nan_to_num(0.3)
    expected = (0.17 - mean_distance).clamp_min(0) * rays.confidence.sum(-1).sqrt()
    assert_close(matching._compute_affinity(poses, joint_mask, rays), expected, rtol=0, atol=1e-3)


def make_rays_through(origins, points):
    origins = torch.tensor(origins)[:, None]
    directions = torch.tensor(points)[:, None] - origins
    directions = (directions / directions.norm(dim=-1, keepdim=True)).expand(-1, 5, 3)
    return Rays(origins, directions, torch.ones(len(origins), 5))


def test_ray_distance_is_the_closest_approach_in_front_of_both_cameras():
    origins = [[-4.0, 0, 1], [0, -3, 1.1], [0, 3, 1]]
    distances = matching._compute_ray_distances(
        make_rays_through(origins, [[0.0, 0, 1], [0, 0, 1.1], [0, 9, 1]])
    )
    assert_close(distances[0, 1], torch.tensor(0.1))
    assert_close(distances, distances.T)
    assert distances[0, 2] > 0.5  # the lines intersect behind the third camera


def test_candidate_count_is_linear_in_the_detections():
    cameras, _, keypoints = simulate_recording(make_ring_cameras(16))
    poses, _ = matching.triangulate_pair_candidates(make_detections(keypoints, cameras))
    assert 16 * 3 / 2 <= len(poses) <= 16 * 3 * 3


def test_prior_selects_between_competing_candidates():
    cameras = make_ring_cameras(2)
    near = torch.tensor([0.0, 0, 0])
    # Camera 0 detects one person, and camera 1 two who both lie on that person's rays.
    body = simulate_recording(cameras, positions=[near.tolist()]).poses[0, 0]
    farther = cameras.centers[0] + 1.15 * (body - cameras.centers[0])
    pixels = cameras.project(torch.stack([body, farther]))[0]
    keypoints = torch.nn.functional.pad(pixels, (0, 1), value=1.0)
    keypoints[1, 0] = 0
    rays = Rays.from_keypoints(keypoints, cameras)
    candidates = matching.triangulate_pair_candidates(rays)
    for slot, pose in enumerate((body, farther)):
        prior = 0.5 + ((candidates.poses - pose).norm(dim=-1).mean(1) < 0.1)
        assert matching.match_detections(rays, candidates, prior).tolist() == [[0, slot]]


def test_matching_is_independent_of_the_tile_size(monkeypatch):
    cameras, _, keypoints = sample_scenes(
        PoseBank.make_walk_cycle(), np.random.default_rng(0), 1, 5, 6
    )
    rays = make_detections(keypoints, cameras)
    expected = matching.match_detections(rays)
    monkeypatch.setattr(matching, "_TILE_ELEMENTS", 300)
    assert len(expected) >= 4 and matching.match_detections(rays).equal(expected)


def assign_by_rescanning(affinity, observed):
    """The greedy assignment, without caching each candidate's best detections."""
    affinity, views, assignment = affinity.copy(), np.arange(affinity.shape[2]), []
    while affinity.any():
        best = affinity.max(1).sum(1).argmax()
        slots = np.where(affinity[best].any(0), affinity[best].argmax(0), -1)
        matched = slots[slots >= 0], views[slots >= 0]
        if is_locatable(observed[matched]):
            assignment.append(slots.tolist())
            affinity[:, *matched] = 0
        affinity[best] = 0
    return assignment


@derandomized
@given(seed=st.integers(0, 2**16), views=st.integers(2, 6))
def test_cached_assignment_equals_rescanning(seed, views):
    rng = np.random.default_rng(seed)
    affinity, observed = rng.normal(-1, 1, (40, 9, views)).clip(0), rng.random((9, views, 17)) < 0.5
    expected = assign_by_rescanning(affinity, observed)
    assert matching._assign_greedily(affinity, observed).tolist() == expected
