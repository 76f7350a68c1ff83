import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import pose_kernels as pk

from . import layouts
from .harness import (
    DTYPES,
    assert_accurate,
    assert_accurate_for_any,
    assert_identical,
    differentiate,
    format_dtype,
    poison_allocations,
    run,
)
from .problems import Problem, make_render_heatmaps_problem
from .targets import each_target, is_default_kernel, is_kernel, is_reference

OP = "render_heatmaps"
TOLERANCE = {torch.float64: {"rtol": 1e-11, "atol": 2e-14}}


def compute_by_formula(keypoints, size, sigma):
    keypoints, sigma = keypoints.cpu().double(), torch.as_tensor(sigma, dtype=torch.float64).cpu()
    y, x = torch.meshgrid(torch.arange(size[0]), torch.arange(size[1]), indexing="ij")
    u, v, confidence = keypoints[..., None, None].unbind(-3)
    variance = (sigma[..., None] if sigma.ndim == 3 else sigma)[..., None, None] ** 2
    return (confidence * torch.exp(-((x - u) ** 2 + (y - v) ** 2) / (2 * variance))).amax(2)


def make_random_keypoints(shape, size, device="cpu", dtype=torch.float32):
    """Keypoints over the heatmap, and a little beyond it."""
    extent = torch.tensor([size[1] + 10, size[0] + 10, 1])
    return (torch.rand(*shape, 3) * extent - torch.tensor([5, 5, 0])).to(device, dtype)


def assert_as_formula(keypoints, size, sigma):
    before = keypoints.clone()
    with poison_allocations():
        heatmaps = pk.render_heatmaps(keypoints, size, sigma)
    expected = compute_by_formula(keypoints, size, sigma).to(keypoints)
    assert_close(heatmaps, expected, **TOLERANCE.get(keypoints.dtype, {}))
    assert_identical(keypoints, before, "the keypoints were written")


