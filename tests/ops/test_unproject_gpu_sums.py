"""The partial sums and the fixed-point scale of unproject's GPU back ends."""

import math

import pytest
import torch

from . import layouts
from .harness import assert_accurate, deterministic
from .problems import make_unproject_problem
from .targets import each_target, is_interpreted

OP = "unproject"


def uses_gpu_sums(target):
    return target.backend in ("triton", "cuda")


@pytest.mark.parametrize(
    ("reduce", "weights", "shape"),
    [
        ("none", None, (290,)),
        ("variance", "channel", (90, 3)),
        pytest.param("mean", None, (5, 9, 9), marks=pytest.mark.exhaustive),
        pytest.param("none", "view", (70, 1, 1), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
@each_target(OP, uses_gpu_sums)
def test_gradients_sum_over_tiles_and_chunks(target, reduce, weights, shape):
    channels = 9 if is_interpreted(target) else 21
    problem = make_unproject_problem(
        views=2,
        channels=channels,
        weights=weights,
        grid=2 * torch.rand(2, *shape, 3) - 1,
        reduce=reduce,
        memory_format=torch.channels_last_3d,
    )
    assert_accurate(problem.with_geometry_inputs(), target, layout=layouts.double_strides)


@each_target(OP, uses_gpu_sums)
def test_nan_in_a_channel_of_weight_zero_spoils_no_geometry_gradient(target):
    problem = make_unproject_problem(batch=1, weights="channel")
    problem["view_weights"][0, 1, 2], problem["heatmaps"][0, 1, 2] = 0, math.nan
    results = assert_accurate(problem.with_geometry_inputs(), target)
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("scale", [1e-15, 1e15])
@pytest.mark.parametrize(("reduce", "name"), [("variance", "heatmaps"), ("none", "view_weights")])
@each_target(OP, uses_gpu_sums)
def test_the_fixed_point_scale_follows_the_inputs(target, reduce, name, scale):
    problem = make_unproject_problem(batch=1, views=2, reduce=reduce)
    problem[name].mul_(scale)
    assert_accurate(problem, target, grad_names=["heatmaps"], context=deterministic)


@each_target(OP, uses_gpu_sums)
def test_the_fixed_point_scale_ignores_heatmaps_that_are_not_read(target):
    problem = make_unproject_problem(grids=1, frame_index=torch.tensor([0]), reduce="variance")
    problem["view_weights"][0, 1] = 0
    problem["heatmaps"][0, 1] = problem["heatmaps"][1] = 1e30
    assert_accurate(problem, target, grad_names=["heatmaps"], context=deterministic)
