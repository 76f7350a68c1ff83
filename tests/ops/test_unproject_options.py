"""unproject's points, fisheye lenses, sampling modes, further reductions and geometry gradients."""

import io
import math

import pytest
import torch
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import pose_kernels as pk
from tests.random_cameras import make_fisheye_cameras, make_random_cameras

from . import layouts
from .harness import (
    DTYPES,
    assert_accurate,
    assert_accurate_for_any,
    assert_identical,
    deterministic,
    differentiate,
    format_dtype,
    run,
)
from .problems import LARGE, TINY, make_crop_mappings, make_random_grid, make_unproject_problem
from .targets import each_target, is_default_kernel, is_interpreted, is_kernel, is_native_kernel
from .torch_op_calls import detach_all, record_torch_op_calls

OP = "unproject"
REDUCTIONS = ["mean", "sum", "max", "softmax", "variance", "none"]


def make_points(*shape):
    return 2.4 * torch.rand(*shape, 3) - 1.2


def make_grid_with_spacings(count, shape=(3, 6, 7)):
    grid = make_random_grid(count, shape)
    spacing = grid.spacing * (0.5 + torch.rand(count, 3))
    return pk.VoxelGrid(grid.center, spacing, shape, grid.rotation)


def make_problem(**options):
    """One frame, which is all that the emulated back ends have time for in most tests."""
    return make_unproject_problem(**{"batch": 1, "shape": (2, 6, 7)} | options)


# Each option alone, and in a few combinations. `test_any_options` draws the others.
OPTIONS = {
    "fisheye": lambda: {"cameras": make_fisheye_cameras(3)},
    "mixed lenses": lambda: {
        "batch": 2,
        "cameras": make_fisheye_cameras(2, 3, coefficient_count=8, fisheye=[[1, 0, 1], [0, 1, 0]]),
    },
    "a spacing per grid": lambda: {"grid": make_grid_with_spacings(2, (2, 4, 7))},
    "points": lambda: {"grid": make_points(2, 45), "lens": 5},
    "variance": lambda: {"reduce": "variance", "weights": "channel"},
    "none": lambda: {"reduce": "none"},
    "nearest": lambda: {"mode": "nearest"},
    "zeros": lambda: {"padding_mode": "zeros", "cameras": make_random_cameras(3, distance=1.0)},
    "border": lambda: {"padding_mode": "border", "image_to_heatmap": make_crop_mappings(3)},
    "DANNCE": lambda: {"mode": "nearest", "padding_mode": "border", "reduce": "none", "lens": 5},
    "Learnable Triangulation": lambda: {
        "grid": make_points(1, 3, 4, 5),
        "padding_mode": "zeros",
        "reduce": "softmax",
    },
    "max of padded views": lambda: {"padding_mode": "zeros", "reduce": "max"},
}
GEOMETRY_OPTIONS = OPTIONS | {
    "pinhole": dict,
    "zero coefficients": lambda: {
        "cameras": make_random_cameras(3).replace(distortion=torch.zeros(8))
    },
    "rational lens and skew": lambda: {
        "cameras": make_random_cameras(3, coefficient_count=8, skew=9.0),
        "reduce": "sum",
    },
    "a rig per frame": lambda: {
        "batch": 3,
        "grids": 4,
        "shape": (2, 3, 4),
        "frame_index": torch.tensor([2, -1, 0, 2]),
        "cameras": make_random_cameras(3, 3, coefficient_count=0),
        "image_to_heatmap": make_crop_mappings(3, 3),
    },
}


@pytest.mark.parametrize("options", OPTIONS)
@each_target(OP, is_kernel, exhaustive=is_interpreted)
def test_options(target, options):
    assert assert_accurate(make_problem(**OPTIONS[options]()), target)["output"].any()


@pytest.mark.parametrize("options", GEOMETRY_OPTIONS)
@each_target(OP, is_kernel)
def test_geometry_gradients(target, options):
    problem = make_problem(**GEOMETRY_OPTIONS[options]()).with_geometry_inputs()
    results = assert_accurate(problem, target, torch.float64 if target.emulated else torch.float32)
    assert results["grad cameras.R"].any() == (problem["mode"] != "nearest")


def make_problem_with_every_option(**options):
    defaults = {
        "cameras": make_fisheye_cameras(3, fisheye=[True, False, True]),
        "grid": make_points(2, 3, 11),
        "image_to_heatmap": make_crop_mappings(),
        "padding_mode": "border",
        "reduce": "variance",
    }
    return make_problem(**defaults | options).with_geometry_inputs()


@pytest.mark.parametrize("dtype", DTYPES, ids=format_dtype)
@each_target(OP, is_kernel)
def test_every_option_in_each_dtype(target, dtype):
    assert_accurate(make_problem_with_every_option(), target, dtype)


@pytest.mark.parametrize("layout", [layouts.double_strides, layouts.channels_last])
@pytest.mark.parametrize("reduce", ["variance", "none"])
@each_target(OP, is_kernel, exhaustive=is_interpreted)
def test_every_option_with_strides_and_channels_last(target, reduce, layout):
    problem = make_problem_with_every_option(reduce=reduce, memory_format=torch.channels_last_3d)
    output = assert_accurate(problem, target, layout=layout)["output"]
    assert output.movedim(-3, -1).is_contiguous()