@pytest.mark.parametrize("dtype", DTYPES, ids=format_dtype)
@each_target(OP)
def test_is_the_maximum_of_gaussians(target, dtype):
    @settings(max_examples=target.examples // 3)
    @given(
        shape=st.tuples(*[st.integers(1, 3)] * 4),
        size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
        sigma=st.sampled_from([None, 0.3, 1.3, 30]),
    )
    def check(shape, size, sigma):
        sigma = sigma or 0.5 + 4 * torch.rand(shape[:3], device=target.device)
        assert_as_formula(make_random_keypoints(shape, size, target.device, dtype), size, sigma)

    check()


@each_target(OP)
def test_large_maps_with_empty_bands(target):
    assert_as_formula(
        make_random_keypoints((1, 2, 2, 2), (152, 203), target.device), (152, 203), 1.5
    )


@pytest.mark.parametrize(
    "layout", [layouts.channels_last, layouts.crop_from_larger, layouts.misalign]
)
@each_target(OP, is_kernel)
def test_any_strides(target, layout):
    keypoints = layout(make_random_keypoints((2, 2, 4, 3), (9, 20), target.device))
    assert_as_formula(keypoints, (9, 20), layout(1 + torch.rand(2, 2, 4, device=target.device)))


@each_target(OP)
def test_whole_coordinates_are_pixel_centres(target):
    keypoints = torch.tensor([5.0, 2.0, 0.5], device=target.device).view(1, 1, 1, 1, 3)
    heatmaps = pk.render_heatmaps(keypoints, (4, 8), torch.tensor(1.0))
    assert heatmaps[0, 0, 0, 2, 5] == heatmaps.max() == 0.5


def assert_second_person_has_no_gradient(keypoints, sigma):
    problem = Problem(OP, {"keypoints": keypoints, "sigma": sigma}, {"size": (8, 9)})
    results, alone = run(problem), run(problem.map(lambda x: x[:, :, :1]))
    for name in ("grad keypoints", "grad sigma"):
        assert alone[name].all()
        assert_close(results[name][:, :, :1], alone[name])
        assert not results[name][:, :, 1].any()


@pytest.mark.parametrize(
    ("padding", "sigma"),
    [
        ([0, 0, 0], 0),
        ([0, 0, 1], 0),
        ([1, 1, 1], -1),
        ([torch.nan] * 3, torch.nan),
        ([1, 1, 1], torch.nan),
        ([torch.inf, 1, 1], 1),
        ([1, -torch.inf, 1], torch.inf),
        ([1, 1, torch.inf], 1),
        ([3e38, -3e38, 1], 1),
        ([1, 1, -1], 1),
    ],
)
@each_target(OP)
def test_padding_draws_nothing_and_has_no_gradient(target, padding, sigma):
    keypoints = torch.tensor([[3.2, 4.7, 0.9], padding], device=target.device).view(1, 1, 2, 1, 3)
    padded = pk.render_heatmaps(keypoints, (8, 9), torch.tensor([[[1.5, sigma]]]))
    assert torch.equal(padded, pk.render_heatmaps(keypoints[:, :, :1], (8, 9), 1.5))
    assert_second_person_has_no_gradient(keypoints, keypoints.new_tensor([[[1.5, sigma]]]))


@pytest.mark.parametrize(("batch", "people"), [(2, 0), (0, 2)])
@each_target(OP)
def test_no_people_gives_zeros(target, batch, people):
    keypoints = torch.zeros(batch, 3, people, 17, 3, device=target.device)
    sigma = keypoints.new_ones(17)
    results = run(Problem(OP, {"keypoints": keypoints, "sigma": sigma}, {"size": (4, 5)}))
    assert torch.equal(results["output"].cpu(), torch.zeros(batch, 3, 17, 4, 5))
    assert torch.equal(results["grad sigma"], 0 * sigma)


SIGMA_SHAPES = [(), (3,), (2, 1, 2), (2, 1, 1), (2, 1, 2, 3), (1, 1, 2, 3)]


@pytest.mark.parametrize("sigma_shape", SIGMA_SHAPES, ids=str)
@each_target(OP, is_reference)
def test_the_reference_has_the_gradient_of_the_formula(target, sigma_shape):
    problem = make_render_heatmaps_problem(joints=3, sigma_shape=sigma_shape)
    problem = problem.to(target.device, torch.float64)

    def apply_formula(keypoints, sigma):
        return (compute_by_formula(keypoints, problem["size"], sigma).to(target.device),)

    assert_close(run(problem), differentiate(problem, call=apply_formula))


@pytest.mark.parametrize("sigma_shape", [None, *SIGMA_SHAPES[:4]], ids=str)
@each_target(OP, is_default_kernel)
def test_each_form_of_sigma(target, sigma_shape):
    problem = make_render_heatmaps_problem(joints=3, sigma_shape=sigma_shape)
    if sigma_shape is None:
        problem = Problem(OP, {"keypoints": problem.batch}, problem.constants | {"sigma": 1.3})
    assert_accurate(problem, target)


@each_target(OP, is_kernel)
def test_gradients_at_any_shape(target):
    assert_accurate_for_any(
        target,
        make_render_heatmaps_problem,
        batch=st.just(1),
        views=st.integers(1, 2),
        people=st.integers(1, 3),
        joints=st.integers(1, 2),
        size=st.tuples(st.integers(1, 70), st.integers(1, 70)),
        min_sigma=st.sampled_from([0.2, 1.0, 20.0]),
    )


@each_target(OP, is_kernel)
def test_gradients_of_boxes_that_span_bands_and_tiles(target):
    assert_accurate(make_render_heatmaps_problem(1, 1, 3, 1, (70, 301), min_sigma=4.0), target)


@each_target(OP)
def test_the_first_of_equal_people_takes_the_gradient(target):
    keypoints = torch.tensor([3.2, 4.7, 0.9], device=target.device).repeat(1, 1, 2, 1, 1)
    assert_second_person_has_no_gradient(keypoints, keypoints.new_full((1, 1, 2), 1.5))


@pytest.mark.parametrize(("confidence", "sigma"), [(1e-20, 1), (1e20, 1), (1, 1e-30), (1, 1e30)])
@each_target(OP, is_kernel)
def test_extreme_scales_have_finite_gradients(target, confidence, sigma):
    inputs = {
        "keypoints": torch.tensor([3.0, 4.0, confidence]).view(1, 1, 1, 1, 3),
        "sigma": torch.tensor(float(sigma)),
    }
    assert_accurate(Problem(OP, inputs, {"size": (9, 13)}), target, floor=1e-30)


@each_target(OP)
def test_nan_in_the_gradient_of_an_empty_pixel_reaches_no_keypoint(target):
    """As the logarithm of the heatmap gives. The Gaussians end exactly on rows and columns."""
    keypoints = torch.tensor([[5.0, 6, 1], [7, 8, 0.5], [30, 9, 1]], device=target.device)
    problem = Problem(
        OP, {"keypoints": keypoints.view(1, 1, 3, 1, 3)}, {"size": (15, 37), "sigma": 0.5}
    )
    results = run(problem, lambda outputs: [outputs[0].detach() / outputs[0].detach()])
    assert results["grad keypoints"].isfinite().all()


@pytest.mark.parametrize(
    ("keypoints", "size", "sigma", "culprit"),
    [
        (torch.zeros(1, 1, 1, 1, 2), (4, 4), 1.0, "keypoints"),
        (torch.zeros(1, 1, 1, 1, 3).long(), (4, 4), 1.0, "floating point"),
        (torch.zeros(1, 1, 1, 1, 3), (4, 0), 1.0, "size"),
        (torch.zeros(1, 1, 1, 1, 3), (4, 4), 0.0, "sigma"),
        (torch.zeros(1, 1, 1, 1, 3), (4, 4), torch.ones(2), "sigma"),
        (torch.zeros(1, 1, 2, 2, 3), (4, 4), torch.ones(2, 2), "sigma"),
        (torch.zeros(1, 1, 2, 3, 3), (4, 4), torch.ones(1, 1, 3), "sigma"),
        (torch.zeros(1, 1, 1, 2, 3), (4, 4), [1.0, 2.0], "sigma"),
        (torch.zeros(2, 3), (4, 4), torch.ones(5), "keypoints"),
    ],
)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_bad_arguments_raise_with_their_names(backend, keypoints, size, sigma, culprit):
    with pk.use_backend(backend), pytest.raises((ValueError, TypeError), match=culprit):
        pk.render_heatmaps(keypoints, size, sigma)
