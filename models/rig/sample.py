"""Access to a recording in samples and chunks, which bounds the check's memory.

`pair_scores` always denotes the (V, V) mean epipolar scores of `compute_pair_scores`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.rays import get_min_shared_joints
from pose_kernels.geometry.skeleton import COCO17, convert_keypoints, skeleton_of
from pose_kernels.io import Keypoints

from .epipolar import CameraRays, average_residuals, compute_epipolar_score

_MAX_NONHUMAN_JOINTS = 24
_HIGH_CONFIDENCE = 0.5
_MAX_NEIGHBORS = 12  # of a camera, for its pair scores, so that their cost is linear in V
_MAX_PARTNERS = 3
_CHUNK_KEYPOINTS, _MAX_CACHED_KEYPOINTS = 2**17, 2**21
MAX_ANCHOR_DETECTIONS = 6  # per frame, to search other frames for: the cost is linear in a crowd
LINK_SCORE = 0.4  # from this pair score on, two cameras observe the same people


@dataclass(frozen=True, eq=False)
class View:
    """One camera with its (F, N, J, 3) keypoints."""

    camera: Cameras
    points: NDArray

    @cached_property
    def rays(self) -> CameraRays:
        return CameraRays.from_keypoints(self.camera, self.points)

    def select_rows(self, rows: NDArray) -> "View":
        """Return some frames, without computing their rays again."""
        count = self.points[rows, :, :, 2].any(-1).sum(1).max(initial=1)
        view = View(self.camera, self.points[rows, :count])
        vars(view)["rays"] = self.rays.select_rows(rows, count)
        return view

    @property
    def confident_pixels(self) -> NDArray:
        return self.points[self.points[..., 2] > _HIGH_CONFIDENCE][:, :2]


class FrameSampler:
    """Extracts frames from a whole recording on demand.

    Attributes:
        detection_counts: (F, V). Computed per view, to save memory.
        occupied: (F, V), whether a view has a detection.
        skeleton: the joints of the extracted views: COCO-17 if human, and else a subset.
    """

    def __init__(self, cameras: Cameras, keypoints: Keypoints) -> None:
        self.cameras, self.keypoints, self.names = cameras, keypoints, keypoints.views
        by_view = keypoints.points.swapaxes(0, 1)
        self.detection_counts = np.stack([_is_present(x).sum(-1, np.int16) for x in by_view], 1)
        self.occupied = self.detection_counts > 0
        self._joints = sample_evenly(np.arange(len(keypoints.skeleton)), _MAX_NONHUMAN_JOINTS)
        subset = (keypoints.skeleton.joint_names[joint] for joint in self._joints)
        self.skeleton = COCO17 if keypoints.skeleton.is_human else skeleton_of(subset)
        self._cache: dict[int, View] = {}

    def split_rows(self, rows: NDArray) -> list[NDArray]:
        """Split `rows` into chunks, each with a bounded number of keypoints in all views."""
        _, view_count, person_count, joint_count, _ = self.keypoints.points.shape
        size = max(1, _CHUNK_KEYPOINTS // (view_count * person_count * joint_count))
        return np.split(rows, range(size, len(rows), size))

    def sample_rows(self, budget: float, min_count: int, max_count: int) -> NDArray:
        """Sample as many rows as `budget` detection comparisons per camera pair allow."""
        points = self.keypoints.points[self._sample_shared_rows(min_count)]
        max_people = _is_present(points).sum(-1).max(initial=1)
        return self._sample_shared_rows(int(np.clip(budget / max_people**2, min_count, max_count)))

    def extract_view(self, index: int, rows: NDArray) -> View:
        """Return one camera's keypoints in `rows`, without padding."""
        if self.keypoints.points[..., 0].size > _MAX_CACHED_KEYPOINTS:
            return self._read_view(index, rows)
        if index not in self._cache:
            self._cache[index] = self._read_view(index, np.arange(len(self.occupied)))
        return self._cache[index].select_rows(rows)

    def _read_view(self, index: int, rows: NDArray) -> View:
        points, skeleton = self.keypoints.points[rows, index], self.keypoints.skeleton
        if skeleton.is_human:
            points = convert_keypoints(points, skeleton, COCO17)
        else:
            points = points[:, :, self._joints]
        present = _is_present(points)
        slots = np.argsort(~present, kind="stable")[:, : present.sum(1).max(initial=1)]
        points = np.take_along_axis(points * present[..., None, None], slots[..., None, None], 1)
        return View(self.cameras.select([index]), np.ascontiguousarray(points))

    def extract_views(self, rows: NDArray) -> list[View]:
        return [self.extract_view(index, rows) for index in range(len(self.names))]

    def compute_displacements(self, index: int, rows: NDArray, other_rows: NDArray) -> NDArray:
        """Return (F, N) distances in body radii, from each detection to the nearest other.

        Both are one camera's: the first in `rows`, the other in `other_rows`. NaN marks no data.
        """
        a = self.extract_view(index, rows).rays.select_rows(slice(None), MAX_ANCHOR_DETECTIONS)
        b = self.extract_view(index, other_rows).rays
        angles = np.linalg.norm(a.directions[:, :, None] - b.directions[:, None], axis=-1)
        weights = a.confidence[:, :, None] * b.confidence[:, None]
        return np.fmin.reduce(average_residuals(angles / a.radius[..., None], weights), -1)

    def _sample_shared_rows(self, count: int) -> NDArray:
        """Sample about `count` rows with detections in two views, including some for each view."""
        shared = self.occupied & (self.occupied.sum(1, keepdims=True) >= 2)
        rows = sample_evenly(np.flatnonzero(shared.any(1)), count)
        underrepresented = shared[:, shared[rows].sum(0) < count // 4]
        extra = [sample_evenly(np.flatnonzero(mask), count // 4) for mask in underrepresented.T]
        return np.unique(np.concatenate([rows, *extra]))


def _is_present(points: NDArray) -> NDArray:
    return np.count_nonzero(points[..., 2] > 0, axis=-1) >= get_min_shared_joints(points.shape[-2])


def sample_evenly(items: NDArray, count: int) -> NDArray:
    """Return at most `count` evenly spaced `items`, from the first to the last."""
    return items[np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def nanmean(values: NDArray, axis: int = -1) -> NDArray:
    """As `np.nanmean`, but without a warning for an all-NaN slice."""
    counts = np.count_nonzero(~np.isnan(values), axis=axis)
    return np.nansum(values, axis) / np.where(counts > 0, counts, np.nan)


def nanmedian(values: NDArray) -> float:
    """As `np.nanmedian` over all axes, but without a warning if all values are NaN."""
    return np.nan if np.isnan(values).all() else float(np.nanmedian(values))


def format_cameras(
    names: Sequence[str], indices: Iterable[int], abbreviate: bool = True, conjunction: str = "and"
) -> str:
    """Return a phrase such as "cameras 'a' and 'b'", or "every camera" if `abbreviate`."""
    *others, last = (repr(names[index]) for index in indices)
    if not others:
        return f"camera {last}"
    if conjunction == "or":
        return f"camera {', '.join(others)} or {last}"
    if abbreviate and len(others) + 1 == len(names):
        return "every camera"
    return f"cameras {', '.join(others)} and {last}"


def compute_pair_score(a: View, b: View) -> float:
    return float(nanmean(compute_epipolar_score(a.rays, b.rays)))


def compute_pair_scores(
    views: Sequence[View], score_pair: Callable[[View, View], float] = compute_pair_score
) -> NDArray:
    """Return (V, V) scores of neighboring cameras with simultaneous detections, and else NaN."""
    centers = np.stack([view.rays.center for view in views])
    distances = np.linalg.norm(centers[:, None] - centers, axis=-1)
    is_neighbor = distances.argsort(kind="stable").argsort() <= _MAX_NEIGHBORS
    scores = np.full(distances.shape, np.nan)
    for a, b in np.argwhere(np.triu(is_neighbor | is_neighbor.T, 1)).tolist():
        scores[a, b] = scores[b, a] = score_pair(views[a], views[b])
    return scores


def select_partners(pair_scores: NDArray) -> list[list[int]]:
    """Return for each camera the few others that it is compared with, best first."""
    ranked = np.argsort(-pair_scores, kind="stable")[:, :_MAX_PARTNERS].tolist()
    return [[b for b in row if pair_scores[a, b] >= 0] for a, row in enumerate(ranked)]


def compute_camera_scores(pair_scores: NDArray) -> NDArray:
    """Return the (V,) means of each camera's two best scores. Other cameras may not overlap it."""
    return -nanmean(np.sort(-pair_scores)[:, :2])


def find_largest_component(linked: NDArray) -> NDArray:
    """Return the (V,) mask of the largest connected component of the (V, V) adjacency `linked`."""
    _, labels = connected_components(linked, directed=False)
    return labels == np.bincount(labels).argmax()