@each_target(OP, is_kernel)
def test_every_option_in_deterministic_mode(target):
    problem = make_problem_with_every_option()
    first = assert_accurate(problem, target, context=deterministic)
    if not target.emulated:
        with deterministic():
            second = assert_accurate(problem, target)
        assert_identical(second, first)


@pytest.mark.parametrize("name", ["grid", "cameras.K", "cameras.t", "view_weights"])
@each_target(OP, is_kernel, exhaustive=is_interpreted)
def test_each_gradient_alone(target, name):
    assert_accurate(make_problem_with_every_option(reduce="mean"), target, grad_names=[name])


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"reduce": "variance"},
        lambda: {"reduce": "none", "padding_mode": "border"},
        lambda: {"cameras": make_fisheye_cameras(4), "mode": "nearest"},
        lambda: {"grid": make_points(2, 5003), "reduce": "softmax", "padding_mode": "zeros"},
        lambda: {},
    ],
    ids=["variance", "none", "nearest", "points", "mean"],
)
@each_target(OP, lambda target: is_native_kernel(target) and is_default_kernel(target))
def test_options_over_many_tiles(target, options):
    assert_accurate(LARGE[OP]().given(**options()).with_geometry_inputs(), target)


@pytest.mark.parametrize("channels", [1, 16, 70])
@each_target(OP, is_kernel)
def test_geometry_gradients_sum_over_any_number_of_channels(target, channels):
    problem = make_problem(views=2, channels=channels, grid=make_points(1, 20))
    assert_accurate(problem.with_geometry_inputs(), target)


@each_target(OP, lambda target: is_default_kernel(target) or not target.is_kernel, is_interpreted)
def test_gradcheck_of_the_geometry(target):
    problem = TINY[OP]().given(image_to_heatmap=torch.eye(2, 3) / 16).with_geometry_inputs()
    problem = problem.to(target.device, torch.float64)
    assert torch.autograd.gradcheck(
        problem, problem.leaves(), eps=1e-7, fast_mode=True, nondet_tol=1e-12 * target.on_gpu
    )


@pytest.mark.parametrize("shape", [(), (0,), (5, 0), (2, 1, 3, 2)], ids=str)
@each_target(OP)
def test_points_of_any_rank(target, shape):
    problem = make_problem(batch=2, grid=make_points(2, *shape) / 4).with_geometry_inputs()
    assert assert_accurate(problem, target)["output"].shape == (2, 5, *shape)


@each_target(OP)
def test_the_points_of_a_grid_give_its_volume(target):
    problem = make_problem().to(target.device, torch.float64)
    assert_close(problem.given(grid=problem["grid"].points())(), problem())


