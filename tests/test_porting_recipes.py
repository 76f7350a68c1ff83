"""The examples of docs/moving.md, against plain implementations of each project's method."""

from types import SimpleNamespace

import torch
from torch.nn.functional import grid_sample, pad
from torch.testing import assert_close

from pose_kernels.learnable_triangulation import (
    integrate_tensor_3d_with_coordinates,
    unproject_heatmaps,
)
from tests.doc_examples import run_example


def run_recipe(index):
    return SimpleNamespace(**run_example("docs/moving.md", index))


def make_box(center, sides, shape):
    axes = [torch.linspace(-side / 2, side / 2, n) for side, n in zip(sides, shape, strict=True)]
    return center + torch.cartesian_prod(*axes).view(*shape, 3)


def test_voxelpose():
    recipe = run_recipe(0)
    assert (recipe.cubes.shape, recipe.joints.shape) == ((1, 15, 32, 32, 32), (1, 15, 3))
    recipe.joints.sum().backward()
    assert all(view.grad.abs().sum() > 0 for view in recipe.heatmaps)


def test_learnable_triangulation():
    recipe = run_recipe(1)
    box = make_box(0, [recipe.cuboid_side] * 3, [recipe.volume_size] * 3)
    points = recipe.base_points[:, None, None, None] + box
    volumes = unproject_heatmaps(recipe.features, recipe.proj_matricies, points, "softmax")
    assert (volumes == 0).any()
    assert_close(recipe.volumes, volumes, rtol=0, atol=1e-3)
    joints, _ = integrate_tensor_3d_with_coordinates(volumes, points)
    assert_close(recipe.joints, joints, rtol=0, atol=0.05)


def test_faster_voxelpose():
    recipe = run_recipe(2)

    def average_views(points):
        projected = (points.reshape(-1, 3) + recipe.t[:, None]) @ recipe.K.mT
        pixels = projected[..., :2] / projected[..., 2:]
        resized = pad(pixels.clamp(-1, 1920), (0, 1), value=1) @ recipe.resize_transform.T
        grid = (2 * resized / 4 / torch.tensor([239, 127]) - 1).clamp(-1.1, 1.1)
        samples = grid_sample(recipe.heatmaps[0], grid[:, None], align_corners=True)
        unclamped = ((pixels > -1) & (pixels < 1920)).all(-1).all(0).view(points.shape[:-1])
        return samples.mean(0).view(15, *points.shape[:-1]), unclamped

    expected, unclamped = average_views(make_box(recipe.center, recipe.size, (40, 40, 10)))
    assert (expected[:, unclamped] == 0).any()
    assert_close(recipe.whole[0][:, unclamped], expected[:, unclamped], rtol=0, atol=1e-3)

    fine = make_box(recipe.center, recipe.size, (61, 61, 16))
    corners = recipe.proposals + recipe.size / 2 - recipe.center - recipe.side / 2
    starts = (corners / recipe.size * torch.tensor([60, 60, 15])).round().int().tolist()
    for cube, (x, y, z) in zip(recipe.cubes, starts, strict=True):
        expected, _ = average_views(fine[x : x + 16, y : y + 16, z:])
        assert_close(cube[..., : 16 - z], expected, rtol=0, atol=1e-3)

    positions = make_box(0, [recipe.side] * 3, [16] * 3)[:, :, 0, :2].flatten(0, 1)
    expected = (100 * recipe.planes.flatten(3)).softmax(-1) @ positions
    assert_close(recipe.offsets, expected, rtol=0, atol=0.05)


def test_dannce():
    recipe = run_recipe(3)
    axis = torch.arange(recipe.vmin + 7.5, recipe.vmax, 15)
    points = torch.stack(torch.meshgrid(axis, axis, axis, indexing="xy"), -1) + recipe.com
    for view, image in enumerate(recipe.images[0]):
        x, y, z = (points @ recipe.r[view] + recipe.t[view]).unbind(-1)
        x, y, (k1, k2, k3), (p1, p2) = x / z, y / z, recipe.radial[view], recipe.tangential[view]
        s = x * x + y * y
        gain = 1 + k1 * s + k2 * s**2 + k3 * s**3 + 2 * p1 * y + 2 * p2 * x
        distorted = torch.stack([x * gain + p2 * s, y * gain + p1 * s, z / z], -1)
        u, v, _ = (distorted @ recipe.K[view]).unbind(-1)
        assert (v < -1).any()
        expected = image[v.clamp(0, 95).round().long(), u.clamp(0, 127).round().long()]
        stable = ((torch.stack([u, v]) % 1 - 0.5).abs() > 1e-3).all(0)
        actual = recipe.volumes[0, 3 * view : 3 * view + 3].movedim(0, -1)
        assert_close(actual[stable], expected[stable].float(), rtol=0, atol=0)
