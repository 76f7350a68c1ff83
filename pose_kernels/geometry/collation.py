"""Batching of `Cameras` and `VoxelGrid` by `torch.utils.data.default_collate`.

The only user of torch's private `default_collate_fn_map`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from torch.utils.data._utils.collate import default_collate_fn_map

from .cameras import Cameras
from .tensor_record import map_tensors
from .voxel_grid import VoxelGrid


def collate_cameras(batch: Sequence[Cameras], **_: Any) -> Cameras:
    """Collate B rigs of V cameras to B × V, or B samples of T × V to B·T × V."""
    _check_equal("Cameras", "shapes", (tuple(cameras.K.shape[:-2]) for cameras in batch))
    counts = [cameras.distortion.shape[-1] for cameras in batch if cameras.distortion is not None]
    if counts:
        batch = [_pad_distortion(cameras, max(counts)) for cameras in batch]
    if any(cameras.fisheye is not None for cameras in batch):
        batch = [_add_fisheye_mask(cameras) for cameras in batch]
    join = torch.stack if batch[0].K.ndim == 3 else torch.cat
    return map_tensors(lambda *fields: join(fields), *batch)


def collate_grids(batch: Sequence[VoxelGrid], **_: Any) -> VoxelGrid:
    """Collate B samples of P grids to B·P grids, in sample order."""
    _check_equal("VoxelGrid", "shapes", (grid.shape for grid in batch))
    # With unequal counts, the result would not identify the sample of each grid.
    _check_equal("VoxelGrid", "grid counts", (len(grid.center) for grid in batch))
    rotation = None
    if any(grid.rotation is not None for grid in batch):
        identity = torch.ones_like(batch[0].center).diag_embed()
        rotation = torch.cat([identity if x.rotation is None else x.rotation for x in batch])
    center = torch.cat([grid.center for grid in batch])
    spacing = batch[0].spacing
    if spacing.ndim == 2 or not all(grid.spacing.equal(spacing) for grid in batch):
        spacing = torch.cat([grid.spacing.expand_as(grid.center) for grid in batch])
    return VoxelGrid(center, spacing, batch[0].shape, rotation)


def register_collate_functions() -> None:
    default_collate_fn_map[Cameras] = collate_cameras
    default_collate_fn_map[VoxelGrid] = collate_grids


def _check_equal(type_name: str, quantity: str, values: Iterable[object]) -> None:
    first, *others = dict.fromkeys(values)
    if others:
        raise ValueError(
            f"cannot collate {type_name} with different {quantity}: got {first} and {others[0]}"
        )


def _add_fisheye_mask(cameras: Cameras) -> Cameras:
    if cameras.fisheye is not None:
        return cameras
    return cameras.replace(fisheye=torch.zeros_like(cameras.t[..., 0], dtype=torch.bool))


def _pad_distortion(cameras: Cameras, count: int) -> Cameras:
    """Zero coefficients leave the projection unchanged."""
    distortion = cameras.t[..., :0] if cameras.distortion is None else cameras.distortion
    return cameras.replace(distortion=pad(distortion, (0, count - distortion.shape[-1])))
