import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pose_kernels as pk
from tests.random_cameras import make_random_cameras, project_with_opencv


def make_visible_points(*shape):
    return torch.rand(*shape, 3) - 0.5


@given(
    view_count=st.integers(2, 8),
    coefficients=st.sampled_from([0, 4, 5, 8]),
    unit=st.sampled_from([1.0, 1000.0]),
    weight=st.sampled_from([1e-20, 1.0, 1e20]),
)
def test_inverts_opencv_projection(view_count, coefficients, unit, weight):
    torch.manual_seed(view_count)
    rig, points = (
        make_random_cameras(view_count, coefficient_count=coefficients),
        make_visible_points(9),
    )
    cameras = rig.replace(t=rig.t * unit)
    pixels = project_with_opencv(rig, points).float()
    actual = pk.triangulate(pixels, cameras, torch.full((view_count, 9), weight))
    torch.testing.assert_close(actual / unit, points, atol=1e-4, rtol=0)


def test_is_the_weighted_least_squares_solution():
    cameras = make_random_cameras(4).to(torch.float64)
    pixels, weights = 40 * torch.rand(4, 1, 2).double(), torch.rand(4, 1).double()
    rays = cameras.rays(pixels)
    rows = weights.sqrt()[..., None] * (torch.eye(3) - rays.mT @ rays)
    targets = rows @ cameras.centers[..., None]
    expected = torch.linalg.lstsq(rows.flatten(0, 1), targets.flatten(0, 1)).solution.T
    torch.testing.assert_close(pk.triangulate(pixels, cameras, weights), expected)


@pytest.mark.parametrize("rig_shape", [(3,), (5, 3)])
def test_batches_keep_float32_under_autocast(rig_shape):
    cameras, points = make_random_cameras(*rig_shape), make_visible_points(5, 7)
    with torch.autocast("cpu"):
        actual = pk.triangulate(cameras.project(points)[0], cameras)
    torch.testing.assert_close(actual, points, atol=1e-4, rtol=0)


def test_absent_views_affect_no_value_or_gradient():
    cameras, points = make_random_cameras(4), make_visible_points(3)
    pixels, weights = cameras.project(points)[0], torch.ones(4, 3)
    pixels[0, 0] = torch.nan
    pixels[1, 1], weights[1, 1] = 1e6, 0
    weights[1:, 2] = 0
    actual = pk.triangulate(pixels.requires_grad_(), cameras, weights.requires_grad_())
    torch.testing.assert_close(actual[:2], points[:2], atol=1e-4, rtol=0)
    assert actual[2].isnan().all()
    actual[:2].sum().backward()
    assert pixels.grad.isfinite().all() and weights.grad.isfinite().all()
    assert not pixels.grad[0, 0].any() and not pixels.grad[1, 1].any()


def test_pixel_outside_the_lens_range_is_ignored():
    rig, points = make_random_cameras(3), make_visible_points(2)
    cameras = rig.replace(distortion=[-0.6, 0, 0, 0])
    pixels = cameras.project(points)[0]
    pixels[0, 0], pixels[1, 1] = -20, torch.nan
    torch.testing.assert_close(pk.triangulate(pixels, cameras), points, atol=1e-4, rtol=0)


def test_gradients():
    rig = make_random_cameras(3).to(torch.float64)

    def solve(pixels, weights, t):
        cameras = rig.replace(t=t)
        return pk.triangulate(pixels, cameras, weights)

    inputs = (40 * torch.rand(3, 2, 2), 0.5 + torch.rand(3, 2), rig.t)
    assert torch.autograd.gradcheck(solve, [x.double().clone().requires_grad_() for x in inputs])


def test_invalid_shapes_raise():
    with pytest.raises(ValueError, match=r"points must have shape \(..., 3, N, 2\)"):
        pk.triangulate(torch.zeros(2, 5, 2), make_random_cameras(3))
    with pytest.raises(ValueError, match=r"weights must have shape \(3, 5\)"):
        pk.triangulate(torch.zeros(3, 5, 2), make_random_cameras(3), torch.ones(3))
