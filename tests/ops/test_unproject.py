import math

import pytest
import torch
from hypothesis import strategies as st
from torch.testing import assert_close

import pose_kernels as pk
from tests.random_cameras import make_random_cameras

from . import layouts
from .harness import (
    DTYPES,
    assert_accurate,
    assert_accurate_for_any,
    deterministic,
    format_dtype,
    run,
)
from .problems import LARGE, make_crop_mappings, make_random_grid, make_unproject_problem
from .targets import each_target, is_interpreted, is_kernel, is_native_kernel

OP = "unproject"
REDUCTIONS = ["mean", "sum", "max", "softmax"]
EACH_REDUCTION = pytest.mark.parametrize("reduce", REDUCTIONS)


@pytest.mark.parametrize("weights", [None, "channel"])
@EACH_REDUCTION
@each_target(OP, is_kernel)
def test_reductions_and_weights(target, reduce, weights):
    assert_accurate(make_unproject_problem(reduce=reduce, weights=weights), target)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=format_dtype)
@EACH_REDUCTION
@each_target(OP, is_kernel)
def test_reductions_in_other_dtypes(target, reduce, dtype):
    assert_accurate(make_unproject_problem(batch=1, reduce=reduce), target, dtype)


@EACH_REDUCTION
@each_target(OP, is_native_kernel)
def test_reductions_over_many_tiles(target, reduce):
    assert_accurate(LARGE[OP]().given(reduce=reduce), target)


@EACH_REDUCTION
@each_target(OP, is_kernel)
def test_reductions_in_deterministic_mode(target, reduce):
    assert_accurate(make_unproject_problem(batch=1, reduce=reduce), target, context=deterministic)


GEOMETRY = {
    "4 coefficients": lambda: {"lens": 4},
    "5 coefficients": lambda: {"lens": 5},
    "8 coefficients and skew": lambda: {
        "cameras": make_random_cameras(3, coefficient_count=8, skew=9.0)
    },
    "a rig per frame": lambda: {"cameras": make_random_cameras(2, 3)},
    "a size per camera": lambda: {
        "cameras": make_random_cameras(3, image_size=[(64, 48), (40, 70), (50, 30)])
    },
    "cameras inside the grid": lambda: {"cameras": make_random_cameras(3, distance=0.6)},
    "upright grids": lambda: {"grid": make_random_grid(2, (3, 6, 7), rotated=False)},
    "a grid within a few pixels": lambda: {"grid": make_random_grid(2, (3, 6, 7), extent=0.3)},
    "one crop": lambda: {"image_to_heatmap": make_crop_mappings()},
    "a crop per view": lambda: {"image_to_heatmap": make_crop_mappings(3)},
    "a crop per frame and view": lambda: {"image_to_heatmap": make_crop_mappings(2, 3)},
    "a mirrored image": lambda: {"image_to_heatmap": torch.tensor([[-0.2, 0, 12], [0, 0.2, 0]])},
    "resized": lambda: {"image_to_heatmap": pk.resize_mapping((64, 48), (9, 13))},
    "letterboxed": lambda: {"image_to_heatmap": pk.letterbox_mapping((64, 48), (9, 13))},
}


@pytest.mark.parametrize("geometry", GEOMETRY)
@each_target(OP, is_kernel, exhaustive=is_interpreted)
def test_geometry(target, geometry):
    results = assert_accurate(make_unproject_problem(**GEOMETRY[geometry]()), target)
    assert results["output"].any()


@each_target(OP, is_kernel)
def test_every_optional_tensor_with_strides(target):
    index = torch.tensor([1, 0])
    problem = make_unproject_problem(
        views=2, lens=5, frame_index=index, image_to_heatmap=make_crop_mappings(2, 2)
    )
    assert_accurate(problem, target, layout=layouts.double_strides)


@each_target(OP)
def test_any_length_unit(target):
    metres = make_unproject_problem()
    rig, grid = metres["cameras"], metres["grid"]
    millimetres = metres.given(
        cameras=pk.Cameras(rig.K, rig.R, 1024 * rig.t, rig.image_size, rig.distortion),
        grid=pk.VoxelGrid(1024 * grid.center, 1024 * grid.spacing, grid.shape, grid.rotation),
    )
    assert_close(run(millimetres.to(target.device)), run(metres.to(target.device)))


@each_target(OP)
def test_float64_geometry_with_float32_heatmaps(target):
    """Calibrations loaded through numpy are float64."""
    problem = make_unproject_problem().to(target.device)
    mixed = problem.given(cameras=problem["cameras"].to(torch.float64))
    assert_close(run(mixed), run(problem), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, layouts.channels_last])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
@each_target(OP)
def test_memory_format(target, memory_format, layout):
    results = assert_accurate(
        make_unproject_problem(memory_format=memory_format), target, layout=layout
    )
    assert results["output"].is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("channels", [1, 16, 17, 70])
