"""Perspective rendering of a scene on 2D matplotlib axes."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgb
from numpy.typing import NDArray

from .scene import Scene
from .style import COLORS, INFERRED_TINT, LABEL_OFFSET, LIMB_WIDTH, TRACK_COLORS
from .viewpoint import Viewpoint


def draw_lines(axes: Axes, ends: NDArray, colors: Any, widths: Any) -> Artist:
    """Draw round-capped segments with (L, 2, 2 or more) `ends`. Those with a NaN are omitted."""
    segments = list(ends[..., :2] + [[0, 0], [1e-6, 0]])  # Agg draws no dot at zero length
    lines = LineCollection(segments, colors=colors, linewidths=widths, capstyle="round", snap=False)
    return axes.add_collection(lines, autolim=False)


class SceneRenderer:
    """Draws the floor and cameras at construction, when the position of `axes` must be final."""

    def __init__(self, axes: Axes, scene: Scene, viewpoint: Viewpoint) -> None:
        self.axes, self.scene, self.project = axes, scene, viewpoint.project
        size = np.array(axes.bbox.size) * 72 / axes.figure.dpi
        self.points_per_unit = float((size / viewpoint.window_size).min())
        low, high = viewpoint.window_center + np.outer([-0.5, 0.5], size / self.points_per_unit)
        axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        axes.set_axis_off()

        tiles = self.project(scene.tiles)[..., :2]
        colors = [COLORS["floor"], *[COLORS["tile"]] * (len(tiles) - 1)]
        axes.add_collection(PolyCollection(list(tiles), facecolors=colors), autolim=False)
        draw_lines(axes, self.project(scene.poles), COLORS["pole"], 0.7)
        draw_lines(axes, self.project(scene.frustum_edges), COLORS["camera"], 0.8)
        for name, corners in zip(scene.camera_names, self.project(scene.frustums), strict=False):
            self._draw_label(name, corners, COLORS["camera"], "normal")

    def draw_people(self, row: int, labels: bool = True) -> list[Artist]:
        """Draw the people of one frame with their shadows, and return the artists in order."""
        scene, slots = self.scene, self.scene.track_id[row] >= 0
        poses, ids = scene.poses[row, slots], scene.track_id[row, slots]
        colors = [TRACK_COLORS[track_id % len(TRACK_COLORS)] for track_id in ids]
        observed = scene.observed[row, slots][:, scene.segments.ends].all(-1)
        tints = np.where(observed, scene.segments.tints, INFERRED_TINT)[..., None]
        tinted = np.reshape([to_rgb(color) for color in colors], (-1, 1, 3)) * (1 - tints) + tints
        shadows = self.draw_poses(poses * [1, 1, 0], to_rgb(COLORS["shadow"]))
        artists = [shadows, self.draw_poses(poses, tinted)]
        if labels:
            anchors = self.project(poses + np.array([0, 0, LABEL_OFFSET * scene.body_size]))
            for track_id, points, color in zip(ids, anchors, colors, strict=True):
                artists.append(self._draw_label(str(track_id), points, color, "bold"))
        return artists

    def draw_poses(self, poses: NDArray, colors: Any, outline: float = 0.0) -> Artist:
        """Draw poses back to front.

        Args:
            poses: (P, J, 3) in the scene's frame.
            colors: one RGB color, or (P, S, 3) for the S segments.
            outline: added to each segment's width, in limb widths.
        """
        ends = self.project(poses)[:, self.scene.segments.ends]
        depth = ends[..., 2].mean(-1)
        widths = (self.scene.segments.widths + outline) * LIMB_WIDTH * self.scene.body_size
        order = np.argsort(-depth, axis=None)[: np.isfinite(depth).sum()]
        colors = np.broadcast_to(colors, (*depth.shape, 3)).reshape(-1, 3)
        widths = (widths * self.points_per_unit / depth).ravel()[order].clip(0.7)
        return draw_lines(self.axes, ends.reshape(-1, 2, 3)[order], colors[order], widths)

    def _draw_label(self, text: str, points: NDArray, color: str, weight: str) -> Artist:
        """Draw `text` just above the highest of the projected `points`."""
        x, y, _ = points[np.nan_to_num(points[:, 1], nan=-np.inf).argmax()]
        style: Any = {"ha": "center", "va": "bottom", "size": 8, "weight": weight, "clip_on": True}
        y += 2 / self.points_per_unit
        return self.axes.text(x, y, text, color=color, parse_math=False, **style)
