import math

import pytest
import torch
from hypothesis import strategies as st
from torch.testing import assert_close

import pose_kernels as pk

from . import layouts
from .harness import (
    DTYPES,
    assert_accurate,
    assert_accurate_for_any,
    differentiate,
    format_dtype,
    run,
)
from .problems import make_soft_argmax_2d_problem
from .targets import each_target, is_default_kernel, is_kernel, is_reference

OP = "soft_argmax_2d"


def is_cpu_backend(target):
    return target.backend == "cpu"


@each_target(OP, is_reference)
def test_the_reference_is_the_formula(target):
    problem = make_soft_argmax_2d_problem().to(target.device, torch.float64)
    scaled = 1.5 * problem.batch.flatten(2)
    pixels = torch.cartesian_prod(torch.arange(5), torch.arange(7)).flip(1).to(scaled)
    probability = scaled.softmax(-1)
    mean = probability @ pixels
    variance = probability @ pixels.square() - mean.square()
    assert_close(problem(), (mean, probability.amax(-1), variance, scaled.logsumexp(-1)))


@each_target(OP)
def test_recovers_the_keypoints_that_render_heatmaps_draws(target):
    keypoints = torch.tensor([[17.3, 8.6, 1], [9.5, 11.25, 0.4]], device=target.device)
    heatmaps = pk.render_heatmaps(keypoints.view(1, 1, 1, 2, 3), (21, 30), 1.2)
    positions, stats = pk.soft_argmax_2d(heatmaps.log(), 1.0, True)
    assert_close(positions[0, 0], keypoints[:, :2])
    assert_close(stats.variance, torch.full_like(positions, 1.2**2), rtol=1e-5, atol=0)


@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 3), (1, 2, 1, 2), (0,), (2, 0, 3)], ids=str)
@pytest.mark.parametrize("return_stats", [False, True])
@each_target(OP, lambda target: target.backend in ("reference", "cpu") or target.on_gpu)
def test_any_leading_dimensions(target, leading, return_stats):
    flat = make_soft_argmax_2d_problem(1, math.prod(leading), return_stats=return_stats)
    flat = flat.to(target.device)
    logits = layouts.to_maps_channels_last(flat.batch.view(*leading, 5, 7))
    expected = {name: x.view(leading + x.shape[2:]) for name, x in differentiate(flat).items()}
    assert_close(run(flat.given(logits=logits)), expected)


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (61, 3), (47, 47), (96, 72)], ids=str)
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, layouts.channels_last])
@each_target(OP, is_kernel)
def test_positions_alone(target, layout, size):
    problem = make_soft_argmax_2d_problem(1, 2, size, return_stats=False)
    assert_accurate(problem, target, layout=layout, floor=1.0)


def skip_every_other_channel(x):
    """Contiguous heatmaps with gaps between them."""
    return torch.stack([x, x + math.nan], 2)[:, :, 0] if x.ndim == 4 else x


@pytest.mark.parametrize(
    "size", [(4, 4), (5, 13), (17, 61), (9, 600), (3, 1024), (3, 1025)], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES, ids=format_dtype)
@each_target(OP, is_cpu_backend)
def test_heatmaps_read_in_chunks(target, dtype, size):
    problem = make_soft_argmax_2d_problem(size=size, return_stats=False)
    assert_accurate(problem, target, dtype, layout=skip_every_other_channel)


@pytest.mark.parametrize("beta", [1e-3, 1.0, 100.0])
@each_target(OP, is_cpu_backend)
def test_chunks_with_ramps_masks_and_sharp_peaks(target, beta):
    problem = make_soft_argmax_2d_problem(1, 5, (97, 71), return_stats=False, beta=beta)
    rising, falling, masked, shifted, peak = problem.batch[0]
    y, x = torch.meshgrid(torch.arange(97), torch.arange(71), indexing="ij")
    rising += 3 * y
    falling -= 3 * y
    masked[:50] = masked[70:] = masked[:, 3::8] = -math.inf
    shifted -= 1e4
    peak.copy_(-((x - 68.3).square() + (y - 94.6).square()) / beta)
    assert_accurate(problem, target)


@pytest.mark.parametrize("size", [(97, 71), (256, 256)], ids=str)
@pytest.mark.parametrize("height", [15.0, 17.0, 19.0])
@each_target(OP, is_cpu_backend)
def test_an_even_background_keeps_its_weight_after_a_peak(target, height, size):
    logits = torch.zeros(1, 8, *size)
    logits[..., 0, 1] = height
    problem = make_soft_argmax_2d_problem(return_stats=False, beta=1.0).given(logits=logits)
    assert_accurate(problem, target, grad_names=[])


@pytest.mark.parametrize("fill", [math.nan, math.inf])
@pytest.mark.parametrize("pixel", [(0, 0), (20, 3), (40, 70)], ids=str)
@each_target(OP, is_cpu_backend)
def test_an_undefined_logit_in_any_chunk_gives_nan(target, pixel, fill):
    logits = torch.randn(2, 41, 71)
    logits[0][pixel] = fill
    assert pk.soft_argmax_2d(logits).isnan().tolist() == [[True, True], [False, False]]


@each_target(OP, is_kernel)
def test_any_shape(target):
    assert_accurate_for_any(
        target,
        make_soft_argmax_2d_problem,
        batch=st.integers(1, 2),
        channels=st.integers(1, 3),
        size=st.tuples(st.integers(1, 40), st.integers(1, 70)),
        beta=st.floats(0.1, 4),
        return_stats=st.booleans(),
    )


@pytest.mark.parametrize("return_stats", [False, True])
@each_target(OP)
def test_a_heatmap_that_is_all_masked_gives_nan_for_itself_only(target, return_stats):
    logits = torch.full((2, 5, 9), -math.inf, device=target.device)
    logits[0, 4, 1] = -3
    result = pk.soft_argmax_2d(logits, return_stats=return_stats)
    expected = logits.new_tensor([[1, 4], [math.nan, math.nan]])
    assert_close(result[0] if return_stats else result, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", torch.zeros(3)),
        ("logits", torch.zeros(2, 3).long()),
        ("logits", torch.zeros(2, 0, 3)),
        ("logits", [[0.0]]),
        ("beta", 0.0),
        ("beta", math.nan),
        ("beta", torch.tensor(1.0)),
    ],
)
@each_target(OP, lambda t: not t.on_gpu and (is_reference(t) or is_default_kernel(t)))
def test_a_bad_argument_raises_with_its_name(target, name, value):
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        make_soft_argmax_2d_problem().given(**{name: value})()
