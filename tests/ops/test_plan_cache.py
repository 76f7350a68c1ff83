"""What is planned for one call must never show in another's result."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pose_kernels as pk
from pose_kernels.ops import plan_cache
from pose_kernels.ops.plan_cache import get_signature

from . import layouts
from .harness import differentiate
from .problems import MINIMAL
from .targets import each_op_and_target, is_default_kernel


def test_a_valid_call_does_not_validate_other_signatures():
    logits, grid = torch.zeros(2, 1, 2, 2, 2), pk.VoxelGrid(torch.zeros(2, 3), 1.0, (2, 2, 2))
    for _ in range(2):
        pk.soft_argmax(logits, grid)
        with pytest.raises(ValueError, match="center"):
            pk.soft_argmax(logits[:1], grid)
        with pytest.raises(ValueError, match="grid's shape"):
            pk.soft_argmax(logits, pk.VoxelGrid(grid.center, 1.0, (2, 2, 3)))
        with pytest.raises(TypeError, match="int32"):
            pk.soft_argmax(logits.int(), grid)
        with pytest.raises(ValueError, match="beta"):
            pk.soft_argmax(logits, grid, beta=-1.0)


def test_signatures_differ_wherever_a_plan_could():
    x = torch.zeros(2, 3)
    tensors = [x, x.T, x[None], x.int(), x.half(), x.bfloat16(), x.T.contiguous().T, None]
    tensors += [x.clone().requires_grad_(), torch.zeros(7)[1:].view(2, 3)]
    values = [True, False, 1, 1.0, "1", [1], [1, 1], [[1], 1], [[1, 1]]]
    signatures = [get_signature((), argument) for argument in (*tensors, *values)]
    signatures += [get_signature((getter,), x) for getter in (lambda: True, lambda: False)]
    assert None not in signatures
    assert len(set(signatures)) == len(signatures)
    assert get_signature((), x + 1) == signatures[0]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.text("il\0", max_size=2),
    lambda items: st.lists(items, max_size=3),
    max_leaves=5,
)


@given(st.lists(VALUES, max_size=30))
def test_signatures_are_injective(values):
    assert len({get_signature((), value) for value in values}) == len(set(map(repr, values)))


def test_values_that_need_the_dispatcher_have_no_signature():
    x = torch.zeros(2, 3)
    for value in (x.to("meta"), x.to_sparse(), x._neg_view(), 2**70, object()):
        assert get_signature((), value) is None


@each_op_and_target(is_default_kernel)
def test_a_lazily_negated_input_is_resolved(op, target):
    problem = MINIMAL[op]().to(target.device)
    expected = problem()
    assert_close(problem.given(**{problem.batch_name: (-problem.batch)._neg_view()})(), expected)


@each_op_and_target(lambda target: is_default_kernel(target) and not target.emulated)
def test_alternating_signatures_give_the_same_results(op, target):
    problem = MINIMAL[op]().to(target.device)
    expected = differentiate(problem)
    for layout in layouts.LAYOUTS * 2:
        assert_close(differentiate(problem.map(layout, layout)), expected, rtol=1e-4, atol=1e-4)
        with torch.no_grad():
            assert not problem(*problem.leaves())[0].requires_grad


def test_the_caches_are_bounded():
    logits = torch.tensor([0.0, 1.0]).view(1, 1, 2, 1, 1)
    for step in range(1, 2 * plan_cache.MAX_PLANS):
        beta = step / 256
        x, _, _ = pk.soft_argmax(logits, beta=beta).flatten().tolist()
        assert x == pytest.approx(1 / (1 + math.exp(-beta)), abs=1e-6)
    assert 0 < max(map(len, plan_cache._caches)) <= plan_cache.MAX_PLANS


def test_the_profiler_sees_a_planned_op():
    logits = torch.zeros(1, 1, 2, 2, 2)
    pk.soft_argmax(logits)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        pk.soft_argmax(logits)
    assert "pose_kernels::soft_argmax" in [event.key for event in profile.key_averages()]
