import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import pose_kernels as pk
from tests.random_cameras import make_random_cameras, make_random_rotations

RECORDS = {
    "cameras": lambda: make_random_cameras(3),
    "pinhole": lambda: make_random_cameras(3, coefficient_count=0),
    "grid": lambda: pk.VoxelGrid(torch.randn(2, 3), 0.1, (2, 3, 4), make_random_rotations(2)),
    "graph": lambda: pk.CategoryGraph(torch.rand(2, 3, 3)),
}


@pytest.fixture(params=RECORDS)
def record(request):
    return RECORDS[request.param]()


@pytest.mark.parametrize("make_copy", [lambda r: tree_map(torch.clone, r), copy.deepcopy])
def test_a_copy_keeps_every_field(record, make_copy):
    copied = make_copy(record)
    assert type(copied) is type(record)
    assert vars(copied).keys() == vars(record).keys()
    for name, value in vars(record).items():
        copied_value = getattr(copied, name)
        assert torch.equal(copied_value, value) if torch.is_tensor(value) else copied_value == value


def test_to_moves_every_tensor(record):
    assert all(leaf.is_meta for leaf in tree_leaves(record.to("meta")))


@pytest.mark.parametrize(
    ("requested", "expected"), [(torch.float64, torch.float64), (torch.bfloat16, torch.float32)]
)
def test_to_keeps_at_least_float32_and_integer_indices(record, requested, expected):
    for old, new in zip(tree_leaves(record), tree_leaves(record.to(requested)), strict=True):
        assert new.dtype == (expected if old.is_floating_point() else old.dtype)
        assert torch.equal(new.to(old.dtype), old)


def test_constructors_read_no_tensor_values():
    """Meta tensors have none, so any op that would synchronize a GPU raises here."""
    K, t = torch.empty(2, 3, 3, device="meta"), torch.empty(2, 3, device="meta")
    assert pk.Cameras(K, K, t, (64, 48), K.new_empty(2, 5)).image_size.is_meta
    assert pk.VoxelGrid(t, (0.1, 0.1, 0.2), (4, 4, 4), K).spacing.is_meta