@each_target(OP, is_kernel)
def test_any_number_of_channels(target, channels):
    assert_accurate(
        make_unproject_problem(1, 2, channels, shape=(2, 6, 7), weights="channel"), target
    )


@pytest.mark.parametrize("reduce", ["mean", "softmax"])
@each_target(OP, is_kernel, exhaustive=is_interpreted)
def test_more_views_than_bits_in_a_word(target, reduce):
    assert_accurate(
        make_unproject_problem(batch=1, views=35, shape=(2, 4, 7), reduce=reduce), target
    )


@each_target(OP, is_kernel)
def test_many_voxels_add_to_each_pixel(target):
    assert_accurate(
        make_unproject_problem(batch=1, views=2, size=(2, 3), shape=(9, 11, 13)), target
    )


@each_target(OP, is_kernel)
def test_voxels_many_pixels_apart(target):
    assert_accurate(make_unproject_problem(batch=1, views=2, size=(40, 130)), target)


@each_target(OP)
def test_every_grid_reads_a_single_frame(target):
    assert_accurate(make_unproject_problem(batch=1, grids=3), target)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=format_dtype)
@each_target(OP)
def test_frame_index_with_repeats_padding_and_an_unread_frame(target, dtype):
    problem = make_unproject_problem(
        batch=3,
        grids=4,
        frame_index=torch.tensor([2, -1, 0, 2], dtype=dtype),
        cameras=make_random_cameras(3, 3, coefficient_count=0),
        image_to_heatmap=make_crop_mappings(3, 3),
    )
    problem["heatmaps"][1] = math.nan
    results = assert_accurate(problem, target)
    assert not results["output"][1].any()
    assert not results["grad heatmaps"][1].any()
    assert not results["grad view_weights"][1].any()


@each_target(OP)
def test_frames_without_people(target):
    problem = make_unproject_problem(grids=0, frame_index=torch.zeros(0, dtype=torch.long))
    results = assert_accurate(problem, target)
    assert results["output"].shape == (0, 5, 3, 6, 7)


@pytest.mark.parametrize("bad", [2, -2, 2**32, -(2**63)])
@each_target(OP, lambda target: not target.on_gpu)
def test_a_bad_frame_index_raises_on_the_cpu(target, bad):
    with pytest.raises((IndexError, ValueError), match="frame_index"):
        make_unproject_problem(frame_index=torch.tensor([0, bad]))()


@pytest.mark.parametrize("bad", [2, -2, 2**32, -(2**63)])
@each_target(OP, lambda target: target.on_gpu or target.emulated)
def test_a_bad_frame_index_gives_nan_on_a_gpu(target, bad, monkeypatch):
    if target.emulated:
        monkeypatch.setitem(pk.unproject.__globals__, "check_frames", lambda *_: None)
    padded = run(make_unproject_problem(frame_index=torch.tensor([0, -1])).to(target.device))
    torch.manual_seed(0)
    results = run(make_unproject_problem(frame_index=torch.tensor([0, bad])).to(target.device))
    assert results["output"][1].isnan().all()
    assert_close(results["output"][0], padded["output"][0])
    assert not results["grad heatmaps"][1].any()


@pytest.mark.parametrize("weights", ["view", "channel"])
@EACH_REDUCTION
@each_target(OP)
def test_a_view_of_weight_zero_is_absent(target, reduce, weights):
    problem = make_unproject_problem(reduce=reduce, weights=weights)
    absent = torch.rand(problem["view_weights"].shape) < 0.3
    absent[0, 1] = absent.view(2, 3, -1)[1, :, 0] = True
    problem["view_weights"][absent] = 0
    problem["heatmaps"][absent] = math.nan
    results = assert_accurate(problem, target)
    assert all(result.isfinite().all() for result in results.values())
    assert not results["grad heatmaps"].cpu()[absent].any()
    assert not results["grad view_weights"].cpu()[absent].any()


@pytest.mark.parametrize("weights", ["view", "channel"])
@pytest.mark.parametrize("weight", [1e-41, 1e-45, 2e-38])
@pytest.mark.parametrize("reduce", ["mean", "sum"])
@each_target(OP, exhaustive=is_interpreted)
def test_a_subnormal_weight_counts_as_any_other(target, reduce, weight, weights):
    problem = make_unproject_problem(reduce=reduce, weights=weights)
    problem["view_weights"][:, 1] = weight
    # Some voxels are seen by that view alone.
    others = problem.given(view_weights=problem["view_weights"].index_fill(1, torch.tensor(1), 0))
    assert reduce == "sum" or (others()[0] == 0).sum() > (problem()[0] == 0).sum()
    results = assert_accurate(problem, target)
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize(
    "weights", [(1e-41, 3e-41, 2e-42), (3e38, 2e38, 1e38), (1, 1e-41, 3e-41), (1e38, 1e-44, 0)]
)
@each_target(OP)
def test_the_mean_takes_weights_at_the_ends_of_the_range(target, weights):
    problem = make_unproject_problem().given(view_weights=torch.tensor(weights).expand(2, 3))
    results = assert_accurate(problem, target, grad_names=["heatmaps"])
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@each_target(OP)
def test_the_mean_ignores_the_scale_of_the_weights(target, scale):
    problem = make_unproject_problem().to(target.device)
    assert_close(problem.given(view_weights=scale * problem["view_weights"])(), problem())


