"""soft_argmax over explicit voxel positions, for the drop-in layers."""

import torch
from torch import Tensor

from ..geometry.cameras import apply_matrix
from ..geometry.lattice import fit_lattice
from .checks import needs_grad
from .soft_argmax import soft_argmax


def soft_argmax_at(logits: Tensor, positions: Tensor, beta: float = 1.0) -> Tensor:
    """Return the (B, J, 3) expectation of (B, N, 3) `positions` under softmax(beta · logits).

    Evenly spaced positions of (B, J, X, Y, Z) logits run on the kernel. That test reads their
    values, so compiled code takes the plain path, as do positions that need a gradient.
    """
    may_fit = logits.ndim == 5 and not (needs_grad(positions) or torch.compiler.is_compiling())
    if may_fit and (fit := fit_lattice(positions, logits.shape[2:])):
        origin, steps = fit
        return origin[:, None] + apply_matrix(steps.mT, soft_argmax(logits, beta=beta))
    return sum_positions((beta * logits.flatten(2)).softmax(-1), positions)


def sum_positions(weights: Tensor, positions: Tensor) -> Tensor:
    """(B, J, N) @ (B, N, D), without the matrix product that autocast and TF32 would round."""
    return torch.stack([(weights * axis[:, None]).sum(-1) for axis in positions.unbind(-1)], -1)
