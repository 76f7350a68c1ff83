"""The ops against what does not share their code: OpenCV, SciPy, VoxelPose and worked examples."""

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates
from scipy.special import softmax
from torch.nn.functional import grid_sample
from torch.testing import assert_close

import pose_kernels as pk
from tests.random_cameras import make_fisheye_cameras, make_random_cameras, project_with_opencv

from .problems import make_unproject_problem
from .targets import each_target, is_interpreted

REDUCE = {
    "mean": lambda samples, weights: weights @ samples / weights.sum(),
    "sum": lambda samples, weights: weights @ samples,
    "max": lambda samples, _: samples.max(),
    "softmax": lambda samples, _: samples @ softmax(samples),
    "variance": lambda samples, weights: np.cov(samples, aweights=weights, ddof=0),
}


@pytest.mark.parametrize("reduce", REDUCE)
@each_target("unproject", exhaustive=is_interpreted)
def test_unproject_voxel_by_voxel(target, reduce):
    problem = make_unproject_problem(
        batch=1, reduce=reduce, cameras=make_random_cameras(3, coefficient_count=8)
    )
    problem = problem.to("cpu", torch.float64)
    heatmaps, weights = (x[0].numpy() for x in problem.inputs.values())
    pixels = project_with_opencv(problem["cameras"], problem["grid"].points().view(-1, 3)).numpy()
    seen = ((pixels >= 0) & (pixels < (64, 48))).all(-1)
    assert set(seen.sum(0)) >= {1, 2, 3}
    expected = np.zeros((5, seen.shape[1]))
    for channel, voxel in np.ndindex(expected.shape):
        views = seen[:, voxel].nonzero()[0]
        samples = [
            map_coordinates(heatmap, [[v * 9 / 48], [u * 13 / 64]], order=1, mode="grid-constant")
            for heatmap, (u, v) in zip(heatmaps[views, channel], pixels[views, voxel], strict=True)
        ]
        if samples:
            expected[channel, voxel] = REDUCE[reduce](np.concatenate(samples), weights[views])
    (volume,) = problem.to(target.device, torch.float64)()
    assert_close(volume.cpu().flatten(2)[0], torch.from_numpy(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize("padding_mode", ["zeros", "border"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@each_target("unproject")
def test_each_view_matches_grid_sample_through_opencv(target, mode, padding_mode):
    cameras = make_fisheye_cameras(3, fisheye=[True, False, True], distance=2.5)
    cameras = cameras.replace(K=cameras.K * torch.tensor([3.0, 3, 1]))
    options = {"mode": mode, "padding_mode": padding_mode}
    problem = make_unproject_problem(batch=1, cameras=cameras, reduce="none", **options)
    problem = problem.to("cpu", torch.float64)
    heatmaps, weights = (x[0] for x in problem.inputs.values())
    pixels = project_with_opencv(problem["cameras"], problem["grid"].points().view(-1, 3))
    coordinates = pixels * pixels.new_tensor([13 / 64, 9 / 48]) / pixels.new_tensor([6, 4]) - 1
    assert (coordinates.abs() > 1.2).any()
    samples = grid_sample(heatmaps, coordinates[:, None], align_corners=True, **options)
    (volume,) = problem.to(target.device, torch.float64)()
    assert_close(volume.cpu()[0].flatten(2), weights[:, None, None] * samples[:, :, 0])


def read_along_x(target, xs, depth=1.0, distortion=None, fisheye=False, **options):
    """What a heatmap of ones gives at (x, 0, depth), through a camera for which u = 4x + 8."""
    K = torch.tensor([[[4.0, 0, 8], [0, 4, 4], [0, 0, 1]]], device=target.device)
    cameras = pk.Cameras(K, torch.eye(3)[None], torch.zeros(1, 3), (16, 8), distortion, fisheye)
    grid = pk.VoxelGrid(K.new_tensor([[x, 0, depth] for x in xs]), 1.0, (1, 1, 1))
    return pk.unproject(K.new_ones(1, 1, 1, 4, 8), cameras, grid, **options).flatten().tolist()


@each_target("unproject")
def test_the_edges_of_the_image(target):
    """u = −0.125 is unseen; u = 15 reads half a pixel of padding; u = 16.125 is unseen."""
    values = read_along_x(target, [-2.03125, -1.96875, 1.5, 1.75, 2.03125])
    assert values == pytest.approx([0, 1, 1, 0.5, 0], abs=1e-5)


@each_target("unproject")
def test_nothing_behind_or_level_with_a_camera_is_seen(target):
    assert read_along_x(target, [0.0, 0.5], depth=-1.0) == [0, 0]
    assert read_along_x(target, [0.0, 0.5], depth=0.0) == [0, 0]


@pytest.mark.parametrize(
    "lens",
    [[-1 / 3, 0, 0, 0], [0, 0, 0, 0, -1 / 7], [0, 0, 0, 0, 0, 1, 0, 0]],
    ids=["k1", "k3", "k4"],
)
@each_target("unproject")
def test_nothing_past_the_fold_is_seen(target, lens):
    """Each lens turns back at r = 1, and puts all these points inside the image."""
    values = read_along_x(target, [-0.995, 0.995, 1.005, -1.3], distortion=[lens])
    assert values == pytest.approx([1, 1, 0, 0], abs=1e-5)


@pytest.mark.parametrize("padding_mode", [None, "border"])
@each_target("unproject")
def test_a_fisheye_reads_nothing_past_its_fold_or_behind_it(target, padding_mode):
    """θ (1 − θ⁸ / 9) turns back at θ = 1, where r = 1.557."""
    options = {"distortion": [[0, 0, 0, -1 / 9]], "fisheye": True, "padding_mode": padding_mode}
    values = read_along_x(target, [0.0, 1.55, 1.565, -3.0], **options)
    assert values == pytest.approx([1, 1, 0, 0], abs=1e-5)
    assert read_along_x(target, [0.0, 0.5], depth=-1.0, **options) == [0, 0]


@each_target("unproject")
def test_nearest_rounds_ties_to_even(target):
    """x = 2 p + 4, so these are x = −0.5, 6.5 and 7.5 on a heatmap of 8 columns."""
    options = {"mode": "nearest", "padding_mode": "zeros"}
    assert read_along_x(target, [-2.25, 1.25, 1.75], **options) == [1, 1, 0]


@each_target("unproject")
def test_nothing_past_a_pole_is_seen(target):
    """r / (1 − r²) never turns back, but returns to the image from the other side."""
    values = read_along_x(target, [0.5, 3.0], distortion=[[0, 0, 0, 0, 0, -1, 0, 0]])
    assert values == pytest.approx([1, 0], abs=1e-5)


@each_target("unproject")
def test_a_view_whose_crop_misses_a_voxel_is_left_out_of_the_mean(target):
    problem = make_unproject_problem(batch=1, views=2, weights=None)
    whole = pk.stride_mapping((64, 48), (9, 13))
    elsewhere = whole + torch.tensor([[0, 0, 14.0], [0, 0, 0]])
    both = problem.given(image_to_heatmap=torch.stack([whole, elsewhere]))
    first = problem.given(heatmaps=problem.batch[:, :1], cameras=problem["cameras"].select([0]))
    assert_close(both.to(target.device)(), first.to(target.device)(), rtol=0, atol=1e-4)


@pytest.fixture
def voxelpose(data_dir, target):
    with np.load(data_dir / "voxelpose" / "layers.npz") as arrays:
        return {name: torch.from_numpy(x).to(target.device) for name, x in arrays.items()}


def make_voxelpose_grid(voxelpose, name):
    center, spacing = voxelpose[f"{name}_center"], voxelpose[f"{name}_spacing"]
    return pk.VoxelGrid(center[None], spacing, voxelpose[f"{name}_volume"].shape[1:])


@pytest.mark.parametrize("name", ["room", "person"])
@each_target("unproject", exhaustive=is_interpreted)
def test_unproject_matches_voxelpose(target, voxelpose, name):
    cameras = pk.Cameras(*(voxelpose[key] for key in ("K", "R", "t", "image_size", "distortion")))
    volume = pk.unproject(
        voxelpose["heatmaps"][None],
        cameras,
        make_voxelpose_grid(voxelpose, name),
        image_to_heatmap=voxelpose["image_to_heatmap"],
    )
    comparable = voxelpose[f"{name}_comparable"]
    expected = voxelpose[f"{name}_volume"][:, comparable]
    assert_close(volume[0][:, comparable], expected, rtol=0, atol=1e-5)


@each_target("soft_argmax")
def test_soft_argmax_matches_voxelpose(target, voxelpose):
    grid = make_voxelpose_grid(voxelpose, "person")
    joints = pk.soft_argmax(voxelpose["person_volume"][None], grid, beta=100)
    assert_close(joints[0], voxelpose["person_joints"], rtol=0, atol=1e-5)
