import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pose_kernels as pk
from pose_kernels.geometry.distortion import compute_fold_radius_squared
from tests.random_cameras import make_random_cameras, project_with_opencv

seeds = st.integers(0, 2**31)
coefficient_counts = st.sampled_from([0, 4, 5, 8])


def make_points(count):
    return torch.rand(count, 3, dtype=torch.float64) * 1.6 - 0.8


def make_axis_camera(distortion=None):
    """One camera at the origin that looks along z: 100 × 80 pixels, focal length 10."""
    K = [[[10.0, 0, 50], [0, 10, 40], [0, 0, 1]]]
    return pk.Cameras(K, torch.eye(3)[None], [[0.0, 0, 0]], (100, 80), distortion)


@given(seeds, coefficient_counts)
def test_projection_matches_opencv(seed, coefficients):
    torch.manual_seed(seed)
    cameras = make_random_cameras(3, coefficient_count=coefficients).to(torch.float64)
    points = make_points(20)
    pixels, depth = cameras.project(points)
    assert_close(pixels, project_with_opencv(cameras, points), rtol=0, atol=1e-9)
    assert_close(depth, cameras.R[:, 2] @ points.T + cameras.t[:, 2:])


@given(seeds, st.sampled_from([1.0, -1.0, 250.0, -1e-3]))
def test_from_projection_accepts_any_scale_and_skew(seed, scale):
    torch.manual_seed(seed)
    rig = make_random_cameras(2, 3, coefficient_count=0, skew=7.0).to(torch.float64)
    matrices = rig.K @ torch.cat([rig.R, rig.t[..., None]], dim=-1)
    cameras = pk.Cameras.from_projection(scale * matrices, (64, 48), negative_determinant="negate")
    points = make_points(9)
    homogeneous = torch.nn.functional.pad(points, (0, 1), value=1.0) @ matrices.mT
    pixels, depth = cameras.project(points)
    assert_close(pixels, homogeneous[..., :2] / homogeneous[..., 2:])
    assert (depth > 0).all()
    assert_close(cameras.K, rig.K, rtol=0, atol=1e-4)


@given(seeds, coefficient_counts)
def test_rays_invert_projection(seed, coefficients):
    torch.manual_seed(seed)
    cameras = make_random_cameras(3, coefficient_count=coefficients, skew=3.0).to(torch.float64)
    points = make_points(10)
    expected = torch.nn.functional.normalize(points - cameras.centers[:, None], dim=-1)
    assert_close(cameras.rays(cameras.project(points)[0]), expected, rtol=0, atol=1e-6)


def test_sees_requires_positive_depth_and_a_pixel_in_the_image():
    cases = {
        (0, 0, 1): True,
        (0, 0, -1): False,
        (0, 0, 0): False,
        (-5, -4, 1): True,  # pixel (0, 0)
        (-5.01, 0, 1): False,
        (4.99, 3.99, 1): True,
        (5, 0, 1): False,  # u = width
        (0, 4, 1): False,
        (math.nan, 0, 1): False,
    }
    visible = make_axis_camera().sees(torch.tensor(list(cases), dtype=torch.float64))
    assert visible[0].tolist() == list(cases.values())


def test_point_beyond_the_fold_radius_is_not_visible():
    cameras = make_axis_camera([[-1 / 3, 0, 0, 0]])  # r − r³/3 peaks at r = 1
    points = torch.tensor([[0.99, 0, 1], [1.01, 0, 1], [1.7, 0, 1]], dtype=torch.float64)
    assert ((cameras.project(points)[0][..., 0] - 50).abs() < 10).all()
    assert cameras.sees(points)[0].tolist() == [True, False, False]


@given(seeds, st.sampled_from([4, 5, 8]))
def test_fold_radius_matches_a_scan(seed, count):
    torch.manual_seed(seed)
    distortion = torch.randn(count, dtype=torch.float64) * 0.3 * (torch.rand(count) > 0.3)
    k1, k2, _, _, k3, k4, k5, k6 = np.pad(distortion.numpy(), (0, 8 - count))
    r = np.linspace(0, 5, 50_001)
    denominator = np.polyval([k6, k5, k4, 1], r**2)
    distorted = r * np.polyval([k3, k2, k1, 1], r**2) / denominator
    is_folded = (np.diff(distorted) <= 0) | (denominator[1:] <= 0)
    expected = r[is_folded.argmax()] if is_folded.any() else 5
    assert min(compute_fold_radius_squared(distortion).sqrt().item(), 5) == pytest.approx(
        expected, abs=3e-4
    )


