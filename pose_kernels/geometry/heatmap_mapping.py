"""Standard `image_to_heatmap` matrices, from image pixels (u, v) to heatmap pixels (x, y)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .tensor_record import as_geometry_tensor


def stride_mapping(image_size: Any, heatmap_size: Sequence[int]) -> Tensor:
    """Map x = u·W/width: for strided networks, whose first output lies on the first pixel.

    Args:
        image_size: (width, height) in pixels, one pair or (..., 2) such as `Cameras.image_size`.
        heatmap_size: (H, W), the heatmaps' last two dimensions.

    Returns:
        (..., 2, 3) affine matrices, from image pixels to heatmap pixels.
    """
    image, heatmap = _convert_sizes(image_size, heatmap_size)
    return make_affine_mapping(heatmap / image, torch.zeros_like(image))


def resize_mapping(image_size: Any, heatmap_size: Sequence[int]) -> Tensor:
    """Map x = (u + ½)·W/width − ½: for resized images, whose outer edges coincide.

    Args:
        image_size: (width, height) in pixels, one pair or (..., 2) such as `Cameras.image_size`.
        heatmap_size: (H, W), the heatmaps' last two dimensions.

    Returns:
        (..., 2, 3) affine matrices, from image pixels to heatmap pixels.
    """
    image, heatmap = _convert_sizes(image_size, heatmap_size)
    return _make_centered_mapping(heatmap / image, image, heatmap)


def letterbox_mapping(image_size: Any, heatmap_size: Sequence[int]) -> Tensor:
    """Map images that were resized at a fixed aspect ratio and padded symmetrically.

    Args:
        image_size: (width, height) in pixels, one pair or (..., 2) such as `Cameras.image_size`.
        heatmap_size: (H, W), the heatmaps' last two dimensions.

    Returns:
        (..., 2, 3) affine matrices, from image pixels to heatmap pixels.
    """
    image, heatmap = _convert_sizes(image_size, heatmap_size)
    scale = (heatmap / image).amin(-1, keepdim=True).expand_as(image)
    return _make_centered_mapping(scale, image, heatmap)


def _convert_sizes(image_size: Any, heatmap_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return both sizes as (width, height) tensors."""
    image = as_geometry_tensor(image_size)
    if image.shape[-1:] != (2,):
        raise ValueError(f"image_size must be (width, height), got shape {tuple(image.shape)}")
    height, width = heatmap_size
    return image, torch.stack([image.new_full((), width), image.new_full((), height)])


def _make_centered_mapping(scale: Tensor, image: Tensor, heatmap: Tensor) -> Tensor:
    return make_affine_mapping(scale, (heatmap - 1 - scale * (image - 1)) / 2)


def make_affine_mapping(scale: Tensor, shift: Tensor) -> Tensor:
    """Build (..., 2, 3) matrices from a per-axis `scale` and `shift`, (..., 2) each."""
    return torch.cat([torch.diag_embed(scale), shift[..., None]], dim=-1)
