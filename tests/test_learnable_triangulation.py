import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import grid_sample, pad
from torch.testing import assert_close

import pose_kernels as pk
from pose_kernels.learnable_triangulation import (
    integrate_tensor_2d,
    integrate_tensor_3d_with_coordinates,
    unproject_heatmaps,
)
from tests.random_cameras import make_projection, make_random_cameras, make_random_rotations

METHODS = ["sum", "max", "softmax", "conf"]


def unproject_with_grid_sample(heatmaps, matrices, points, method, confidences):
    projected = pad(points.flatten(1, 3), (0, 1), value=1)[:, None] @ matrices.mT
    grid = 2 * projected[..., :2] / projected[..., 2:] / torch.tensor(heatmaps.shape[3:]) - 1
    samples = grid_sample(heatmaps.flatten(0, 1), grid.flatten(0, 1)[:, None], align_corners=True)
    samples = samples.view(*heatmaps.shape[:3], -1) * (projected[:, :, None, :, 2] > 0)
    weights = {"sum": 1, "softmax": samples.softmax(1), "conf": confidences[..., None]}
    volumes = samples.amax(1) if method == "max" else (weights[method] * samples).sum(1)
    return volumes.unflatten(2, points.shape[1:4])


def make_positions(shape=(4, 5, 3)):
    grid = pk.VoxelGrid(0.3 * torch.randn(2, 3), 0.5, shape, make_random_rotations(2))
    return grid.points()


def make_arguments(size=(12, 16)):
    """Frame 1 has a mirrored and an orthographic view. Some voxels are behind the cameras."""
    cameras = make_random_cameras(2, 3, coefficient_count=0, distance=1.5)
    matrices = make_projection(cameras) * torch.tensor([[0.2], [0.2], [1]])
    matrices[1, 0, 0] = size[1] * matrices[1, 0, 2] - matrices[1, 0, 0]
    matrices[1, 1, 2] = torch.tensor([0, 0, 0, 2.0])
    tensors = torch.randn(2, 3, 4, *size), matrices, make_positions(), torch.rand(2, 3, 4) + 0.1
    return [x.double().requires_grad_() for x in tensors]


def assert_same_with_gradients(actual, expected, inputs):
    assert_close(actual, expected)
    weights = [torch.randn_like(y) for y in expected]
    gradients = [
        torch.autograd.grad(y, inputs, weights, materialize_grads=True) for y in (actual, expected)
    ]
    assert_close(*gradients)


@given(st.integers(0, 2**31), st.sampled_from(METHODS), st.integers(2, 20), st.integers(2, 20))
def test_unproject_heatmaps_matches_grid_sample(seed, method, height, width):
    torch.manual_seed(seed)
    *inputs, confidences = arguments = make_arguments((height, width))
    actual = unproject_heatmaps(*inputs, method, confidences)
    expected = unproject_with_grid_sample(*inputs, method, confidences)
    assert_same_with_gradients([actual], [expected], arguments)


@pytest.mark.parametrize("method", [*METHODS, "conf_norm"])
def test_results_match_the_original_functions(data_dir, method):
    with np.load(data_dir / "learnable_triangulation" / "layers.npz") as arrays:
        data = {name: torch.from_numpy(x) for name, x in arrays.items()}
    volumes = unproject_heatmaps(
        data["heatmaps"],
        data["proj_matricies"],
        data["coord_volumes"],
        volume_aggregation_method=method,
        vol_confidences=data["vol_confidences"],
    )
    assert_close(volumes, data[method.removesuffix("_norm")], rtol=0, atol=1e-4)
    joints, _ = integrate_tensor_3d_with_coordinates(data["softmax"], data["coord_volumes"])
    assert_close(joints, data["joints"], rtol=1e-4, atol=1e-2)  # millimetres


@pytest.mark.parametrize("positions", ["even", "uneven", "learned"])
@pytest.mark.parametrize("softmax", [True, False])
def test_integration_in_3d(softmax, positions):
    volumes = torch.randn(2, 3, 4, 5, 3, dtype=torch.float64, requires_grad=True)
    grid = pk.VoxelGrid(torch.randn(2, 3).double(), 0.5, (4, 5, 3), make_random_rotations(2))
    points = grid.points().square() if positions == "uneven" else grid.points()
    inputs = [volumes, points.requires_grad_()] if positions == "learned" else [volumes]
    weights = volumes.flatten(2).softmax(2) if softmax else volumes.flatten(2).relu()
    expected = weights @ points.flatten(1, 3), weights.view_as(volumes)
    actual = integrate_tensor_3d_with_coordinates(volumes, points, softmax=softmax)
    assert_same_with_gradients(actual, expected, inputs)


@pytest.mark.parametrize("softmax", [True, False])
def test_integration_in_2d(softmax):
    heatmaps = torch.full((1, 1, 4, 6), -50.0)
    heatmaps[0, 0, 1, 2] = heatmaps[0, 0, 3, 5] = 4
    centers, mass = integrate_tensor_2d(heatmaps, softmax)
    assert_close(centers, torch.tensor([[[3.5, 2.0]]]))
    assert_close(mass, (heatmaps > 0) * (0.5 if softmax else 4.0))


def test_both_functions_compile_to_one_graph():
    def locate(heatmaps, matrices, points, confidences):
        volumes = unproject_heatmaps(heatmaps, matrices, points, "conf", confidences)
        return integrate_tensor_3d_with_coordinates(volumes, points)

    arguments = [x.detach() for x in make_arguments()]
    compiled = torch.compile(locate, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*arguments), locate(*arguments), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"volume_aggregation_method": "mean"}, "volume_aggregation_method='mean'"),
        ({"volume_aggregation_method": "conf"}, "requires vol_confidences"),
        ({"proj_matricies": torch.zeros(2, 3, 3, 3)}, "proj_matricies must have shape"),
        ({"coord_volumes": torch.zeros(2, 5, 3)}, "coord_volumes must have shape"),
    ],
)
def test_invalid_arguments_raise(change, message):
    names = "heatmaps", "proj_matricies", "coord_volumes"
    with pytest.raises(ValueError, match=message):
        unproject_heatmaps(**dict(zip(names, make_arguments(), strict=False)) | change)
