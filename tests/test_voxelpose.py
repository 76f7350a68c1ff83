import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pose_kernels as pk
from bench.ops.voxelpose_layers import (
    compute_plain_soft_argmax,
    make_cfg,
    make_meta,
    project_with_grid_sample,
)
from pose_kernels.voxelpose import ProjectLayer, SoftArgmaxLayer
from tests.random_cameras import make_random_cameras, make_random_rotations

CFG = make_cfg((96, 64), (24, 16))
DEVICES = ["cpu", *[pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available()]


def make_inputs(cfg=CFG, batch_size=2, size=(16, 24), image_size=(64, 48)):
    """Three views' heatmaps, some of them outside [0, 1], and their meta in millimetres."""
    rig = make_random_cameras(batch_size, 3, image_size=image_size)
    meta = make_meta(cfg, rig.replace(t=1000 * rig.t))
    return [(3 * torch.rand(batch_size, 2, *size) - 1).requires_grad_() for _ in meta], meta


def assert_nearly_all_close(actual, expected):
    """A voxel on an image's edge, or at the clamp, may differ by rounding."""
    assert actual.shape == expected.shape
    assert (~torch.isclose(actual, expected, rtol=1e-3, atol=1e-3)).float().mean() < 0.005


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["room", "person"])
def test_results_match_voxelpose_outputs(data_dir, name, device):
    with np.load(data_dir / "voxelpose/layers.npz") as file:
        saved = {key: torch.from_numpy(array) for key, array in file.items()}
    K, R, t, distortion = (saved[key][None] for key in ("K", "R", "t", "distortion"))
    cfg, expected = make_cfg((960, 512), (60, 32)), saved[f"{name}_volume"]
    meta = make_meta(cfg, pk.Cameras(K, R, 1000 * t, saved["image_size"], distortion))
    shape = list(expected.shape[1:])
    sides = (1000 * saved[f"{name}_spacing"] * (torch.tensor(shape) - 1)).tolist()
    center = (1000 * saved[f"{name}_center"]).tolist()
    heatmaps = list(saved["heatmaps"][:, None].to(device))

    cubes, grids = ProjectLayer(cfg)(heatmaps, meta, sides, [center], shape)
    comparable = saved[f"{name}_comparable"]
    assert_close(cubes[0].cpu()[:, comparable], expected[:, comparable], rtol=0, atol=2e-5)
    if name == "person":
        joints = SoftArgmaxLayer(cfg)(expected[None].to(device), grids)
        assert_close(joints[0].cpu(), 1000 * saved["person_joints"], rtol=0, atol=0.01)
    # The other tests' oracle also matches where VoxelPose samples views that cannot see a voxel.
    plain, _ = project_with_grid_sample(
        cfg, list(saved["heatmaps"][:, None]), meta, sides, torch.tensor([center]), shape
    )
    assert_nearly_all_close(plain[0], expected)


