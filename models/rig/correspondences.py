"""Each camera's residual against its partners, vectorized over frames.

Detections are matched by shape, so that the matches survive the faults that are searched for.
Residuals are in body radii, as in `epipolar`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from pose_kernels.geometry.triangulation import intersect_rays

from .epipolar import MAX_RESIDUAL, average_residuals, compare_shapes, to_log_scale
from .sample import MAX_ANCHOR_DETECTIONS, FrameSampler, View

MAX_CONSISTENT_LEVEL = np.log(0.12)  # of a usable camera; precise ones have 0.03
_OUTLIER_SCALE = 0.1  # the residual at which a ray's weight halves
_PRIOR_WEIGHT = 1e-7  # keeps a joint with one ray finite


class Triangulation(NamedTuple):
    """The poses of P correspondences with S views each."""

    points: NDArray  # (P, J, 3)
    depths: NDArray  # (P, S, J), along the rays
    offsets: NDArray  # (P, S, J, 3) from the joints to the rays, in body radii
    residuals: NDArray  # (P, S, J): their norms, corrected for the fitted degrees of freedom
    body_radii: NDArray  # (P,)


class Correspondences(NamedTuple):
    """P detections, each in an anchor view (column 0) and with its matches in S - 1 partners.

    Lengths are in the rig's frame: the cameras' centers have zero mean and unit spread.
    """

    rows: NDArray  # (P,) indices into the views' frames
    views: NDArray  # (P, S) camera indices
    origins: NDArray  # (P, S, 1, 3)
    directions: NDArray  # (P, S, J, 3)
    weights: NDArray  # (P, S, J): 0 without a match, and for a joint with a single ray
    radii: NDArray  # (P, S): the bodies' apparent sizes, as angles
    costs: NDArray  # (P, S) of the matches with the anchor

    @classmethod
    def from_views(
        cls, views: Sequence[View], partners: Sequence[Sequence[int]], anchors: Iterable[int]
    ) -> Self:
        """Match each of the `anchors` with its `partners`, by mutual best shape."""
        centers = np.stack([view.rays.center for view in views])
        centers -= centers.mean(0)
        centers = (centers / (np.linalg.norm(centers, axis=-1).mean() or 1)).astype(np.float32)
        width, parts = 1 + max(map(len, partners)), []
        for anchor in anchors:
            rays = views[anchor].rays.select_rows(slice(None), MAX_ANCHOR_DETECTIONS)
            rows, slots = rays.present.nonzero()
            # The anchor pads its own row, with zero weight.
            indices = [anchor, *partners[anchor], *[anchor] * width][:width]
            columns = []
            for column, index in enumerate(indices):
                other, matches = views[index].rays, slots
                cost = np.full(len(rows), np.inf if column else 0, np.float32)
                if index != anchor:
                    costs = compare_shapes(rays, other).costs
                    matches = costs.argmin(2)[rows, slots]
                    is_mutual = costs.argmin(1)[rows, matches] == slots
                    cost[is_mutual] = costs[rows, slots, matches][is_mutual]
                _, directions, confidence, radius = other
                columns.append(
                    [*(x[rows, matches] for x in (directions, confidence, radius)), cost]
                )
            stacked = (np.stack(field, 1) for field in zip(*columns, strict=True))
            parts.append([rows, np.tile(indices, (len(rows), 1)), *stacked])
        rows, cameras, directions, weights, radii, cost = map(
            np.concatenate, zip(*parts, strict=True)
        )
        matched = cls(
            rows, cameras, centers[cameras, None], directions, weights, radii[..., 0], cost
        )
        return matched.select_matches(np.inf)

    def select_matches(self, max_cost: float) -> Self:
        """Keep the matches below `max_cost`, and the detections that still have one."""
        weights = self.weights * (self.costs < max_cost)[..., None]
        weights *= np.count_nonzero(weights, axis=1, keepdims=True) >= 2
        return self._replace(weights=weights).select_rows(weights[:, 0].any(-1))

    def select_rows(self, index: NDArray) -> Self:
        return type(self)(*(field[index] for field in self))

    def triangulate(self, weights: NDArray) -> Triangulation:
        """Triangulate by least squares, with (P, S, J) `weights` in place of the confidences."""
        relative = weights / weights.max(1, keepdims=True).clip(1e-20)
        arrays = self.origins, self.directions, relative, self.origins.mean(1)
        prior_weight = torch.tensor(_PRIOR_WEIGHT) + (torch.from_numpy(weights) > 0).sum(1).lt(2)
        origins, directions, ray_weights, prior = map(torch.from_numpy, arrays)
        points = intersect_rays(origins, directions, ray_weights, prior, prior_weight).numpy()
        points = np.nan_to_num(points, posinf=0, neginf=0)
        to_points = points[:, None] - self.origins
        depths = np.einsum("psjc,psjc->psj", to_points, self.directions)
        sizes = (self.weights * abs(depths)).sum(-1) / self.weights.sum(-1).clip(1e-9) * self.radii
        body_radii = sizes.max(1).clip(1e-9)
        offsets = (depths[..., None] * self.directions - to_points) / body_radii[
            :, None, None, None
        ]
        # Of a joint's 2 n image coordinates, its position absorbs three.
        coordinate_counts = 2 * np.sign(self.weights).sum(1, keepdims=True).clip(2)
        squared = np.einsum("psjc,psjc->psj", offsets, offsets) / (1 - 3 / coordinate_counts)
        residuals = np.where(depths > 0, np.sqrt(squared), MAX_RESIDUAL)
        return Triangulation(points, depths, offsets, residuals, body_radii)

    def triangulate_robustly(self) -> Triangulation:
        """Triangulate again with less weight on the outliers of a first pass."""
        residuals = self.triangulate(self.weights).residuals
        return self.triangulate(self.weights / (1 + np.square(residuals / _OUTLIER_SCALE)) ** 2)


def compute_levels(
    views: Sequence[View], partners: Sequence[Sequence[int]], anchors: Sequence[int]
) -> NDArray:
    """Return the (F, len(anchors)) mean log residuals of the `anchors`; NaN without a match."""
    matched = Correspondences.from_views(views, partners, anchors)
    residuals = matched.triangulate_robustly().residuals
    # A ray is only as good as the second best: a joint among outliers lies on any one of them.
    second_best = np.sort(np.where(matched.weights > 0, residuals, np.inf), 1)[:, 1]
    residuals = np.maximum(residuals[:, 0], second_best)
    levels = to_log_scale(average_residuals(residuals, matched.weights[:, 0]))
    valid, shape = np.isfinite(levels), (len(views[0].points), len(views))
    cells = np.ravel_multi_index((matched.rows[valid], matched.views[valid, 0]), shape)
    totals, counts = (np.bincount(cells, x, np.prod(shape)) for x in (levels[valid], None))
    return (totals / np.where(counts, counts, np.nan)).reshape(shape)[:, anchors].astype(np.float32)


def scan_levels(sampler: FrameSampler, partners: Sequence[Sequence[int]]) -> NDArray:
    """Return `compute_levels` for every frame and camera of the recording."""
    chunks = map(sampler.extract_views, sampler.split_rows(np.arange(len(sampler.occupied))))
    return np.concatenate([compute_levels(views, partners, range(len(views))) for views in chunks])
