"""A derivative that no kernel gives comes from the reference, announced, or raises."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import pose_kernels as pk

from .harness import make_grad_outputs
from .problems import MINIMAL, TINY
from .targets import OPS, each_op_and_target, each_target, is_default_kernel
from .torch_op_calls import detach_all, record_torch_op_calls


def compute_dual_tangents(function, inputs):
    with forward_ad.dual_level():
        outputs = function(*map(forward_ad.make_dual, inputs, make_grad_outputs(inputs)))
        return [forward_ad.unpack_dual(y).tangent for y in tree_leaves(outputs)]


def total(problem):
    return lambda *inputs: sum(y.square().sum() for y in problem(*inputs))


TRANSFORMS = {
    "forward_ad": compute_dual_tangents,
    "jvp": lambda problem, inputs: torch.func.jvp(
        problem, inputs, tuple(make_grad_outputs(inputs))
    )[1],
    "grad": lambda problem, inputs: torch.func.grad(total(problem))(*inputs),
    "vmap": lambda problem, inputs: torch.vmap(problem)(*(torch.stack([x, 2 * x]) for x in inputs)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("op", OPS)
def test_a_transform_runs_the_reference_and_warns(op, transform):
    problem = MINIMAL[op]()
    inputs = tuple(problem.inputs.values())
    with pk.use_backend("reference"):
        expected = TRANSFORMS[transform](problem, inputs)
    with pytest.warns(pk.ReferenceFallbackWarning, match=op):
        results = TRANSFORMS[transform](problem, inputs)
    assert_close(results, expected)
    assert all(result.any() for result in tree_leaves(results))


@pytest.mark.parametrize("transform", TRANSFORMS)
@each_op_and_target(is_default_kernel)
def test_a_transform_raises_on_a_forced_back_end(op, target, transform):
    problem = MINIMAL[op]().to(target.device)
    with pytest.raises(RuntimeError, match=target.backend):
        TRANSFORMS[transform](problem, tuple(problem.inputs.values()))


@each_op_and_target(is_default_kernel)
def test_forward_mode_through_a_direct_call_raises(op, target):
    (torch_op, arguments), _ = record_torch_op_calls(MINIMAL[op]().to(target.device))
    arguments = detach_all(arguments)
    argument_index = next(i for i, argument in enumerate(arguments) if torch.is_tensor(argument))

    def call(x):
        return torch_op(*arguments[:argument_index], x, *arguments[argument_index + 1 :])

    for transform in ("forward_ad", "jvp"):
        with pytest.raises(RuntimeError, match=r"forward-mode|functorch"):
            TRANSFORMS[transform](call, (arguments[argument_index],))


@each_op_and_target(is_default_kernel)
def test_second_order_raises(op, target):
    problem = MINIMAL[op]().to(target.device)
    leaves = problem.leaves()
    outputs = problem(*leaves)
    first = torch.autograd.grad(outputs, leaves, make_grad_outputs(outputs), create_graph=True)
    with pytest.raises(NotImplementedError, match="second-order"):
        sum(gradient.square().sum() for gradient in first).backward()


@pytest.mark.parametrize("op", OPS)
def test_the_reference_gives_second_order_and_forward_mode(op):
    problem = TINY[op]().to("cpu", torch.float64)
    with pk.use_backend("reference"):
        assert torch.autograd.gradgradcheck(problem, problem.leaves(), fast_mode=True)
        assert torch.autograd.gradcheck(
            problem, problem.leaves(), check_forward_ad=True, fast_mode=True
        )


def gradcheck_geometry(problem, owner, field):
    def call(value):
        setattr(problem[owner], field, value)
        return problem()

    start = getattr(problem[owner], field)
    return torch.autograd.gradcheck(call, start.clone().requires_grad_(), eps=1e-7)


GRID_FIELDS = [("grid", field) for field in ("center", "spacing", "rotation")]


@pytest.mark.parametrize(("owner", "field"), GRID_FIELDS)
@each_target("soft_argmax", is_default_kernel)
def test_soft_argmax_differentiates_its_grid_on_every_back_end(target, owner, field):
    assert gradcheck_geometry(TINY["soft_argmax"]().to(target.device, torch.float64), owner, field)


@each_op_and_target(is_default_kernel)
def test_a_direct_call_never_drops_a_gradient(op, target):
    (torch_op, arguments), _ = record_torch_op_calls(MINIMAL[op]().to(target.device))
    arguments = detach_all(arguments)
    for argument_index, argument in enumerate(arguments):
        if torch.is_tensor(argument) and argument.is_floating_point():
            leaf = argument.clone().requires_grad_()
            outputs = torch_op(*arguments[:argument_index], leaf, *arguments[argument_index + 1 :])
            with contextlib.suppress(NotImplementedError):
                tree_leaves(outputs)[0].square().sum().backward()
                assert leaf.grad.any()
