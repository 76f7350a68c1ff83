"""Paths that the CPU kernels take only at certain sizes or thread counts (docs/cpu-kernels.md)."""

import math

import pytest
import torch
from hypothesis import strategies as st

import pose_kernels as pk
from tests.random_cameras import make_random_cameras

from . import layouts
from .harness import (
    assert_accurate,
    assert_accurate_for_any,
    assert_identical,
    format_dtype,
    run,
    use_threads,
)
from .problems import make_graph_conv_problem, make_soft_argmax_problem, make_unproject_problem
from .targets import each_target, is_default_kernel

PRODUCTS = {
    "few frames": (3, (64, 96)),
    "few frames in two blocks": (13, (49, 70)),
    "odd frames": (33, (64, 96)),
    "two blocks": (131, (32, 64)),
    "thin": (9, (70, 3)),
    "thin in blocks and groups": (150, (128, 6)),
    "narrow output": (1, (70, 4)),
    "narrow input": (3, (2, 70)),
    "narrow input in blocks": (131, (3, 200)),
    "stacked into pairs": (33, (7, 300)),
    "thin, one tile of frames": (4, (700, 3)),
}


def transposed(x):
    return x.mT.contiguous().mT if x.ndim > 1 else x


def is_cpu_backend(target):
    return target.backend == "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=format_dtype)
@pytest.mark.parametrize(
    ("batch", "widths"),
    PRODUCTS.values(),
    ids=PRODUCTS,
)
@pytest.mark.parametrize("optional", [("node_weight", "bias"), ()], ids=["F", "no F"])
@each_target("graph_conv", is_cpu_backend)
def test_each_kind_of_product(target, batch, widths, optional, dtype):
    problem = make_graph_conv_problem(batch=batch, nodes=11, widths=widths, optional=optional)
    with use_threads(2):
        assert_accurate(problem, target, dtype)


@pytest.mark.parametrize("layout", [transposed, *layouts.LAYOUTS[-3:]])
@pytest.mark.parametrize("widths", [(34, 36), (33, 35), (70, 3)])
@each_target("graph_conv", lambda target: is_cpu_backend(target) and is_default_kernel(target))
def test_bfloat16_weights_are_paired_from_any_layout(target, widths, layout):
    assert_accurate(make_graph_conv_problem(widths=widths), target, torch.bfloat16, layout=layout)


@each_target("graph_conv", is_cpu_backend)
def test_a_thin_layer_spreads_nan_only_along_edges(target):
    problem = make_graph_conv_problem(
        batch=8, nodes=11, widths=(40, 3), density=0.1, activation=None
    )
    problem["x"][2, 1, 4] = torch.nan
    assert_accurate(problem, target, grad_names=["x", "node_weight"])


@pytest.mark.parametrize("grad_names", [["x"], ["weight"], ["bias"], None], ids=str)
@pytest.mark.parametrize("layout", [transposed, *layouts.LAYOUTS])
@each_target("graph_conv", lambda target: is_cpu_backend(target) and is_default_kernel(target))
def test_stacked_inputs_in_any_layout(target, layout, grad_names):
    problem = make_graph_conv_problem(batch=20, nodes=11, widths=(3, 200), optional=("bias",))
    shape = problem["weight"].shape
    assert_accurate(problem, target, layout=layout, grad_names=grad_names)
    # Only a W whose categories are contiguous is stacked.
    assert_accurate(
        problem,
        target,
        layout=lambda x: x if x.shape == shape else layout(x),
        grad_names=grad_names,
    )


@each_target("graph_conv", is_cpu_backend)
def test_stacked_inputs_spread_nan_only_along_edges(target):
    problem = make_graph_conv_problem(
        8, 11, 7, (3, 200), density=0.06, activation=None, optional=()
    )
    problem["x"][2, 1, 2] = torch.nan
    assert_accurate(problem, target, grad_names=["x"])


# Few voxels are sorted by row, and many go through an atlas.
@pytest.mark.parametrize("voxel_count", [13, 1001])
@each_target("unproject", is_cpu_backend)
def test_distortion_that_moves_samples_out_of_their_box(target, voxel_count):
    # The line bows by 4 pixels between the points from which its box is estimated.
    cameras = pk.Cameras(
        torch.tensor([[[40.0, 0, 50], [0, 400, 0], [0, 0, 1]]]),
        torch.eye(3)[None],
        torch.zeros(1, 3),
        (100, 300),
        torch.tensor([[-0.15, 0, 0, 0]]),
    )
    grid = pk.VoxelGrid(torch.tensor([[0, 0.6, 1.0]]), 2 / (voxel_count - 1), (voxel_count, 1, 1))
    problem = make_unproject_problem(batch=1, views=1, channels=17, size=(300, 100), weights=None)
    problem = problem.given(cameras=cameras, grid=grid).with_geometry_inputs()
    assert_accurate(problem, target, torch.float64)


