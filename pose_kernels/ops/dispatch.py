"""The path from an op's arguments to its kernel.

Each op is registered under `torch.ops.pose_kernels`, with a private schema. It is opaque to
torch.compile and resolves its back end inside, so addresses are only taken from real tensors.

Validation, the choice of a kernel and the outputs' layout depend only on a call's signature, so
they are planned once. An eager call that nothing intercepts also skips the dispatcher.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .backends import choose_backend, get_backend_module
from .checks import needs_grad
from .kernel import Kernel
from .memory import make_allocator
from .plan_cache import PlanCache, get_signature
from .schema import Schema
from .torch_internals import (
    INTERCEPTION_GETTERS,
    get_direct_apply,
    get_forward_ad_level,
    get_matmul_precision,
    is_deterministic,
)

_library = torch.library.Library("pose_kernels", "DEF")
# Besides the arguments, what a plan depends on.
_KERNEL_STATE = (get_forward_ad_level, get_matmul_precision, is_deterministic)
_EAGER_STATE = (*_KERNEL_STATE, *INTERCEPTION_GETTERS, torch.is_grad_enabled)

type Outputs = Sequence[Tensor | None]
type Plan[Inputs] = Callable[[Inputs], Any]


class Operator[Inputs: tuple]:
    """One torch op. Subclasses describe it; one instance of each registers it.

    Args:
        op: the public function's name, by which `backends` finds its kernels.
        name: the torch op's name.
        inputs_type: a NamedTuple of the arguments, from which the schema follows.
        output_count: one output is returned as it is, and several as a tuple.
    """

    def __init__(self, op: str, name: str, inputs_type: type[Inputs], output_count: int) -> None:
        self.op, self.schema, self.output_count = op, Schema(inputs_type), output_count
        self._eager_plans: PlanCache[Plan[Inputs]] = PlanCache()
        self._kernel_plans: PlanCache[Plan[Inputs]] = PlanCache()
        arguments, returns = ", ".join(self.schema.arguments), ", ".join(["Tensor"] * output_count)
        _library.define(
            f"{name}(str backend, {arguments}) -> ({returns})", tags=(torch.Tag.pt2_compliant_tag,)
        )
        _library.impl(name, self._run_kernel, "CompositeExplicitAutograd")
        self.torch_op = getattr(torch.ops.pose_kernels, name).default
        torch.library.register_fake(self.torch_op, self._run_fake, lib=_library)
        torch.library.register_autograd(
            self.torch_op, self._backward, setup_context=self._save, lib=_library
        )

    def check(self, inputs: Inputs) -> None:
        """Raise unless `inputs` are valid. It may depend only on their signature."""
        raise NotImplementedError

    def allocate(self, inputs: Inputs) -> Outputs:
        """Return dense, uninitialised outputs for valid inputs, real or fake. None is absent."""
        raise NotImplementedError

    def select_kernel(self, module: ModuleType, inputs: Inputs) -> Kernel:
        """Return the kernel for inputs of this signature, given the back end's module."""
        raise NotImplementedError

    def select_backend(self, backend: str, inputs: Inputs) -> str:
        """Return `backend`, or "reference" where no kernel can serve the call."""
        return backend

    def call(self, backend: str, inputs: Inputs) -> Any:
        """Return the outputs; or None, after validation, if the caller must run the reference."""
        if is_compiling():
            signature = None
        else:
            signature = get_signature(_EAGER_STATE, backend, inputs)
            if (plan := self._eager_plans.get(signature)) is not None:
                return plan(inputs)
        backend_name = self.select_backend(backend, inputs)
        if backend_name == "reference":
            self.check(inputs)
            return None
        if signature is not None and not any(getter() for getter in INTERCEPTION_GETTERS):
            plan = self._plan_eager(backend, inputs)
            if plan is not None:
                return self._eager_plans.store(signature, plan)(inputs)
        return self.torch_op(backend, *self.schema.flatten(inputs))

    def _plan_eager(self, backend: str, inputs: Inputs) -> Plan[Inputs] | None:
        """None leaves the call to the dispatcher."""
        tensors = [x for x in self.schema.flatten(inputs) if isinstance(x, Tensor)]
        return None if needs_grad(*tensors) else self._plan_kernel(backend, inputs)

    def _plan_kernel(self, backend: str, inputs: Inputs) -> Plan[Inputs]:
        self.check(inputs)
        outputs = self.allocate(inputs)
        module = get_backend_module(self.op, backend, inputs[0].device)
        kernel = self.select_kernel(module, inputs)
        allocators = [type(None) if x is None else make_allocator(x) for x in outputs]
        if self.output_count == 1:
            (allocate,) = allocators

            def run_single(inputs: Inputs) -> Any:
                output = allocate()
                kernel(inputs, output)
                return output

            return run_single

        def run(inputs: Inputs) -> Any:
            outputs = tuple(map(operator.call, allocators))
            kernel(inputs, *outputs)
            return outputs

        return run

    def _run_kernel(self, backend: str, *arguments: Any) -> Any:
        inputs = self.schema.unflatten(arguments)
        signature = get_signature(_KERNEL_STATE, backend, inputs)
        plan = self._kernel_plans.get(signature)
        if plan is None:
            plan = self._kernel_plans.store(signature, self._plan_kernel(backend, inputs))
        return plan(inputs)

    def _run_fake(self, backend: str, *arguments: Any) -> Any:
        inputs = self.schema.unflatten(arguments)
        self.check(inputs)
        outputs = self.allocate(inputs)
        return outputs[0] if self.output_count == 1 else tuple(outputs)

    def _save(self, ctx: Any, inputs: tuple, output: Any) -> None:
        pass

    def _backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        raise NotImplementedError(
            "the kernels do not give second-order derivatives: "
            "run the forward pass under pose_kernels.use_backend('reference')"
        )