@each_target(OP)
def test_float64_points_far_from_the_origin(target):
    problem = make_problem(grid=make_points(1, 30)).to(target.device)
    cameras, shift = problem["cameras"].to(torch.float64), 5e6
    shifted = problem.given(
        cameras=cameras.replace(t=cameras.t - shift * cameras.R.sum(-1)),
        grid=problem["grid"].double() + shift,
    )
    assert_close(shifted(), problem(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padding_mode", [None, "border"])
@each_target(OP)
def test_non_finite_points_read_nothing_and_spoil_no_gradient(target, padding_mode):
    points = make_points(1, 20) / 2
    points[0, 3], points[0, 4, 1], points[0, 5, 2] = math.nan, math.inf, -math.inf
    problem = make_problem(grid=points, padding_mode=padding_mode, lens=5).with_geometry_inputs()
    results = assert_accurate(problem, target)
    assert all(result.isfinite().all() for result in results.values())
    assert not results["output"][..., 3:6].any()


@each_target(OP, is_kernel)
def test_a_padding_grid_at_nan_spoils_no_gradient(target):
    problem = make_problem(grids=2, frame_index=torch.tensor([0, -1]))
    problem["grid"].center[1] = math.nan
    results = assert_accurate(problem.with_geometry_inputs(), target)
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("reduce", ["variance", "none", "mean"])
@each_target(OP)
def test_with_padding_a_view_of_weight_zero_is_absent(target, reduce):
    problem = make_problem(reduce=reduce, padding_mode="border").with_geometry_inputs()
    problem["view_weights"][0, 1], problem["heatmaps"][0, 1] = 0, math.nan
    results = assert_accurate(problem, target)
    assert all(result.isfinite().all() for result in results.values())
    assert not results["grad cameras.t"][1].any()


@each_target(OP)
def test_with_padding_a_camera_of_size_zero_is_absent(target):
    problem = make_problem(padding_mode="border", weights=None).to(target.device)
    cameras = problem["cameras"]
    padded = cameras.replace(image_size=[(64, 48), (64, 48), (0, 0)])
    without = problem.given(heatmaps=problem["heatmaps"][:, :2], cameras=cameras.select([0, 1]))
    assert_close(problem.given(cameras=padded)(), without(), rtol=1e-5, atol=1e-5)


@each_target(OP, is_kernel)
def test_nearest_reads_one_pixel(target):
    problem = make_problem(mode="nearest", reduce="none")
    problem["heatmaps"][..., ::2, ::2] = math.nan
    assert assert_accurate(problem, target, grad_names=[])["output"].isnan().any()


@each_target(OP, is_kernel)
def test_the_variance_of_views_that_nearly_agree(target):
    problem = make_problem(reduce="variance", padding_mode="border", mode="nearest", weights=None)
    offset = problem.given(heatmaps=problem["heatmaps"] + 1000).to(target.device)
    assert_close(offset(), problem.to(target.device)(), rtol=0, atol=2e-3)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@each_target(OP)
def test_the_variance_ignores_the_scale_of_the_weights(target, scale):
    problem = make_problem(reduce="variance").to(target.device)
    assert_close(problem.given(view_weights=scale * problem["view_weights"])(), problem())


@each_target(OP, lambda target: target.on_gpu or target.emulated)
def test_a_bad_frame_index_gives_nan_in_every_view(target, monkeypatch):
    monkeypatch.setitem(pk.unproject.__globals__, "check_frames", lambda *_: None)
    problem = make_problem(grids=2, reduce="none", frame_index=torch.tensor([0, 7]))
    output = run(problem.to(target.device))["output"]
    assert output[0].isfinite().all()
    assert output[1].isnan().all()


@each_target(OP, is_kernel, exhaustive=is_interpreted)
def test_any_options(target):
    def build(fisheye, at_points, learns_geometry, **options):
        problem = make_unproject_problem(**options)
        batch, views = problem.batch.shape[:2]
        if fisheye:
            problem = problem.given(cameras=make_fisheye_cameras(views))
        if at_points:
            problem = problem.given(grid=make_points(batch, *options["shape"]))
        return problem.with_geometry_inputs() if learns_geometry else problem

    assert_accurate_for_any(
        target,
        build,
        batch=st.integers(1, 2),
        views=st.integers(1, 4),
        channels=st.integers(1, 20),
        size=st.tuples(st.integers(1, 20), st.integers(1, 20)),
        shape=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 20)),
        lens=st.sampled_from([0, 5, 8]),
        fisheye=st.booleans(),
        at_points=st.booleans(),
        learns_geometry=st.booleans(),
        weights=st.sampled_from([None, "view", "channel"]),
        reduce=st.sampled_from(REDUCTIONS),
        mode=st.sampled_from(["bilinear", "nearest"]),
        padding_mode=st.sampled_from([None, "zeros", "border"]),
        memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last_3d]),
    )


@pytest.mark.parametrize("points", [torch.zeros(3), torch.zeros(1, 4, 2), torch.zeros(1, 3).long()])
def test_invalid_points_raise(points):
    with pytest.raises((ValueError, TypeError), match="points must have"):
        make_problem(grid=points)()


TRACED = {
    "points": lambda: make_problem_with_every_option(views=3, grid=make_points(1, 9)),
    "grids": lambda: make_problem_with_every_option(
        grid=make_grid_with_spacings(2, (2, 2, 3)), reduce="none", padding_mode=None
    ),
    "nearest": lambda: make_problem(shape=(2, 2, 3), mode="nearest", padding_mode="zeros"),
}


def is_traced_target(target):
    """Tracing happens in Python, so the interpreter would add only time."""
    return is_default_kernel(target) and not is_interpreted(target)


class Layer(torch.nn.Module):
    def __init__(self, problem):
        super().__init__()
        self.problem = problem

    def forward(self, *inputs):
        return self.problem(*inputs)


# torch triggers this warning itself and hides it, which an "error" filter prevents.
@pytest.mark.filterwarnings("ignore:The .grad attribute:UserWarning:torch._subclasses.meta_utils")
@pytest.mark.parametrize("name", TRACED)
@each_target(OP, lambda target: is_traced_target(target) and not target.emulated)
def test_opcheck(target, name):
    calls = record_torch_op_calls(TRACED[name]().to(target.device))
    (forward, arguments), (backward, backward_arguments) = calls
    leaves = tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), arguments
    )
    checks = [
        torch.library.opcheck(forward, leaves),
        torch.library.opcheck(backward, detach_all(backward_arguments)),
    ]
    assert {outcome for check in checks for outcome in check.values()} == {"SUCCESS"}


@pytest.mark.parametrize("name", TRACED)
@each_target(OP, is_traced_target)
def test_options_compile_and_export(target, name):
    torch.compiler.reset()
    problem = TRACED[name]().to(target.device)
    # torch.export.save warns about constants that are expanded or sliced.
    problem = problem.given(**tree_map_only(torch.Tensor, torch.clone, problem.constants))
    expected, layer = differentiate(problem), Layer(problem)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_close(differentiate(problem, call=compiled), expected, rtol=1e-4, atol=1e-4)
    program = torch.export.export(layer, tuple(problem.inputs.values()))
    assert "pose_kernels.unproject" in str(program.graph)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert_close(differentiate(problem, call=loaded), expected, rtol=1e-4, atol=1e-4)
