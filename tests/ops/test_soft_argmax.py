import math

import pytest
import torch
from hypothesis import strategies as st
from torch.testing import assert_close

import pose_kernels as pk

from . import layouts
from .harness import OUTPUT_NAMES, assert_accurate, assert_accurate_for_any, run
from .problems import make_random_grid, make_soft_argmax_problem
from .targets import each_target, is_default_kernel, is_kernel, is_reference

OP = "soft_argmax"
BOTH_LAYOUTS = pytest.mark.parametrize("layout", [torch.Tensor.contiguous, layouts.channels_last])
WITH_AND_WITHOUT_STATS = pytest.mark.parametrize("return_stats", [False, True])
SEVERAL_TILES = 19, 23, 41


@each_target(OP, is_reference)
def test_the_reference_is_the_formula(target):
    problem = make_soft_argmax_problem().to(target.device, torch.float64)
    grid, scaled = problem["grid"], 1.5 * problem["logits"].flatten(2)
    probability, points = scaled.softmax(-1), grid.points().flatten(1, 3)
    mean = probability @ points
    along_axes = (points[:, None] - mean[:, :, None]) @ grid.rotation[:, None]
    variance = (probability[..., None] * along_axes.square()).sum(2)
    positions, stats = pk.soft_argmax(problem["logits"], grid, beta=1.5, return_stats=True)
    assert_close(positions, mean)
    assert_close(stats.peak, probability.amax(-1))
    assert_close(stats.variance, variance, rtol=1e-6, atol=0)
    assert_close(stats.logsumexp, scaled.logsumexp(-1))


@each_target(OP)
def test_one_unmasked_voxel_gives_its_indices(target):
    logits = torch.full((2, 3, 5, 4, 7), -math.inf, device=target.device)
    logits[..., 4, 1, 6] = -3
    positions, stats = pk.soft_argmax(logits, return_stats=True)
    assert_close(positions, logits.new_tensor([4, 1, 6]).expand(2, 3, 3))
    assert_close(stats.peak, logits.new_ones(2, 3))
    assert_close(stats.variance, logits.new_zeros(2, 3, 3))
    assert_close(stats.logsumexp, logits.new_full((2, 3), -3))


@WITH_AND_WITHOUT_STATS
@pytest.mark.parametrize("grid", ["none", "upright", "rotated"])
@each_target(OP, is_kernel)
def test_optional_arguments(target, grid, return_stats):
    grid = None if grid == "none" else make_random_grid(2, (5, 4, 7), rotated=grid == "rotated")
    assert_accurate(make_soft_argmax_problem(grid=grid, return_stats=return_stats), target)


def make_problem_with_per_grid_spacing():
    problem = make_soft_argmax_problem(channels=2)
    grid = problem["grid"]
    return problem.given(
        grid=pk.VoxelGrid(grid.center, 0.2 + torch.rand(2, 3), grid.shape, grid.rotation)
    )


@each_target(OP, is_reference)
def test_a_spacing_per_grid_equals_separate_calls(target):
    problem = make_problem_with_per_grid_spacing().to(target.device)
    grid, outputs = problem["grid"], problem()
    for i in range(2):
        single = pk.VoxelGrid(grid.center[[i]], grid.spacing[i], grid.shape, grid.rotation[[i]])
        assert_close(
            [y[[i]] for y in outputs], problem.given(logits=problem.batch[[i]], grid=single)()
        )


@pytest.mark.parametrize("layout", [layouts.channels_last, layouts.double_strides])
@each_target(OP, is_kernel)
def test_a_spacing_per_grid(target, layout):
    assert_accurate(make_problem_with_per_grid_spacing(), target, layout=layout)


@each_target(OP, is_default_kernel)
def test_gradients_reach_each_field_of_a_grid_with_its_own_spacing(target):
    problem = make_problem_with_per_grid_spacing().to(target.device, torch.float64)
    grid = problem["grid"]

    def call(*fields):
        center, spacing, rotation = fields
        return problem.given(grid=pk.VoxelGrid(center, spacing, grid.shape, rotation))()

    leaves = [x.clone().requires_grad_() for x in (grid.center, grid.spacing, grid.rotation)]
    assert_close(call(*leaves), problem())
    assert torch.autograd.gradcheck(call, leaves, fast_mode=True)


@pytest.mark.parametrize("used", OUTPUT_NAMES)
@each_target(OP, is_kernel)
def test_each_output_is_differentiable_alone(target, used):
    def only(gradients):
        return [g if n == used else None for n, g in zip(OUTPUT_NAMES, gradients, strict=True)]

    assert_accurate(make_soft_argmax_problem(), target, edit_upstream=only)


@pytest.mark.parametrize(
    ("beta", "shift"), [(1e-3, 0), (100.0, 0), (1.0, 1e4), (1.0, -1e4), (2, 0)]
)
@WITH_AND_WITHOUT_STATS
@each_target(OP, is_kernel)
def test_extreme_scales(target, beta, shift, return_stats):
    problem = make_soft_argmax_problem(beta=beta, return_stats=return_stats)
    logits = problem["logits"] / (40 if beta == 100 else 1) + shift
    assert_accurate(problem.given(logits=logits), target)


