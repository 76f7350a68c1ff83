"""graph_conv: the public function and its torch ops."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ...geometry import CategoryGraph
from ..backends import get_backend
from ..checks import (
    GEOMETRY_DTYPES,
    check_input,
    check_tensor,
    check_type,
    get_accumulator_dtype,
    needs_grad,
)
from ..dispatch import ForwardOperator, Operator, Outputs
from ..kernel import Kernel, fill_zeros
from ..torch_internals import is_any_autocast_enabled
from . import reference

# With `sender_weight`, backward reads the products x W_c. With fewer inputs than this, computing
# them again takes less time than storing them.
MIN_WIDTH_TO_SAVE_PRODUCTS = 16


def graph_conv(
    x: Tensor,
    graph: CategoryGraph,
    weight: Tensor,
    node_weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    edge_weight: Tensor | None = None,
    sender_weight: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """A graph convolution with categories of edges.

    y = act(Σ_c ((A_c ⊙ E_c) ((x W_c) ⊙ S_c)) ⊙ F_c + bias). For E, S and F, None stands for ones.

    Args:
        x: (..., N, Din) features.
        graph: the adjacency A, (C, N, N), whose rows receive.
        weight: W, (C, Din, Dout).
        node_weight: F, (C, N, Dout), which belongs to the receiving node.
        bias: (Dout,) or (N, Dout).
        edge_weight: E, (C, N, N). It is read only where A has an edge; elsewhere its gradient is 0.
        sender_weight: S, (C, N, Dout), which belongs to the sending node.
        activation: None or "relu".

    Returns:
        (..., N, Dout). Under autocast it runs in the lower precision, as a linear layer does.
    """
    if not (isinstance(x, Tensor) and isinstance(graph, CategoryGraph)):
        check_type("x", x, Tensor)
        check_type("graph", graph, CategoryGraph)
    if activation not in (None, "relu"):
        raise ValueError(f"activation must be None or 'relu', got {activation!r}")
    if is_any_autocast_enabled():
        x, weight, node_weight, bias, edge_weight, sender_weight = _cast_for_autocast(
            x, weight, node_weight, bias, edge_weight, sender_weight
        )
    samples = x if x.ndim == 3 else _flatten_leading_dimensions(x)
    inputs = Inputs(
        samples,
        weight,
        node_weight,
        bias,
        edge_weight,
        sender_weight,
        graph.values,
        graph.edges,
        graph.offsets,
        activation == "relu",
        graph.shape,
    )
    if sender_weight is not None and _should_save_products(inputs):
        outputs = _forward_with_products.call(get_backend(), inputs)
        y = None if outputs is None else outputs[0]
    else:
        y = _forward.call(get_backend(), inputs)
    if y is None:
        tensors = {name: getattr(inputs, name) for name in Gradients._fields}
        y = reference.graph_conv(graph=graph, activation=activation, **tensors)
    return y if samples is x else y.view(*x.shape[:-1], y.shape[-1])


class Inputs(NamedTuple):
    """What every back end receives, checked but for the tables' contents, with any strides.

    csrc reads it in this order.
    """

    x: Tensor
    weight: Tensor
    node_weight: Tensor | None
    bias: Tensor | None
    edge_weight: Tensor | None
    sender_weight: Tensor | None
    values: Tensor
    edges: Tensor
    offsets: Tensor
    relu: bool
    graph_shape: Sequence[int]


class BackwardInputs(NamedTuple):
    grad: Tensor
    y: Tensor | None  # only with a ReLU
    products: Tensor | None  # x W_c, (C, B, N, Dout), if the forward pass stored it
    needs_grad: Sequence[bool]  # for each field of Gradients
    inputs: Inputs


class Gradients(NamedTuple):
    """Contiguous tensors for a back end to fill. None is not needed."""

    x: Tensor | None
    weight: Tensor | None
    node_weight: Tensor | None
    bias: Tensor | None
    edge_weight: Tensor | None
    sender_weight: Tensor | None


def _flatten_leading_dimensions(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"x must have shape (..., N, Din), got {tuple(x.shape)}")
    return x[None].flatten(0, -3)


def _should_save_products(inputs: Inputs) -> bool:
    factors = inputs.sender_weight, inputs.edge_weight, inputs.node_weight
    return needs_grad(*factors) and inputs.x.shape[2] >= MIN_WIDTH_TO_SAVE_PRODUCTS


def _cast_for_autocast(x: Tensor, *parameters: Tensor | None) -> list[Any]:
    tensors, device_type = [x, *parameters], x.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return [
        t if t is None or not t.is_floating_point() or t.dtype == torch.float64 else t.to(dtype)
        for t in tensors
    ]


def _get_output_shape(inputs: Inputs) -> tuple[int, ...]:
    return *inputs.x.shape[:2], inputs.weight.shape[2]


def get_products_shape(inputs: Inputs) -> tuple[int, ...]:
    return inputs.weight.shape[0], *_get_output_shape(inputs)


class _Forward(ForwardOperator[Inputs]):
    def check(self, inputs: Inputs) -> None:
        x, weight, (categories, nodes, _) = inputs.x, inputs.weight, inputs.graph_shape
        check_input("x", x, "B", "N", "Din")
        check_input("weight", weight, "C", "Din", "Dout")
        if x.shape[1] != nodes:
            raise ValueError(
                f"x has shape (..., {x.shape[1]}, {x.shape[2]}), with {x.shape[1]} nodes, "
                f"but the graph has {nodes}"
            )
        if weight.shape[0] != categories:
            raise ValueError(
                f"weight has shape {tuple(weight.shape)}, with {weight.shape[0]} categories, "
                f"but the graph has {categories}"
            )
        device, dtypes, width = x.device, (x.dtype,), weight.shape[2]
        check_tensor("weight", weight, device, dtypes, (categories, x.shape[2], width))
        for name in ("node_weight", "sender_weight"):
            check_tensor(name, getattr(inputs, name), device, dtypes, (categories, nodes, width))
        check_tensor("bias", inputs.bias, device, dtypes, (width,), (nodes, width))
        check_tensor("edge_weight", inputs.edge_weight, device, dtypes, (categories, nodes, nodes))
        edge_count, indices = inputs.values.numel() // 2, (torch.int32,)
        check_tensor("graph", inputs.values, device, GEOMETRY_DTYPES, (2, edge_count))
        check_tensor("graph.edges", inputs.edges, device, indices, (2, edge_count, 3))
        check_tensor("graph.offsets", inputs.offsets, device, indices, (2, nodes * categories + 1))

    def allocate(self, inputs: Inputs) -> Outputs:
        return [inputs.x.new_empty(_get_output_shape(inputs))]

    def select_kernel(self, module: ModuleType, inputs: Inputs) -> Kernel:
        return fill_zeros if 0 in _get_output_shape(inputs) else module.plan_forward(inputs)

    def get_saved_output(self, inputs: Inputs, output: Any) -> Any:
        return output if inputs.relu else None

    def differentiate(
        self, backend: str, inputs: Inputs, saved: Any, grad: Tensor, needed: Sequence[bool]
    ) -> Outputs:
        return _backward.call(backend, BackwardInputs(grad, saved, None, needed, inputs))


class _ForwardWithProducts(_Forward):
    """Also returns x W_c, for backward. It is zero at the nodes that send nothing in category c."""

    def check(self, inputs: Inputs) -> None:
        super().check(inputs)
        if inputs.sender_weight is None:
            raise ValueError("graph_conv_with_products needs sender_weight")

    def allocate(self, inputs: Inputs) -> Outputs:
        x, shape = inputs.x, get_products_shape(inputs)
        return [*super().allocate(inputs), x.new_empty(shape, dtype=get_accumulator_dtype(x.dtype))]

    def get_saved_output(self, inputs: Inputs, output: Any) -> Any:
        y, products = output
        return super().get_saved_output(inputs, y), products

    def differentiate(
        self, backend: str, inputs: Inputs, saved: Any, grad: Tensor, needed: Sequence[bool]
    ) -> Outputs:
        y, products = saved
        return _backward.call(backend, BackwardInputs(grad, y, products, needed, inputs))


class _Backward(Operator[BackwardInputs]):
    def check(self, call: BackwardInputs) -> None:
        inputs = call.inputs
        _forward.check(inputs)
        if inputs.relu and call.y is None:
            raise ValueError("the gradient of relu needs the output y")
        for name, tensor in (("grad", call.grad), ("y", call.y)):
            check_tensor(
                name, tensor, inputs.x.device, (inputs.x.dtype,), _get_output_shape(inputs)
            )
        dtypes, shape = (get_accumulator_dtype(inputs.x.dtype),), get_products_shape(inputs)
        check_tensor("products", call.products, inputs.x.device, dtypes, shape)

    def allocate(self, call: BackwardInputs) -> Outputs:
        return [
            call.grad.new_empty(getattr(call.inputs, name).shape) if needed else None
            for name, needed in zip(Gradients._fields, call.needs_grad, strict=True)
        ]

    def select_kernel(self, module: ModuleType, call: BackwardInputs) -> Kernel:
        return fill_zeros if call.grad.numel() == 0 else module.plan_backward(call)


_forward = _Forward("graph_conv", Inputs, differentiable=Gradients._fields)
_forward_with_products = _ForwardWithProducts(
    "graph_conv", Inputs, Gradients._fields, output_count=2, name="graph_conv_with_products"
)
_backward = _Backward("graph_conv", "graph_conv_backward", BackwardInputs, len(Gradients._fields))


def _count_product_flops(inputs: Inputs) -> int:
    """A dense product for each category, which is also what torch counts for the reference."""
    batch, nodes, _ = inputs.x.shape
    return 2 * batch * nodes * inputs.weight.numel()


@register_flop_formula(
    [op.torch_op.overloadpacket for op in (_forward, _forward_with_products)], get_raw=True
)
def _count_forward_flops(backend: str, *arguments: Any, out_val: Any = None) -> int:
    return _count_product_flops(_forward.schema.unflatten(arguments))


@register_flop_formula(_backward.torch_op.overloadpacket, get_raw=True)
def _count_backward_flops(backend: str, *arguments: Any, out_val: Any = None) -> int:
    call = _backward.schema.unflatten(arguments)
    of_x, of_weight, of_node_weight, _, of_edge_weight, _ = call.needs_grad
    if call.inputs.sender_weight is None:
        of_x, of_weight = of_x or of_edge_weight, of_weight or of_node_weight
    return (of_x + of_weight) * _count_product_flops(call.inputs)