@given(
    st.integers(0, 2**32),
    st.sampled_from([(96, 64), (64, 96)]),
    st.sampled_from([(64, 48), (40, 64)]),
    st.sampled_from([4, 8]),
    st.tuples(*[st.integers(1, 12)] * 2, st.just(9)),
)
def test_values_and_gradients_match_plain_pytorch(seed, network, image_size, stride, shape):
    torch.manual_seed(seed)
    cfg = make_cfg(network, (network[0] // 4, network[1] // 4))
    # Heatmaps larger than configured would lose the image's far edges, where the two differ.
    size = (network[1] // stride, network[0] // stride)
    heatmaps, meta = make_inputs(cfg, 3, size, image_size)
    centers = torch.cat([100 * torch.randn(3, 3), torch.tensor([[0, 0.9], [-1, 0.1], [2, 0.5]])], 1)
    arguments = (heatmaps, meta, [1500.0, 1200.0, 1000.0], centers, shape)
    (cubes, grids), expected = (
        ProjectLayer(cfg)(*arguments),
        project_with_grid_sample(cfg, *arguments),
    )
    assert_nearly_all_close(cubes, expected[0])
    assert_close(grids, expected[1], rtol=0, atol=1e-3)
    assert cubes[0].any() and not cubes[1].any() and not grids[1].any()
    upstream = torch.randn_like(cubes)
    actual, plain = (
        torch.autograd.grad(output, heatmaps, upstream) for output in (cubes, expected[0])
    )
    assert_nearly_all_close(torch.stack(actual), torch.stack(plain))


def test_heatmaps_larger_than_configured_match_plain_pytorch():
    """The grid is small, to stay away from the image's far edges."""
    heatmaps, meta = make_inputs(size=(32, 48))
    arguments = (heatmaps, meta, [400.0] * 3, torch.zeros(1, 3), (7, 8, 9))
    results = [ProjectLayer(CFG)(*arguments)[0], project_with_grid_sample(CFG, *arguments)[0]]
    assert results[0].any()
    assert_nearly_all_close(*results)
    upstream = torch.randn_like(results[0])
    gradients = [torch.stack(torch.autograd.grad(x, heatmaps, upstream)) for x in results]
    assert_nearly_all_close(*gradients)


def test_arguments_may_be_numbers_lists_or_arrays():
    heatmaps, meta = make_inputs()
    layer, centers = ProjectLayer(CFG), torch.tensor([[10.0, 20, 30]] * 2)
    expected = layer(heatmaps, meta, torch.tensor([900.0] * 3), centers, torch.tensor([4] * 3))
    arrays = torch.utils._pytree.tree_map(np.asarray, meta)
    assert_close(layer(heatmaps, arrays, 900, [np.array([10, 20, 30])], 4), expected)
    assert_close(layer(heatmaps, meta, np.full(3, 900), [centers[0]], np.full(3, 4)), expected)
    assert not list(layer.state_dict()) + list(SoftArgmaxLayer(CFG).state_dict())


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_nan_becomes_zero_and_zero_heatmaps_get_gradients(backend):
    _, meta = make_inputs()
    heatmaps = torch.zeros(3, 2, 2, 16, 24)
    heatmaps[1, 0, 1] = torch.nan
    with pk.use_backend(backend):
        cubes, _ = ProjectLayer(CFG)(list(heatmaps.requires_grad_()), meta, 300, [[0, 0, 0]], 4)
    assert not cubes.any()
    cubes.sum().backward()
    assert_close(heatmaps.grad.sum((0, 3, 4)), torch.tensor([[64.0, 0], [64, 64]]))


@pytest.mark.parametrize("kind", ["regular", "rotated", "perturbed", "flat", "learned", "empty"])
def test_soft_argmax_accepts_any_positions(kind, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "pose_kernels.ops.positions.soft_argmax",
        lambda *a, **k: calls.append(1) or pk.soft_argmax(*a, **k),
    )
    centers = torch.tensor([[3000.0, -2000, 900], [10, 20, 30]])
    _, grids = ProjectLayer(CFG)(*make_inputs(), 2000, centers, [5, 1, 7])
    x = (torch.rand(2, 3, 5, 1, 7) / 50).requires_grad_()
    match kind:
        case "rotated":
            grids = grids @ make_random_rotations(2)
        case "perturbed":
            grids[1, 17] += 500
        case "flat":
            x = x.flatten(2)
        case "learned":
            grids.requires_grad_()
        case "empty":
            x, grids = x[:0], grids[:0]
    actual, plain = SoftArgmaxLayer(CFG)(x, grids), compute_plain_soft_argmax(CFG, x, grids)
    assert len(calls) == (kind in ("regular", "rotated", "empty"))
    assert_close(actual, plain, rtol=0, atol=5e-3)
    learned = [tensor for tensor in (x, grids) if tensor.requires_grad]
    gradients = [torch.autograd.grad(joints.sum(), learned) for joints in (actual, plain)]
    assert_close(*gradients, rtol=1e-3, atol=0.05)


def test_geometry_stays_exact_under_autocast():
    heatmaps, meta = make_inputs()
    x = torch.rand(2, 2, 4, 4, 4).bfloat16()
    expected = ProjectLayer(CFG)(heatmaps, meta, 900, [[100, 200, 300]], 4)
    with torch.autocast("cpu"):
        cubes, grids = ProjectLayer(CFG)(
            [h.bfloat16() for h in heatmaps], meta, 900, [[100, 200, 300]], 4
        )
        joints = SoftArgmaxLayer(CFG)(x, grids)
    assert_close(cubes.float(), expected[0], rtol=0, atol=0.02)
    assert_close(joints, compute_plain_soft_argmax(CFG, x.float(), expected[1]), rtol=0, atol=0.01)


def test_invalid_arguments_raise():
    (heatmaps, meta), layer = make_inputs(), ProjectLayer(CFG)
    with pytest.raises(ValueError, match="heatmaps must have 1 to 2 views, got 3"):
        layer(heatmaps, meta[:2], 900, [[0, 0, 0]], 4)
    with pytest.raises(ValueError, match=r"grid_center must have shape \(1 or 2, 3 or more\)"):
        layer(heatmaps, meta, 900, [0, 0, 0], 4)
    with pytest.raises(ValueError, match=r"'center' must have shape \(2, 2\)"):
        layer(heatmaps, make_inputs(batch_size=1)[1], 900, [[0, 0, 0]], 4)
    with pytest.raises(ValueError, match=r"x and grids must be .* and \(1, 60, 3\)"):
        SoftArgmaxLayer(CFG)(torch.zeros(1, 2, 4, 4, 4), torch.zeros(1, 60, 3))
