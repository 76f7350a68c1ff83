"""A picture of how many cameras see each voxel of a grid."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..geometry import Cameras, VoxelGrid
from ..ops import count_views
from .style import COLORS

_PLANES = ((0, 1, 2), (0, 2, 1), (1, 2, 0))  # the horizontal, vertical and depth axes
_ARROW_LENGTH = 0.12  # of the scene's extent


def draw_coverage(
    cameras: Cameras,
    grid: VoxelGrid,
    *,
    image_to_heatmap: torch.Tensor | None = None,
    heatmap_size: Sequence[int] | None = None,
) -> Figure:
    """Draw `count_views` on the three central slices of a grid, among the cameras.

    Positions are along the grid's axes, from its centre. The arrows show where the cameras point.

    Args:
        cameras: V cameras.
        grid: one grid.
        image_to_heatmap: (2, 3) or (V, 2, 3), as in `count_views`.
        heatmap_size: (H, W), required with `image_to_heatmap`.

    Returns:
        A matplotlib figure, for `savefig` or a notebook.
    """
    if cameras.K.shape[:-3] not in ((), (1,)) or len(grid.center) != 1:
        raise ValueError(f"draw_coverage takes one rig and one grid, got {cameras} and {grid}")
    options: Any = {"image_to_heatmap": image_to_heatmap, "heatmap_size": heatmap_size}
    counts = count_views(cameras, grid, **options)[0].cpu().numpy()
    rotation = np.eye(3) if grid.rotation is None else _to_rows(grid.rotation)
    positions = (_to_rows(cameras.centers) - _to_rows(grid.center)) @ rotation
    directions = _to_rows(cameras.R[..., 2, :]) @ rotation
    half_sides = _to_rows(grid.spacing)[0] * grid.shape / 2
    corners = np.vstack([positions[np.isfinite(positions).all(1)], half_sides, -half_sides])
    tips = positions + _ARROW_LENGTH * np.ptp(corners, axis=0).max() * directions

    figure = Figure((12, 4.4), layout="constrained")
    levels = np.arange(cameras.num_views + 2) - 0.5
    colormap = matplotlib.colormaps["viridis"]
    norm = BoundaryNorm(levels, colormap.N, clip=True)
    panels = figure.subplots(1, len(_PLANES))
    for panel, (horizontal, vertical, depth) in zip(panels, _PLANES, strict=True):
        plane = [horizontal, vertical]
        width, height = half_sides[plane]
        image = panel.imshow(
            counts.take(grid.shape[depth] // 2, depth).T,
            colormap,
            norm,
            origin="lower",
            extent=(-width, width, -height, height),
            interpolation="nearest",
        )
        panel.use_sticky_edges = False
        panel.update_datalim(np.vstack([corners, tips])[:, plane])
        panel.set(xlabel="xyz"[horizontal], ylabel="xyz"[vertical], adjustable="datalim")
        panel.autoscale()
        for view, (start, tip) in enumerate(zip(positions[:, plane], tips[:, plane], strict=True)):
            label = {"boxstyle": "circle", "facecolor": "white", "edgecolor": COLORS["camera"]}
            arrow = {"arrowstyle": "->", "color": COLORS["camera"]}
            panel.annotate(view, tip, start, ha="center", va="center", bbox=label, arrowprops=arrow)
    figure.colorbar(image, ax=panels, label="views", ticks=MaxNLocator(integer=True))
    unseen, single, several = (mask.mean() for mask in (counts == 0, counts == 1, counts > 1))
    figure.suptitle(
        f"Voxels seen by no view: {unseen:.0%}; by one: {single:.0%}; by two or more: {several:.0%}"
    )
    return figure


def _to_rows(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().reshape(-1, 3).double().cpu().numpy()
