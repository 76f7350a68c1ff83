import pytest
import torch
from torch.nn.functional import normalize

from pose_kernels.geometry.rays import Rays, is_locatable

JOINTS = torch.randn(1, 8, 3, generator=torch.Generator().manual_seed(0)) / 2


def make_rays(origins, targets=JOINTS):
    origins = torch.tensor(origins, dtype=torch.float32)[None, :, None]
    directions = normalize(targets - origins, dim=-1)
    return Rays(origins, directions, torch.full(directions.shape[:-1], 0.9))


def list_gaps(rays):
    return rays.triangulate_observed()[0].isnan().any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize("second_origin", [(0, 4, 1), (4, 0.5, 0), (-4, 1, 2)])
@pytest.mark.parametrize("confidence", [0.11, 0.3, 0.9])
def test_prior_does_not_bias_a_weak_ray(second_origin, confidence):
    rays = make_rays([(4, 0, 0), second_origin])
    rays.confidence[0, 1, :2] = confidence
    torch.testing.assert_close(rays.triangulate_observed(), JOINTS, atol=1e-3, rtol=0)


def test_joint_without_two_consistent_rays_is_nan():
    targets = JOINTS.repeat(2, 1, 1)
    targets[1, 3, 2] += 0.6
    rays = make_rays([(4, 0, 0), (0, 4, 0)], targets)
    rays.confidence[0, :, 0] = rays.confidence[0, 0, 1] = 0
    rays.confidence[0, 1, 2] = 0.05
    assert list_gaps(rays) == [0, 1, 2, 3]


def test_joint_on_the_baseline_is_nan():
    targets = (JOINTS + torch.tensor([0, 0, 2.0])).repeat(2, 1, 1)
    targets[:, 5] = torch.tensor([0.3, 0, 0.01])
    targets += 0.005 * torch.randn(targets.shape, generator=torch.Generator().manual_seed(1))
    assert list_gaps(make_rays([(4, 0, 0), (-4, 0, 0)], targets)) == [5]


@pytest.mark.parametrize(("joint_count", "required"), [(1, 1), (2, 1), (4, 2), (7, 4), (17, 4)])
def test_small_skeletons_need_half_their_joints(joint_count, required):
    confidence = (
        torch.arange(joint_count) < torch.tensor([[[required]], [[required - 1]]])
    ).float()
    assert is_locatable(confidence.expand(-1, 2, -1)).tolist() == [True, False]