@pytest.mark.parametrize("shift", [-300, 300])
@pytest.mark.parametrize("reduce", ["max", "softmax"])
@each_target(OP, is_kernel)
def test_nothing_is_clamped_and_nothing_overflows(target, reduce, shift):
    problem = make_unproject_problem(batch=1, reduce=reduce)
    assert_accurate(problem.given(heatmaps=problem["heatmaps"] + shift), target)


@each_target(OP)
def test_max_takes_the_first_of_equals(target):
    problem = make_unproject_problem(reduce="max")
    twins = problem.given(
        heatmaps=problem["heatmaps"][:, [0, 0, 0]], cameras=problem["cameras"].select([0, 0, 0])
    )
    twins["view_weights"][1, 0] = 0
    gradient = run(twins.to(target.device))["grad heatmaps"]
    assert gradient.flatten(2).any(-1).tolist() == [[True, False, False], [False, True, False]]


@EACH_REDUCTION
@each_target(OP, is_kernel)
def test_nan_in_a_heatmap_reaches_only_the_voxels_that_read_it(target, reduce):
    problem = make_unproject_problem(reduce=reduce)
    problem["heatmaps"][0, 1, 2, 4, 6] = problem["heatmaps"][1, :, 0, 0, 0] = math.nan
    output = assert_accurate(problem, target, grad_names=[])["output"]
    assert 0 < output[0].isnan().sum() < output[0, 2].numel()


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("field", ["K", "R", "t", "distortion"])
@each_target(OP, exhaustive=is_interpreted)
def test_a_non_finite_camera_sees_nothing(target, field, value):
    problem = make_unproject_problem(batch=1, views=2, lens=5 if field == "distortion" else 0)
    without = problem.given(view_weights=problem["view_weights"] * torch.tensor([1, 0]))
    with pk.use_backend("reference"):
        expected = run(without.to(target.device))
    getattr(problem["cameras"], field)[1] = value
    if field == "t":
        problem["cameras"].t[1, 2] = 3
    if field == "R":
        problem["cameras"].R[1, 2] = 0
    assert_close(run(problem.to(target.device)), expected, rtol=1e-4, atol=1e-4)


@each_target(OP)
def test_a_grid_at_nan_is_seen_by_no_view(target):
    problem = make_unproject_problem()
    problem["grid"].center[0] = math.nan
    results = assert_accurate(problem, target)
    assert not results["output"][0].any()
    assert not results["grad heatmaps"][0].any()


@each_target(OP, is_kernel)
def test_any_shape(target):
    assert_accurate_for_any(
        target,
        make_unproject_problem,
        batch=st.integers(1, 2),
        views=st.integers(1, 4),
        channels=st.integers(1, 20),
        size=st.tuples(st.integers(1, 20), st.integers(1, 20)),
        shape=st.tuples(st.integers(1, 5), st.integers(1, 5), st.integers(1, 20)),
        lens=st.sampled_from([0, 5, 4, 8]),
        weights=st.sampled_from([None, "view", "channel"]),
        reduce=st.sampled_from(REDUCTIONS),
        memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last_3d]),
    )


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("heatmaps", lambda heatmaps: heatmaps[0]),
        ("heatmaps", lambda heatmaps: heatmaps.long()),
        ("cameras", lambda cameras: cameras.select([0, 1])),
        ("cameras", lambda cameras: make_random_cameras(5, 3).to(cameras.device)),
        ("cameras", lambda cameras: cameras.to("meta")),
        ("cameras", lambda cameras: cameras.K),
        ("grid", lambda grid: make_random_grid(3, grid.shape).to(grid.device)),
        ("grid", lambda grid: grid.to("meta")),
        ("view_weights", lambda weights: weights[0]),
        ("view_weights", lambda weights: weights[..., None].expand(-1, -1, 4)),
        ("view_weights", lambda weights: weights.to("meta")),
        ("frame_index", lambda index: index[:1]),
        ("frame_index", lambda index: index.float()),
        ("image_to_heatmap", lambda mapping: mapping.mT),
        ("image_to_heatmap", lambda mapping: mapping[:2]),
        ("grid", lambda grid: grid.shape),
        ("reduce", lambda _: "median"),
        ("mode", lambda _: "bicubic"),
        ("padding_mode", lambda _: "reflection"),
        ("memory_format", lambda _: torch.channels_last),
    ],
)
@each_target(OP)
def test_a_bad_argument_raises_with_its_name(target, name, change):
    index = torch.tensor([1, 0]) if name == "frame_index" else None
    problem = make_unproject_problem(frame_index=index, image_to_heatmap=make_crop_mappings(3)).to(
        target.device
    )
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}"):
        problem.given(**{name: change(problem[name])})()