class ForwardOperator[Inputs: tuple](Operator[Inputs]):
    """The op behind a public function. In `inputs_type` the tensors come first.

    Args:
        differentiable: the fields that `differentiate` gives gradients for, in its order.
        output_count: only the first output is differentiable.
        name: the torch op's name, if it is not `op`.
    """

    def __init__(
        self,
        op: str,
        inputs_type: type[Inputs],
        differentiable: Sequence[str],
        output_count: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(op, name or op, inputs_type, output_count)
        self._fields = ("backend", *self.schema.inputs_type._fields)
        self._differentiable = [self._fields.index(name) for name in differentiable]
        self._tensor_count = sum(text.startswith("Tensor") for text in self.schema.arguments)

    def get_saved_output(self, inputs: Inputs, output: Any) -> Tensor | tuple | None:
        """Return the part of the output that `differentiate` needs, or a tuple of several."""
        return None

    def differentiate(
        self, backend: str, inputs: Inputs, saved: Any, grad: Tensor, needed: Sequence[bool]
    ) -> Outputs:
        """Return a gradient for each differentiable field, or None where it is not `needed`."""
        raise NotImplementedError

    def select_backend(self, backend: str, inputs: Inputs) -> str:
        return choose_backend(self.op, backend, inputs[0].device)

    def _plan_eager(self, backend: str, inputs: Inputs) -> Plan[Inputs]:
        run = self._plan_kernel(backend, inputs)
        if not needs_grad(*inputs[: self._tensor_count]):
            return run
        return lambda inputs: self._apply((backend, run, inputs), *inputs[: self._tensor_count])

    @functools.cached_property
    def _apply(self) -> Callable[..., Any]:
        """The registered formula, applied without a round trip through the dispatcher."""

        def forward(ctx: Any, call: tuple[str, Plan[Inputs], Inputs], *tensors: Tensor) -> Any:
            backend, run, inputs = call
            output = run(inputs)
            self._save_inputs(ctx, backend, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self._backward)}
        return get_direct_apply(type(self.op, (torch.autograd.Function,), methods))

    def _save(self, ctx: Any, inputs: tuple, output: Any) -> None:
        backend, *arguments = inputs
        self._save_inputs(ctx, backend, self.schema.unflatten(arguments), output)

    def _save_inputs(self, ctx: Any, backend: str, inputs: Inputs, output: Any) -> None:
        ctx.backend, ctx.constants = backend, inputs[self._tensor_count :]
        if self.output_count > 1:
            ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        saved = self.get_saved_output(inputs, output)
        saved = saved if type(saved) is tuple else (saved,)
        ctx.save_for_backward(*inputs[: self._tensor_count], *saved)

    def _backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs_input_grad = ctx.needs_input_grad
        needed = [needs_input_grad[index] for index in self._differentiable]
        if sum(needed) != sum(needs_input_grad):
            self._raise_missing_gradient(needs_input_grad)
        results: list[Tensor | None] = [None] * len(needs_input_grad)
        if grads[0] is not None:
            tensors, count = ctx.saved_tensors, self._tensor_count
            inputs = self.schema.inputs_type._make(tensors[:count] + ctx.constants)
            saved = tensors[count] if len(tensors) == count + 1 else tensors[count:]
            gradients = self.differentiate(ctx.backend, inputs, saved, grads[0], needed)
            for index, gradient in zip(self._differentiable, gradients, strict=True):
                results[index] = gradient
        return tuple(results)

    def _raise_missing_gradient(self, needs_input_grad: Sequence[bool]) -> NoReturn:
        """For a direct call of the torch op, as in an exported program: it has no reference."""
        names = [
            self._fields[index]
            for index, needed in enumerate(needs_input_grad)
            if needed and index not in self._differentiable
        ]
        raise NotImplementedError(
            f"the {self.op} kernels give no gradient for {', '.join(names)}: detach it, or use "
            "pose_kernels.use_backend('reference')"
        )
