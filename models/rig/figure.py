"""The figure of a rig: camera positions, coverage and per-camera errors."""

import textwrap
from typing import Any

import numpy as np
import torch
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.world import make_z_up_axes, transform_cameras

from .diagnosis import CameraFit, RigReport
from .sample import nanmean

_GRID_SIZE = 220
_COVERAGE_HEIGHTS = np.array([0.5, 1.4])  # a camera must see an adult's knees and shoulders
# Fewer than two cameras cannot triangulate, so those counts are white and gray.
_COVERAGE_COLORS = ("#ffffff", "#ececec", "#dbeaf6", "#b7d5ed", "#8fbce1", "#62a0d2")
_PEOPLE_COLOR, _PASS_COLOR, _FAIL_COLOR = "#e07b00", "0.15", "#c1272d"
_LABEL_STYLE = {"textcoords": "offset points", "ha": "center", "size": "small", "parse_math": False}


def draw_rig(report: RigReport) -> Figure:
    """Draw the rig with z up. The calibration's origin is kept, so the ticks show its values."""
    world = report.world
    up, (_, origin) = np.array(world.up), world.compute_frame(report.cameras)
    axes = make_z_up_axes(up, np.eye(3)[int(abs(up[0]) > 0.9)])
    cameras = transform_cameras(report.cameras, world.unit, axes, np.zeros(3))
    centers, poses, target = cameras.centers.numpy(), report.poses @ axes.T, axes @ origin
    floor = target[2] - (world.floor is None) * world.body
    passed = [2 * fit.matched > fit.detections for fit in report.fits]

    figure = Figure(figsize=(12.5, 6.4), dpi=100, layout="constrained")
    panels = figure.subplot_mosaic([["top", "side"], ["top", "errors"]], width_ratios=(1.35, 1))
    title = f"Fault: {report.fault}" if report.fault else f"The rig fits: {world.describe()}"
    title_color = _FAIL_COLOR if report.fault else _PASS_COLOR
    figure.suptitle(textwrap.fill(title, 130), color=title_color, parse_math=False)
    positions = nanmean(poses, 1)
    points = np.concatenate([centers, positions, target[None]])[:, :2]
    low, high = np.nanmin(points, 0), np.nanmax(points, 0)
    radius = max(0.62 * (high - low).max(), 2 * world.body)

    top, side = panels["top"], panels["side"]
    _draw_coverage(top, cameras, (low + high) / 2, radius, floor + world.body * _COVERAGE_HEIGHTS)
    x, y, _ = positions.T
    top.scatter(x, y, s=12, color=_PEOPLE_COLOR, label="people in the sampled frames")
    top.legend(loc="lower left", fontsize="small")
    side.scatter(poses[..., 0], poses[..., 2], s=1.5, color=_PEOPLE_COLOR, alpha=0.5, lw=0)
    if world.floor is not None:
        side.axhline(floor, color="0.6", lw=1)
    for view, arrow in enumerate(0.2 * radius * cameras.R[:, 2].numpy()):
        color = _PASS_COLOR if passed[view] else _FAIL_COLOR
        _draw_camera(top, centers[view, :2], arrow[:2], report.fits[view].name, color)
        _draw_camera(side, centers[view, ::2], arrow[::2], "", color)
    x_label, y_label, z_label = map(_format_axis_label, axes)
    top.set(title="From above", xlabel=x_label, ylabel=y_label)
    side.set(title="From the side", xlabel=x_label, ylabel=z_label)
    side.set_aspect("equal", adjustable="datalim")
    side.margins(0.15)
    _draw_errors(panels["errors"], report.fits, passed)
    return figure


def _draw_coverage(
    panel: Any, cameras: Cameras, center: NDArray, radius: float, heights: NDArray
) -> None:
    xs, ys = np.linspace(center - radius, center + radius, _GRID_SIZE).T
    points = torch.from_numpy(np.stack(np.meshgrid(xs, ys, heights), -1).reshape(-1, 3))
    masks = (cameras.select([view]).sees(points) for view in range(cameras.num_views))
    counts = sum(mask.view(_GRID_SIZE, _GRID_SIZE, -1).all(-1).int().numpy() for mask in masks)
    # The lowest count of each color. With many cameras, a color represents several counts.
    bounds = np.linspace(2, cameras.num_views + 1, len(_COVERAGE_COLORS) - 1).astype(int)
    bounds = np.unique([0, 1, *bounds])
    colors = ListedColormap(_COVERAGE_COLORS[: len(bounds) - 1])
    mesh = panel.pcolormesh(xs, ys, counts, cmap=colors, norm=BoundaryNorm(bounds, colors.N))
    bar = panel.figure.colorbar(mesh, shrink=0.6, label="cameras that see a person standing there")
    ranges = np.stack([bounds[:-1], bounds[1:] - 1], 1)
    bar.set_ticks(ranges.mean(1) + 0.5, labels=["–".join(map(str, np.unique(r))) for r in ranges])
    bar.minorticks_off()
    panel.set(aspect="equal", xlim=xs[[0, -1]], ylim=ys[[0, -1]])


def _draw_camera(panel: Any, center: NDArray, arrow: NDArray, name: str, color: str) -> None:
    panel.plot(*center, "s", color=color, ms=6)
    arrow_style = {"arrowstyle": "->", "color": color, "shrinkA": 0}
    panel.annotate("", center + arrow, center, arrowprops=arrow_style, annotation_clip=False)
    panel.annotate(name, center, (0, 7 if arrow[1] < 0 else -14), color=color, **_LABEL_STYLE)


def _draw_errors(panel: Any, fits: list[CameraFit], passed: list[bool]) -> None:
    rows, errors = range(len(fits)), np.nan_to_num([fit.pixels for fit in fits])
    bars = panel.barh(rows, errors, 0.6, color=np.where(passed, _COVERAGE_COLORS[-1], _FAIL_COLOR))
    font_size = min(9, 150 / len(rows))
    labels = [f" {fit.matched} of {fit.detections} matched" for fit in fits]
    panel.bar_label(bars, labels, fontsize=font_size)
    panel.set_yticks(rows, [fit.name for fit in fits], fontsize=font_size, parse_math=False)
    panel.set(title="Median reprojection error", xlabel="pixels", xlim=(0, 1.5 * errors.max() or 1))
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)


def _format_axis_label(axis: NDArray) -> str:
    """Include the calibration's name for `axis` if it is one of the calibration's axes."""
    nearest = abs(axis).argmax()
    if abs(axis[nearest]) < 1 - 1e-9:
        return "metres"
    return f"{'−' * int(axis[nearest] < 0)}{'xyz'[nearest]} in metres"
