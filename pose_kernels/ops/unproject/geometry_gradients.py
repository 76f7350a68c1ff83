"""The gradients of the cameras and grids, from the sums that every back end's kernel gives.

Per grid and view, a kernel sums the gradient of the three maps that it projects with:

- 3 × 4, from centred voxel indices to the camera's frame: [R · rotation · spacing | R · center + t]
- 8 lens coefficients, in the order of `distortion`
- 2 × 3, from distorted coordinates to the heatmap: image_to_heatmap · K
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...geometry import stride_mapping
from .op_inputs import Inputs, get_frames

PROJECTION_SIZES = (12, 8, 6)
_PER_VIEW_RANKS = {"K": 2, "R": 2, "t": 1, "image_size": 1, "distortion": 1, "image_to_heatmap": 2}
GEOMETRY_FIELDS = (*_PER_VIEW_RANKS, "center", "spacing", "rotation")


def backpropagate_projection(
    inputs: Inputs, grad_projection: Tensor, needed: Sequence[bool]
) -> list[Tensor | None]:
    """Return the gradient of each of `GEOMETRY_FIELDS` that is `needed`, and None for the rest."""
    names = [name for name, is_needed in zip(GEOMETRY_FIELDS, needed, strict=True) if is_needed]
    if inputs.heatmaps.numel() == 0:
        gradients = {name: torch.zeros_like(getattr(inputs, name)) for name in names}
        return [gradients.get(name) for name in GEOMETRY_FIELDS]
    count, device = grad_projection.shape[0], grad_projection.device
    frames = get_frames(inputs.frame_index, count, inputs.heatmaps.shape[0], device)
    grad_pose, grad_lens, grad_mapping = grad_projection.split(PROJECTION_SIZES, dim=-1)
    per_grid = {}
    if "distortion" in names and inputs.distortion is not None:
        per_grid["distortion"] = grad_lens[..., : inputs.distortion.shape[-1]]
    if {"K", "image_size", "image_to_heatmap"} & {*names}:
        per_grid |= _backpropagate_mapping(inputs, frames, grad_mapping.unflatten(-1, (2, 3)))
    if {"R", "t", "center", "spacing", "rotation"} & {*names}:
        per_grid |= _backpropagate_pose(inputs, frames, grad_pose.unflatten(-1, (3, 4)))

    gradients = {}
    for name in names:
        field, gradient = getattr(inputs, name), per_grid[name]
        if name in _PER_VIEW_RANKS and _is_per_frame(field, _PER_VIEW_RANKS[name]):
            gradient = gradient.new_zeros(field.shape).index_add(0, frames, gradient)
        gradients[name] = gradient.sum_to_size(field.shape).to(field.dtype)
    return [gradients.get(name) for name in GEOMETRY_FIELDS]


def _backpropagate_pose(inputs: Inputs, frames: Tensor, grad: Tensor) -> dict[str, Tensor]:
    center, spacing = _to_factor(inputs.center), _to_factor(inputs.spacing)[..., None, :]
    rotation = inputs.rotation
    rotation = torch.ones_like(center).diag_embed() if rotation is None else _to_factor(rotation)
    to_world = torch.cat([rotation * spacing, center[..., None]], dim=-1)
    grad_to_world = (_gather_matrices(inputs.R, frames).mT @ grad).sum(1)
    return {
        "R": grad @ to_world[:, None].mT,
        "t": grad[..., 3],
        "center": grad_to_world[..., 3],
        "spacing": (grad_to_world[..., :3] * rotation).sum(-2),
        "rotation": grad_to_world[..., :3] * spacing,
    }


def _backpropagate_mapping(inputs: Inputs, frames: Tensor, grad: Tensor) -> dict[str, Tensor]:
    mapping, grad_size = inputs.image_to_heatmap, torch.zeros_like(grad[..., 0])
    grad_linear = grad @ _gather_matrices(inputs.K, frames)[..., :2, :].mT
    if mapping is None:
        height, width = inputs.heatmaps.shape[3:]
        size = inputs.image_size.double()
        mapping = stride_mapping(size, (height, width))
        slope = _gather_matrices(-mapping[..., :2] / size[..., None], frames)
        grad_size = (grad_linear * slope).sum(-1)
    return {
        "K": pad(_gather_matrices(mapping, frames)[..., :2].mT @ grad, (0, 0, 0, 1)),
        "image_size": grad_size,
        "image_to_heatmap": torch.cat([grad_linear, grad[..., 2:]], dim=-1),
    }


def _is_per_frame(field: Tensor, rank: int) -> bool:
    return field.ndim == rank + 2 and field.shape[0] != 1


def _gather_matrices(matrices: Tensor, frames: Tensor) -> Tensor:
    """Return each view's matrix in a shape that broadcasts against (P, V, rows, columns)."""
    return _to_factor(matrices[frames] if _is_per_frame(matrices, 2) else matrices)


def _to_factor(field: Tensor) -> Tensor:
    """Nothing is seen through non-finite geometry, so its sums are 0, and must stay so."""
    return field.double().nan_to_num(0, 0, 0)