MAPPINGS = {
    "padded": [[0.3, 0, 5], [0, 0.3, 8]],
    "cropped": [[0.6, 0, -10], [0, 0.6, -4]],
    "mirrored": [[-0.3, 0, 35], [0, 0.3, 8]],
    "turned": [[0.28, -0.1, 9], [0.1, 0.28, 3]],
    "flattened": [[0.3, 0, 5], [0, 0, 8.3]],
}


@pytest.mark.parametrize("mapping", MAPPINGS.values(), ids=MAPPINGS)
@pytest.mark.parametrize("padding_mode", [None, "border"])
@each_target("unproject", is_cpu_backend)
def test_runs_that_lie_just_inside_or_outside_the_image(target, mapping, padding_mode):
    # Each run along z is nearly one point of the image, and the grid reaches past all its edges.
    K = torch.tensor([[[400.0, 0, 50], [0, 400, 40], [0, 0, 1]]])
    cameras = pk.Cameras(K, torch.eye(3)[None], torch.zeros(1, 3), (100, 80))
    grid = pk.VoxelGrid(torch.tensor([[0, 0, 4.0]]), (0.013, 0.031, 0.001), (100, 36, 16))
    problem = make_unproject_problem(batch=1, views=1, channels=1, size=(40, 40), weights=None)
    problem = problem.given(cameras=cameras, grid=grid, image_to_heatmap=torch.tensor(mapping))
    assert_accurate(problem.given(padding_mode=padding_mode), target)


@each_target("unproject", is_cpu_backend)
def test_threads_partition_views_when_atlases_are_large(target):
    problem = make_unproject_problem(
        batch=1, views=3, channels=16, size=(240, 320), shape=(48, 48, 48)
    )
    with use_threads(4):
        assert_accurate(problem, target)


@each_target("unproject", lambda target: is_cpu_backend(target) and is_default_kernel(target))
def test_threads_that_partition_views_add_up_the_gradient_of_points(target):
    problem = make_unproject_problem(
        batch=1, views=3, channels=16, size=(150, 200), shape=(30,) * 3
    )
    problem = problem.given(grid=problem["grid"].points(), reduce="variance")
    with use_threads(3):
        assert_accurate(problem.with_geometry_inputs(), target, torch.float64)


def make_sparse_problem(point_count=40, size=(70, 90), **options):
    """Points that are far fewer than the pixels, and spread beyond the images."""
    problem = make_unproject_problem(**{"batch": 1, "channels": 19, "size": size} | options)
    points = 3 * torch.rand(options.get("grids", problem.batch.shape[0]), point_count, 3) - 1.5
    return problem.given(grid=points).with_geometry_inputs()


@pytest.mark.parametrize("reduce", ["mean", "max", "softmax", "variance", "none"])
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (torch.float32, layouts.double_strides),
        (torch.float64, torch.Tensor.contiguous),
        (torch.bfloat16, layouts.to_maps_channels_last),
    ],
    ids=["float32-strided", "float64", "bfloat16-channels-last"],
)
@each_target("unproject", is_cpu_backend)
def test_sparse_points_on_several_threads(target, reduce, dtype, layout):
    problem = make_sparse_problem(
        150, (100, 130), grids=2, channels=33, reduce=reduce, weights=None
    )
    with use_threads(3):
        assert_accurate(problem, target, dtype, layout=layout)


@each_target("unproject", is_cpu_backend)
def test_sparse_points_with_any_options(target):
    assert_accurate_for_any(
        target,
        make_sparse_problem,
        point_count=st.integers(1, 30),
        batch=st.integers(1, 2),
        views=st.integers(1, 3),
        channels=st.integers(8, 40),
        weights=st.sampled_from([None, "view", "channel"]),
        reduce=st.sampled_from(["mean", "sum", "max", "softmax", "variance", "none"]),
        mode=st.sampled_from(["bilinear", "nearest"]),
        padding_mode=st.sampled_from([None, "zeros", "border"]),
        memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last_3d]),
    )


