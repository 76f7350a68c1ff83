"""The Muon optimizer, for the weights of graph, 2D and 3D convolutions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pose_kernels.nn import GraphConv

_MOMENTUM, _BETAS = 0.95, (0.9, 0.98)
# A layer narrower than this is an input layer or a head, for which Adam works better.
_MIN_WIDTH = 16


class Muon(torch.optim.AdamW):
    """Orthogonalized momentum for hidden layers (Jordan et al., 2024), and AdamW for the rest.

    `torch.optim.Muon` accepts only 2D weights, and most weights here have more dimensions.
    `dtype` is the orthogonalization's. On a CPU without bfloat16 instructions, float32 is faster.
    """

    def __init__(
        self,
        network: nn.Module,
        learning_rate: float,
        weight_decay: float,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self.dtype = dtype
        # For each hidden weight, the axis that indexes its matrix's rows.
        self.row_axis: dict[Tensor, int] = {}
        for layer in network.modules():
            weight, axis = getattr(layer, "weight", None), -1 if isinstance(layer, GraphConv) else 0
            if weight is not None and weight.dim() > 1 and weight.shape[axis] >= _MIN_WIDTH:
                self.row_axis[weight] = axis
        rest = [weight for weight in network.parameters() if weight not in self.row_axis]
        # Explicit groups allow no hidden weights, as in a network with only narrow layers.
        groups: Any = [{"params": list(self.row_axis)}, {"params": rest, "weight_decay": 0}]
        super().__init__(groups, learning_rate, _BETAS, weight_decay=weight_decay, foreach=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        hidden = self.param_groups[0]
        with torch.no_grad():
            for weight, axis in self.row_axis.items():
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
                state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
                nesterov = weight.grad.lerp(state["momentum"], _MOMENTUM).movedim(axis, 0)
                update = (
                    _orthogonalize(nesterov.flatten(1), self.dtype)
                    .reshape_as(nesterov)
                    .movedim(0, axis)
                )
                weight.mul_(1 - hidden["lr"] * hidden["weight_decay"])
                weight.sub_(update, alpha=hidden["lr"])
                weight.grad = None  # so that AdamW skips it
        super().step()
        return loss


def _orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Equalize the singular values by Newton-Schulz steps, and scale to a typical Adam update."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T, dtype).T
    matrix = (matrix / (matrix.norm() + 1e-12)).to(dtype)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix.float() * (0.2 * matrix.shape[1] ** 0.5)