def test_batched_cameras_match_per_frame_cameras():
    rigs, points = make_random_cameras(2, 3), torch.randn(2, 6, 3) / 2
    for frame in range(2):
        rig = pk.Cameras(
            rigs.K[frame], rigs.R[frame], rigs.t[frame], (64, 48), rigs.distortion[frame]
        )
        assert_close(rigs.project(points)[0][frame], rig.project(points[frame])[0])


@pytest.mark.parametrize("rig_shape", [(3,), (2, 3)])
def test_select_indexes_and_orders_views(rig_shape):
    cameras, points = make_random_cameras(*rig_shape), torch.randn(4, 3) / 2
    selected = cameras.select([2, 0])
    assert selected.num_views == 2
    assert_close(selected.project(points)[0], cameras.project(points)[0][..., [2, 0], :, :])


def test_autocast_does_not_round_pixels():
    cameras, points = make_random_cameras(3), torch.randn(5, 3) / 2
    with torch.autocast("cpu", torch.bfloat16):
        pixels, _ = cameras.project(points)
    assert torch.equal(pixels, cameras.project(points)[0])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("K", torch.eye(3)),
        ("R", torch.zeros(2, 3, 3)),
        ("t", torch.zeros(3, 3, 1)),
        ("image_size", (64, 48, 3)),
        ("distortion", torch.zeros(3, 6)),
        ("distortion", torch.zeros(2, 5)),
    ],
)
def test_invalid_shape_raises(name, value):
    rig = make_random_cameras(3)
    arguments = {"K": rig.K, "R": rig.R, "t": rig.t, "image_size": (64, 48), name: value}
    with pytest.raises(ValueError, match=f"^{name} "):
        pk.Cameras(**arguments)


def test_lists_of_tensors_are_stacked_with_their_gradients():
    translations = [torch.full((3,), float(view), requires_grad=True) for view in range(2)]
    cameras = pk.Cameras([torch.eye(3)] * 2, [torch.eye(3)] * 2, translations, (4, 3))
    assert cameras.t.tolist() == [[0, 0, 0], [1, 1, 1]]
    assert cameras.t.requires_grad


def test_cameras_load_with_weights_only(tmp_path):
    cameras = pk.Cameras(torch.eye(3)[None], torch.eye(3)[None], torch.ones(1, 3), (4, 3))
    torch.save(cameras, tmp_path / "rig.pt")
    assert torch.equal(torch.load(tmp_path / "rig.pt", weights_only=True).t, cameras.t)


@pytest.mark.parametrize("name", ["K", "R", "t", "image_size", "distortion"])
def test_replace_changes_one_field_of_a_copy(name):
    cameras = make_random_cameras(2, 3)
    before = dict(vars(cameras))
    value = 2 * before[name][0]
    replaced = cameras.replace(**{name: value})
    assert_close(vars(replaced), before | {name: value.expand_as(before[name])}, rtol=0, atol=0)
    assert all(vars(cameras)[field] is tensor for field, tensor in before.items())


def test_replace_converts_and_checks_its_arguments():
    cameras = make_random_cameras(3)
    assert cameras.replace(distortion=None).distortion is None
    assert cameras.to("meta").replace(K=cameras.K.double().numpy()).K.is_meta
    assert cameras.replace(K=cameras.K.tolist()).dtype == torch.float32
    with pytest.raises(TypeError, match="no field 'T'"):
        cameras.replace(T=cameras.t)
    with pytest.raises(ValueError, match=r"^t must have shape"):
        cameras.replace(t=cameras.t[:2])
    with pytest.raises(ValueError, match=r"^K is transposed"):
        cameras.replace(K=cameras.K.mT)
    with pytest.raises(ValueError, match=r"^image_size must be positive"):
        cameras.replace(image_size=(0, 0))