@each_target("unproject", is_cpu_backend)
def test_a_sparse_grid_of_several_planes(target):
    problem = make_unproject_problem(channels=24, size=(90, 120), shape=(6, 3, 3), weights=None)
    with use_threads(2):
        assert_accurate(problem.with_geometry_inputs(), target, torch.float64)


@each_target("unproject", is_cpu_backend)
def test_sparse_nearest_samples_read_one_pixel(target):
    problem = make_sparse_problem(mode="nearest", reduce="none")
    problem["heatmaps"][..., ::2, ::2] = math.nan
    assert assert_accurate(problem, target, grad_names=[])["output"].isnan().any()


@pytest.mark.parametrize("size", [(9, 13), (70, 90)], ids=["atlas", "sparse"])
@each_target("unproject", is_cpu_backend)
def test_a_channel_of_weight_zero_spoils_no_geometry_gradient(target, size):
    problem = make_sparse_problem(60, size, channels=17, weights="channel")
    for channel in (3, 16):
        problem["view_weights"][0, 1, channel], problem["heatmaps"][0, 1, channel] = 0, math.nan
    results = assert_accurate(problem, target)
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("size", [(9, 13), (100, 130)], ids=["atlas", "sparse"])
@each_target("unproject", is_cpu_backend)
def test_geometry_gradients_repeat_on_several_threads(target, size):
    cameras = make_random_cameras(4)
    problem = make_sparse_problem(700, size, views=4, channels=40, weights=None, cameras=cameras)
    with use_threads(3):
        assert_identical(run(problem), run(problem))


@pytest.mark.parametrize("shape", [(3, 1, 1), (70, 1, 1), (67, 5, 3), (13, 13, 13), (5, 30, 130)])
@pytest.mark.parametrize("return_stats", [False, True])
@each_target("soft_argmax", is_cpu_backend)
def test_each_vector_layout(target, shape, return_stats):
    with use_threads(2):
        assert_accurate(
            make_soft_argmax_problem(batch=1, shape=shape, return_stats=return_stats), target
        )


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, layouts.channels_last])
@pytest.mark.parametrize("height", [17.0, 19.0, 21.0])
@each_target("soft_argmax", is_cpu_backend)
def test_an_even_background_keeps_its_weight_after_a_peak(target, layout, height):
    logits = torch.zeros(1, 2, 120, 90, 47)
    logits[..., 0, 1, 1] = height
    with use_threads(1):
        alone = pk.soft_argmax(layout(logits))
        with_stats, _ = pk.soft_argmax(layout(logits), return_stats=True)
    expected = pk.soft_argmax(logits.double()).float()
    for positions in (alone, with_stats):
        torch.testing.assert_close(positions, expected, rtol=0, atol=1e-5 * 120)


def make_multi_block_problem(target, layout):
    problem = make_soft_argmax_problem(1, 3, (47, 29, 41), return_stats=False)
    return problem.to(target.device).map(layout)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, layouts.channels_last])
@pytest.mark.parametrize("jump", [5, 30, 100, 1e3, 1e6, "from masked", "from lowest"])
@each_target("soft_argmax", is_cpu_backend)
def test_positions_when_logits_jump_after_the_maximum_has_settled(target, layout, jump):
    problem = make_multi_block_problem(target, layout)
    logits = problem["logits"]
    if isinstance(jump, str):
        logits[:, :, :35] = -torch.inf if jump == "from masked" else torch.finfo().min
    else:
        logits[:, 0, 35:] += jump
        logits[:, 1, 20::9, 7, 30:34] += jump + 8
    with use_threads(1):
        assert_accurate(problem, target, layout=layout)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, layouts.channels_last])
@pytest.mark.parametrize("fill", [torch.nan, torch.inf])
@each_target("soft_argmax", is_cpu_backend)
def test_an_undefined_channel_does_not_hide_a_jump_in_another(target, layout, fill):
    problem = make_multi_block_problem(target, layout)
    problem["logits"][:, 1:, 40] += 500
    expected = pk.soft_argmax(problem["logits"].double())
    problem["logits"][:, 0, 40], expected[:, 0] = fill, torch.nan
    with use_threads(1):
        positions = pk.soft_argmax(problem["logits"])
    torch.testing.assert_close(positions, expected.float(), equal_nan=True)
