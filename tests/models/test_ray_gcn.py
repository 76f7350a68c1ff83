import numpy as np
import pytest
import torch

from pose_kernels.geometry.rays import Rays, is_locatable
from pose_kernels.geometry.skeleton import COCO17, HUMAN36M
from pose_kernels.models import RayGCN
from pose_kernels.models.data import PoseBank, sample_scenes
from pose_kernels.models.hourglass_gcn.graph import PARTS, build_skeleton_graph, partition_skeleton


def simulate_people(views, count):
    scenes = sample_scenes(
        PoseBank.make_walk_cycle(), np.random.default_rng(0), count, views, people=1
    )
    rays = Rays.from_keypoints(scenes.keypoints[:, :, 0], scenes.cameras)
    kept = is_locatable(rays.confidence)
    return rays.take(kept), scenes.poses[kept, 0]


def test_graph_categories_partition_one_normalized_adjacency():
    adjacency = build_skeleton_graph(HUMAN36M, views=4).adjacency
    assert adjacency.shape == (7, 68, 68)
    assert (adjacency != 0).any(2).sum() == 4 * (17 + 16 + 12 + 12 + 3 * 17)
    edges = (adjacency != 0).sum(0).float()
    assert edges.max() == 1 and torch.equal(edges, edges.T)
    degree = edges.sum(1)
    torch.testing.assert_close(adjacency.sum(0), edges / (degree[:, None] * degree).sqrt())

    names = ["right_elbow", "right_shoulder", "right_wrist", "left_elbow"]
    elbow, *within_view = HUMAN36M.get_indices(names)
    neighbors = [elbow, *within_view, elbow + 17, elbow + 34, elbow + 51]
    assert adjacency[:, elbow].nonzero()[:, 1].tolist() == neighbors


def test_joints_pool_to_the_trunk_and_four_limbs():
    parts = [PARTS.joint_names[part] for part in partition_skeleton(COCO17)[1]]
    assert parts == ["trunk"] * 5 + ["left_arm", "right_arm"] * 3 + ["left_leg", "right_leg"] * 3


@pytest.mark.parametrize(("views", "max_ratio"), [(2, 0.75), (3, 0.85), (12, 1.0)])
@torch.no_grad()
def test_shipped_network_has_lower_error_than_triangulation(views, max_ratio):
    rays, truth = simulate_people(views, 100)
    learned, geometric = (
        (poses - truth).norm(dim=-1).mean()
        for poses in (RayGCN.pretrained()(rays), rays.triangulate())
    )
    assert learned < max_ratio * geometric


@torch.no_grad()
def test_equivariance_and_invariance_to_view_order_and_absent_views():
    network, (rays, _) = RayGCN.pretrained(), simulate_people(views=4, count=8)
    expected = network(rays)
    rotation = torch.tensor([[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, 1]])
    shift = torch.tensor([30.0, -20, 5])
    transformed = Rays(
        rays.origins @ rotation.T + shift, rays.directions @ rotation.T, rays.confidence
    )
    torch.testing.assert_close(
        network(transformed), expected @ rotation.T + shift, atol=1e-3, rtol=0
    )

    shuffled = Rays(*(field[:, [2, 0, 3, 1, 0]] for field in rays))
    shuffled.confidence[:, -1] = 0
    torch.testing.assert_close(network(shuffled), expected, atol=1e-3, rtol=0)


@torch.no_grad()
def test_left_right_swap_in_one_view_is_corrected():
    rays, truth = simulate_people(views=2, count=50)
    for field in rays[1:]:
        field[:, 0, 13:] = field[:, 0, COCO17.mirror_indices[13:]]
    learned, geometric = (
        (poses - truth)[:, 13:].norm(dim=-1).median()
        for poses in (RayGCN.pretrained()(rays), rays.triangulate())
    )
    assert learned < 0.5 * geometric