@BOTH_LAYOUTS
@each_target(OP, is_kernel)
def test_a_sharp_peak_far_from_the_centre(target, layout):
    """A variance taken as E[x²] − E[x]² about a fixed origin cancels here."""
    problem = make_soft_argmax_problem(1, 3, SEVERAL_TILES)
    voxels = torch.cartesian_prod(*(torch.arange(n) for n in SEVERAL_TILES))
    peaks = torch.tensor([[17.2, 21.1, 39.3], [0.8, 1.3, 0.9], [1.1, 20.7, 2.2]])
    logits = -(voxels - peaks[:, None]).square().sum(-1)
    assert_accurate(problem.given(logits=logits.view(1, 3, *SEVERAL_TILES)), target, layout=layout)


@pytest.mark.parametrize("slope", [-1, 1])
@BOTH_LAYOUTS
@each_target(OP, is_kernel)
def test_a_running_maximum_that_keeps_rising(target, layout, slope):
    problem = make_soft_argmax_problem(1, 3, SEVERAL_TILES)
    ramp = torch.linspace(0, 200 * slope, math.prod(SEVERAL_TILES)).view(SEVERAL_TILES)
    assert_accurate(problem.given(logits=problem["logits"] + ramp), target, layout=layout)


@BOTH_LAYOUTS
@each_target(OP)
def test_masked_voxels_have_no_weight_and_no_gradient(target, layout):
    problem = make_soft_argmax_problem(1, 3, SEVERAL_TILES)
    masked = torch.rand(problem["logits"].shape) < 0.3
    masked[0, 0, :15] = masked[0, 1, 4:] = True
    problem["logits"][masked] = -math.inf
    results = assert_accurate(problem, target, layout=layout)
    assert all(result.isfinite().all() for result in results.values())
    assert not results["grad logits"].cpu()[masked].any()


@pytest.mark.parametrize("fill", [-math.inf, math.inf, math.nan])
@BOTH_LAYOUTS
@WITH_AND_WITHOUT_STATS
@each_target(OP)
def test_an_undefined_volume_gives_nan_for_itself_only(target, layout, fill, return_stats):
    problem = make_soft_argmax_problem(return_stats=return_stats).to(target.device).map(layout)
    expected = run(problem)
    problem["logits"][1, 1, : 5 if fill == -math.inf else 1] = fill
    results = run(problem)
    assert results["output"][1, 1].isnan().all()
    for name, result in results.items():
        result[1, 1] = expected[name][1, 1]
    assert_close(results, expected)


@each_target(OP)
def test_the_lowest_finite_number_masks_too(target):
    problem = make_soft_argmax_problem()
    problem["logits"][..., :2, :, :] = torch.finfo(torch.float32).min
    assert_accurate(problem, target)


@BOTH_LAYOUTS
@each_target(OP, is_kernel)
def test_equal_maxima_share_the_gradient_of_the_peak(target, layout):
    """Common in half precision, where few values exist."""
    problem = make_soft_argmax_problem()
    assert_accurate(problem.given(logits=problem["logits"].clamp(max=2)), target, layout=layout)


@pytest.mark.parametrize("channels", [1, 32, 70])
@each_target(OP, is_kernel)
def test_channels_last_with_any_number_of_channels(target, channels):
    assert_accurate(make_soft_argmax_problem(1, channels), target, layout=layouts.channels_last)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 5000), (700, 3, 1), (2, 16, 64)], ids=str)
@BOTH_LAYOUTS
@each_target(OP, is_kernel)
def test_grids_with_very_unequal_sides(target, layout, shape):
    assert_accurate(make_soft_argmax_problem(1, 3, shape), target, layout=layout, floor=1.0)


@each_target(OP, is_kernel)
def test_any_shape(target):
    assert_accurate_for_any(
        target,
        make_soft_argmax_problem,
        batch=st.integers(1, 3),
        channels=st.integers(1, 5),
        shape=st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 70)),
        beta=st.floats(0.1, 4),
        return_stats=st.booleans(),
    )


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("logits", lambda logits: logits[0]),
        ("logits", lambda logits: logits.long()),
        ("grid", lambda grid: pk.VoxelGrid(grid.center, 1.0, (5, 7, 4))),
        ("grid", lambda grid: pk.VoxelGrid(grid.center.repeat(2, 1), 1.0, grid.shape)),
        ("grid", lambda grid: grid.to("meta")),
        ("grid", lambda grid: grid.center),
        ("beta", lambda _: 0.0),
        ("beta", lambda _: -1.0),
        ("beta", lambda _: math.nan),
    ],
)
@each_target(OP)
def test_a_bad_argument_raises_with_its_name(target, name, change):
    problem = make_soft_argmax_problem().to(target.device)
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        problem.given(**{name: change(problem[name])})()
