import math

import cv2
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pose_kernels as pk
from tests.random_cameras import make_fisheye_cameras, make_random_cameras, project_with_opencv

seeds = st.integers(0, 2**31)
lens_models = st.lists(st.booleans(), min_size=3, max_size=3)
coefficient_counts = st.sampled_from([4, 5, 8])


def make_scene(seed, fisheye, coefficient_count=4):
    torch.manual_seed(seed)
    cameras = make_fisheye_cameras(
        3, fisheye=fisheye, coefficient_count=coefficient_count, distance=2
    )
    return cameras.to(torch.float64), torch.rand(20, 3, dtype=torch.float64) - 0.5


def make_axis_camera(distortion=None):
    K = torch.tensor([[[30.0, 0, 50], [0, 30, 50], [0, 0, 1]]], dtype=torch.float64)
    return pk.Cameras(K, torch.eye(3)[None], [[0.0, 0, 0]], (100, 100), distortion, fisheye=True)


def make_directions(*degrees):
    angles = torch.tensor(degrees, dtype=torch.float64).deg2rad()
    return torch.stack([0.6 * angles.sin(), 0.8 * angles.sin(), angles.cos()], dim=-1)


@given(seeds, lens_models, coefficient_counts)
def test_projection_matches_opencv(seed, fisheye, coefficient_count):
    cameras, points = make_scene(seed, fisheye, coefficient_count)
    assert_close(
        cameras.project(points)[0], project_with_opencv(cameras, points), rtol=0, atol=1e-9
    )


@given(seeds, lens_models, coefficient_counts)
def test_rays_invert_projection(seed, fisheye, coefficient_count):
    cameras, points = make_scene(seed, fisheye, coefficient_count)
    expected = torch.nn.functional.normalize(points - cameras.centers[:, None], dim=-1)
    assert_close(cameras.rays(cameras.project(points)[0]), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("distortion", [[0.0] * 4, [0.08, -0.03, 0.02, -0.003], [-0.1, 0.01, 0, 0]])
def test_wide_angles_match_opencv(distortion):
    cameras, directions = make_axis_camera(distortion), make_directions(0, 1, 30, 60, 80, 88)
    pixels, _ = cameras.project(directions)
    assert_close(pixels, project_with_opencv(cameras, directions))
    assert_close(cameras.rays(pixels)[0], directions, rtol=0, atol=1e-7)
    # OpenCV clamps the distorted angle to 90°, so its inverse holds only up to the fourth point.
    expected = cv2.fisheye.undistortPoints(
        pixels.numpy(), cameras.K[0].numpy(), cameras.distortion.numpy()
    )
    assert_close(
        cameras.normalize(pixels)[:, :4], torch.from_numpy(expected)[:, :4], rtol=1e-5, atol=1e-7
    )


def test_without_coefficients_the_radius_is_the_angle():
    pixels, _ = make_axis_camera().project(make_directions(45))
    assert_close(pixels[0, 0], 50 + 30 * math.pi / 4 * pixels.new_tensor([0.6, 0.8]))


@pytest.mark.parametrize("coefficient_count", [4, 8])
def test_nothing_past_the_fold_or_90_degrees_is_seen(coefficient_count):
    folding = make_axis_camera([0, 0, 0, -1 / 9, 5, 5, 5, 5][:coefficient_count])  # at 57.3°
    assert folding.sees(make_directions(57, 58, 70))[0].tolist() == [True, False, False]
    assert make_axis_camera().sees(make_directions(89, 91))[0].tolist() == [True, False]


def test_a_pixel_past_90_degrees_gives_a_ray_on_its_own_side():
    ray = make_axis_camera().rays(torch.tensor([[[99.0, 50]]], dtype=torch.float64))
    assert ray[0, 0, 0] > 0.99


def test_gradients_are_finite_on_the_optical_axis():
    cameras, point = make_axis_camera([0.1, 0, 0, 0]), make_directions(0).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: cameras.project(x)[0], point)


def test_the_lens_model_survives_every_copy():
    cameras = make_fisheye_cameras(3, fisheye=[True, False, False])
    assert cameras.replace(K=2 * cameras.K).fisheye.tolist() == [True, False, False]
    assert cameras.select([1, 0]).to(torch.float64).fisheye.tolist() == [False, True]
    assert cameras.replace(t=cameras.t.expand(2, 3, 3)).fisheye.shape == (2, 3)
    assert cameras.replace(fisheye=False).fisheye is None
    assert make_random_cameras(2).replace(fisheye=[False, False]).fisheye is None


def test_a_mask_of_another_length_raises():
    with pytest.raises(ValueError, match="fisheye must have shape"):
        make_fisheye_cameras(3, fisheye=[True, False])
