"""The arguments of unproject's torch ops, and their validation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import GEOMETRY_DTYPES, check_grid, check_input, check_tensor, get_accumulator_dtype
from ..torch_internals import assert_async

REDUCTIONS = ("mean", "sum", "max", "softmax", "variance", "none")
MODES = ("bilinear", "nearest")
PADDING_MODES = (None, "zeros", "border")


class Inputs(NamedTuple):
    """What every back end receives, checked, with any strides. csrc reads it in this order."""

    heatmaps: Tensor
    view_weights: Tensor | None  # (B, V, C), in the accumulator dtype
    frame_index: Tensor | None  # int64
    K: Tensor  # these seven have a leading (V,), (1, V) or (B, V); image_to_heatmap perhaps none
    R: Tensor
    t: Tensor
    image_size: Tensor
    distortion: Tensor | None
    fisheye: Tensor | None  # bool; only with distortion
    image_to_heatmap: Tensor | None
    center: Tensor
    spacing: Tensor  # (3,) or (P, 3)
    rotation: Tensor | None
    points: Tensor | None  # (P, X, Y, Z, 3) in the accumulator dtype: replace the centred indices
    shape: Sequence[int]
    reduce: str
    mode: str
    padding_mode: str | None
    channels_last: bool  # of the volume

    def get_output_shape(self) -> tuple[int, ...]:
        _, views, channels, _, _ = self.heatmaps.shape
        per_voxel = (views, channels) if self.reduce == "none" else (channels,)
        return self.center.shape[0], *per_voxel, *self.shape


class NeededGradients(NamedTuple):
    """Which outputs the backward op has, in their order."""

    heatmaps: bool
    view_weights: bool
    points: bool
    projection: bool  # (P, V, 26) float64: see geometry_gradients.py


class BackwardInputs(NamedTuple):
    grad: Tensor
    needs_grad: Sequence[bool]  # the fields of NeededGradients
    inputs: Inputs


def get_frames(
    frame_index: Tensor | None, grid_count: int, frame_count: int, device: torch.device
) -> Tensor:
    """Return a valid frame for each grid: its own, unless it reads none."""
    if frame_index is None:
        frame_index = torch.arange(grid_count, device=device)
    return frame_index.clamp(0, frame_count - 1)


def check_inputs(inputs: Inputs) -> None:
    heatmaps, K, center, distortion = inputs.heatmaps, inputs.K, inputs.center, inputs.distortion
    check_input("heatmaps", heatmaps, "B", "V", "C", "H", "W")
    frames, views, channels, _, _ = heatmaps.shape
    device, dtypes, count = heatmaps.device, GEOMETRY_DTYPES, center.numel() // 3
    for name, choices in ("reduce", REDUCTIONS), ("mode", MODES), ("padding_mode", PADDING_MODES):
        if getattr(inputs, name) not in choices:
            raise ValueError(f"{name} must be one of {choices}, got {getattr(inputs, name)!r}")
    if len(inputs.shape) != 3 or (inputs.points is None and min(inputs.shape) < 1):
        raise ValueError(f"grid.shape must be three positive sizes, got {inputs.shape}")
    if K.ndim > 2 and K.shape[-3] != views:
        raise ValueError(f"heatmaps have {views} views, but there are {K.shape[-3]} cameras")
    check_tensor("cameras.K", K, device, dtypes, *_list_per_view_shapes(frames, views, 3, 3))
    rig = K.shape[:-2]
    check_tensor("cameras.R", inputs.R, device, dtypes, (*rig, 3, 3))
    check_tensor("cameras.t", inputs.t, device, dtypes, (*rig, 3))
    check_tensor("cameras.image_size", inputs.image_size, device, dtypes, (*rig, 2))
    if distortion is not None:
        check_tensor(
            "cameras.distortion", distortion, device, dtypes, (*rig, 5), (*rig, 8), (*rig, 4)
        )
    elif inputs.fisheye is not None:
        raise ValueError("cameras.fisheye requires cameras.distortion")
    check_tensor("cameras.fisheye", inputs.fisheye, device, (torch.bool,), tuple(rig))
    if inputs.image_to_heatmap is not None:
        shapes = _list_per_view_shapes(frames, views, 2, 3)
        check_tensor("image_to_heatmap", inputs.image_to_heatmap, device, dtypes, (2, 3), *shapes)
    check_grid(center, inputs.spacing, inputs.rotation, count, device)
    accumulator = (get_accumulator_dtype(heatmaps.dtype),)
    check_tensor("points", inputs.points, device, accumulator, (count, *inputs.shape, 3))
    check_tensor(
        "view_weights", inputs.view_weights, device, accumulator, (frames, views, channels)
    )
    check_tensor("frame_index", inputs.frame_index, device, (torch.int64,), (count,))
    if inputs.frame_index is None and frames != count and frames != 1:
        raise ValueError(
            f"there are {count} grids and {frames} frames of heatmaps: "
            "pass frame_index to say which frame each grid reads"
        )


def _list_per_view_shapes(frames: int, views: int, *entry: int) -> tuple[tuple[int, ...], ...]:
    return (views, *entry), (frames, views, *entry), (1, views, *entry)


def check_frames(inputs: Inputs) -> None:
    """Only on the CPU, where reading the values costs no wait."""
    frame_index, frames = inputs.frame_index, inputs.heatmaps.shape[0]
    if frame_index is None or not frame_index.is_cpu:
        return
    if torch.compiler.is_compiling():
        in_range = (frame_index >= -1) & (frame_index < frames)
        assert_async(in_range.all(), "frame_index is out of range")
        return
    for index in frame_index.tolist():
        if not -1 <= index < frames:
            raise IndexError(f"frame_index {index} is out of range for {frames} frames")
