import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pose_kernels as pk
from tests.random_cameras import make_random_rotations


@given(st.tuples(*[st.integers(1, 4)] * 3), st.booleans())
def test_points_match_the_formula(shape, rotated):
    center, spacing = torch.randn(2, 3), torch.rand(3) + 0.1
    rotation = make_random_rotations(2) if rotated else torch.eye(3).expand(2, 3, 3)
    points = pk.VoxelGrid(center, spacing, shape, rotation if rotated else None).points()
    assert points.shape == (2, *shape, 3)
    for index in itertools.product(*map(range, shape)):
        offset = (torch.tensor(index) - (torch.tensor(shape) - 1) / 2) * spacing
        assert_close(points[:, *index], center + rotation @ offset)


def test_voxelpose_spacing_puts_the_end_voxels_on_the_faces():
    points = pk.VoxelGrid(torch.tensor([[0.0, 0, 1]]), 2 / 7, (8, 8, 8)).points()
    assert_close(points[0, 0, 0, 0], torch.tensor([-1.0, -1, 0]))
    assert_close(points[0, -1, -1, -1], torch.tensor([1.0, 1, 2]))


def test_integer_centers_do_not_truncate_the_spacing():
    grid = pk.VoxelGrid([[0, 0, 1]], 0.5, (2, 1, 1))
    assert grid.points().flatten().tolist() == [-0.25, 0, 1, 0.25, 0, 1]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("center", torch.zeros(3)),
        ("spacing", (0.1, 0.1)),
        ("shape", (4, 4)),
        ("shape", (4, 0, 4)),
        ("shape", 4),
        ("rotation", torch.zeros(3, 3, 3)),
    ],
)
def test_invalid_shape_raises(name, value):
    arguments = {"center": torch.zeros(2, 3), "spacing": 0.1, "shape": (4, 4, 4), name: value}
    with pytest.raises(ValueError, match=f"^{name} "):
        pk.VoxelGrid(**arguments)
