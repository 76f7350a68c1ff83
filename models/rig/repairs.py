"""Fault diagnosis: undo each common mistake, and test whether the epipolar scores improve."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, combinations, permutations, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import sample
from .sample import LINK_SCORE, View, compute_camera_scores, find_largest_component, format_cameras

_SUSPECT_SCORE, _CONSISTENT_SCORE = 0.45, 0.62  # a camera's score: searched below, trusted above
_MIN_RELATIVE_SCORE = 0.76  # of the best camera's
_MAX_SCORE_RATIO = 0.7  # of the linked pairs' scores before a repair to those after it
_PARAMETER_PENALTY, _CAMERA_DISCOUNT = 0.1, 0.998  # favor the simpler of two similar repairs
_MAX_REPAIRS = 3
_MAX_SUSPECTS = 4
_MAX_CAMERAS_FOR_ALL_PERMUTATIONS = 5
_MIN_IMAGE_SCALE, _MAX_IMAGE_SCALE = 0.05, 4.5
_MIN_LOG_SCALE = 0.06  # an imprecise calibration explains less

_FLIP_YZ = np.diag([1.0, -1.0, -1.0])
_INVERTED_ROTATION = "the rotation of {} is inverted (transposed)"
_OPENGL_AXES = "OpenGL's or Blender's axes (y up, z back), not OpenCV's (y down, z forward)"
_UNIT_ERROR = "the position of {{}} is in another unit than the rest: {:g} times the expected value"

# Each fault's message, and the function from the given R, t and c = -R^T t to the correct R and t.
_CONVENTION_ERRORS: dict[str, Callable[..., tuple[NDArray, NDArray]]] = {
    "the extrinsics of {} are inverted: camera to world, not world to camera": (
        lambda R, t, c: (R.T, c)
    ),
    "the translation of {} is the camera's centre C, not t = -R C": lambda R, t, c: (R, -R @ t),
    "the centre of {} is the translation t, not C = -R^T t": lambda R, t, c: (R, c),
    _INVERTED_ROTATION: lambda R, t, c: (R.T, t),
    _INVERTED_ROTATION + ", about the correct position": lambda R, t, c: (R.T, -R.T @ c),
    _INVERTED_ROTATION + ", and the translation is the centre": lambda R, t, c: (R.T, -R.T @ t),
    "the translation of {} has the wrong sign": lambda R, t, c: (R, -t),
    "the extrinsics of {} are in " + _OPENGL_AXES: lambda R, t, c: (_FLIP_YZ @ R, _FLIP_YZ @ t),
    "the extrinsics of {} are inverted, and in " + _OPENGL_AXES: (
        lambda R, t, c: (_FLIP_YZ @ R.T, _FLIP_YZ @ c)
    ),
} | {
    _UNIT_ERROR.format(factor): lambda R, t, c, factor=factor: (R, t / factor)
    for factor in (1000, 100, 10, 0.1, 0.01, 0.001)
}


class Repair(NamedTuple):
    cause: str
    changed: dict[int, View]
    parameter_count: int = 0  # fitted to the keypoints, so they raise the scores even by chance
    is_negligible: bool = False

    def apply(self, views: Sequence[View]) -> list[View]:
        return [self.changed.get(index, view) for index, view in enumerate(views)]


def find_suspect_cameras(pair_scores: NDArray) -> list[int]:
    """Return the indices of the cameras whose scores allow for a fault, worst first.

    A lone pair needs `_CONSISTENT_SCORE`, since it scores fairly well under many faults.
    """
    scores = compute_camera_scores(pair_scores)
    active = ~np.isnan(scores)
    min_score = max(_SUSPECT_SCORE, _MIN_RELATIVE_SCORE * scores[active].max(initial=0))
    suspect = scores < (_CONSISTENT_SCORE if active.sum() == 2 else min_score)
    suspect |= active & ~find_largest_component(pair_scores >= LINK_SCORE)
    return [int(view) for view in scores.argsort() if suspect[view]]


def find_repairs(views: Sequence[View], names: Sequence[str], fit: bool) -> list[Repair]:
    """Return the repairs that significantly raise the scores, in the order of application.

    Args:
        views: a few frames.
        names: the cameras' names.
        fit: also try the repairs with free parameters, which could absorb another kind of fault.
    """
    repairs: list[Repair] = []
    while len(repairs) < _MAX_REPAIRS and (repair := _RepairSearch(views, names).find_best(fit)):
        repairs.append(repair)
        views = repair.apply(views)
    return repairs


class _RepairSearch:
    def __init__(self, views: Sequence[View], names: Sequence[str]) -> None:
        self.views, self.names = views, names
        self.score_pair = cache(sample.compute_pair_score)
        self.pair_scores = self._compute_pair_scores({})
        self.suspects = find_suspect_cameras(self.pair_scores)[:_MAX_SUSPECTS]
        self.groups = self._list_groups()

    def find_best(self, fit: bool) -> Repair | None:
        """Try cheap and common repairs first, and stop at one that leaves no suspect.

        For a single camera the fitted repairs are easily confused, so they compete in one batch.
        """
        if not self.suspects:
            return None
        batches = [self._generate_convention_repairs(), self._generate_permutations()]
        for group in self.groups if fit else ():
            fitted = [self._fit_resolution(group), self._fit_image_shape(group)]
            batches += fitted if len(group) > 1 else [chain(*fitted)]
        best = None
        for repairs in batches:
            candidates = [*([best] if best else []), *filter(self._is_significant, repairs)]
            best = max(candidates, key=self._compute_gain, default=None)
            if best and not find_suspect_cameras(self._compute_pair_scores(best.changed)):
                break
        return best

    def _compute_pair_scores(self, changed: dict[int, View]) -> NDArray:
        views = [changed.get(index, view) for index, view in enumerate(self.views)]
        return sample.compute_pair_scores(views, self.score_pair)

    def _compute_gain(self, repair: Repair) -> float:
        """Return the penalized increase in squared scores. Squaring suppresses chance scores."""
        after = self._compute_pair_scores(repair.changed)
        gain = np.nansum(after**2) - np.nansum(self.pair_scores**2)
        gain *= 1 - _PARAMETER_PENALTY * repair.parameter_count
        return gain * _CAMERA_DISCOUNT ** len(repair.changed)

    def _is_significant(self, repair: Repair) -> bool:
        before, after = np.nan_to_num(self.pair_scores), self._compute_pair_scores(repair.changed)
        changed = np.isin(np.arange(len(after)), list(repair.changed))
        linked = np.triu(changed | changed[:, None]) & (after >= LINK_SCORE)
        min_score, max_ratio = LINK_SCORE, _MAX_SCORE_RATIO
        if repair.parameter_count:  # a fit easily makes one or two camera pairs consistent
            min_score = max(min_score, _MIN_RELATIVE_SCORE * before.max())
            max_ratio = min(max_ratio, 0.25 + 0.125 * linked.sum())
        scores = compute_camera_scores(after)[changed]
        return bool(
            (scores >= min_score).sum() > (scores < min_score).sum()
            and before[linked].sum() < max_ratio * after[linked].sum()
            and self._compute_gain(repair) > 0
        )

    def _list_groups(self) -> list[tuple[int, ...]]:
        """List the sets of cameras that may share a mistake: all, only if most are inconsistent."""
        active = ~np.isnan(self.pair_scores).all(1)
        unlinked = active & ~find_largest_component(self.pair_scores >= LINK_SCORE)
        groups = [tuple(np.flatnonzero(unlinked).tolist()), *((v,) for v in self.suspects)]
        if active.sum() == 3:
            groups += combinations(np.flatnonzero(active).tolist(), 2)
        if (compute_camera_scores(self.pair_scores) >= _CONSISTENT_SCORE).sum() <= active.sum() / 2:
            groups.insert(0, tuple(range(len(self.views))))
        return [group for group in dict.fromkeys(groups) if group]

    def _generate_convention_repairs(self) -> Iterator[Repair]:
        for cause, undo in _CONVENTION_ERRORS.items():
            repair_view = cache(lambda v, undo=undo: _transform_extrinsics(self.views[v], undo))
            for group in self.groups:
                changed = {view: repair_view(view) for view in group}
                yield Repair(cause.format(format_cameras(self.names, group)), changed)

    def _generate_permutations(self) -> Iterator[Repair]:
        """Reassign keypoints to cameras.

        A large rig gets only the swaps of a suspect, and the orders that are shifted by one,
        reversed, or lexicographic (cam10 before cam2).
        """
        indices, names = list(range(len(self.views))), self.names
        orders: list[Sequence[int]] = []
        if len(indices) <= _MAX_CAMERAS_FOR_ALL_PERMUTATIONS:
            orders += permutations(indices)
        else:
            for a, b in product(self.suspects, indices):
                orders.append([{a: b, b: a}.get(view, view) for view in indices])
            by_name = sorted(indices, key=names.__getitem__)
            orders += [np.roll(indices, 1).tolist(), np.roll(indices, -1).tolist()]
            orders += [indices[::-1], by_name, np.argsort(by_name).tolist()]
        make_view = cache(lambda v, source: View(self.views[v].camera, self.views[source].points))
        for order in orders:
            if sources := {v: source for v, source in enumerate(order) if v != source}:
                cause = f"{format_cameras(names, sources, abbreviate=False)} are swapped: "
                cause += ", ".join(
                    f"{names[v]!r} recorded the keypoints assigned to {names[source]!r}"
                    for v, source in sources.items()
                )
                yield Repair(cause, {v: make_view(v, source) for v, source in sources.items()})

    def _fit_resolution(self, group: Sequence[int]) -> Iterator[Repair]:
        starts = [(scale,) for scale in self._list_log_scales(group, step=0.08)]
        yield from self._refine_parameters(partial(self._undo_resize, group), starts, step=0.04)

    def _fit_image_shape(self, group: Sequence[int]) -> Iterator[Repair]:
        """Fit another aspect ratio, and try rotations by multiples of 90 degrees."""
        grid = product(np.log([3 / 4, 4 / 3]), self._list_log_scales(group, step=0.1))
        starts = [(scale, scale + stretch) for stretch, scale in grid]
        yield from self._refine_parameters(partial(self._undo_resize, group), starts, step=0.05)
        for quarter_turns in (1, 2, 3):
            cause = (
                f"the keypoints of {format_cameras(self.names, group)} are from images rotated "
                f"by {90 * quarter_turns} degrees clockwise from the calibration's"
            )
            yield Repair(cause, {v: _unrotate_image(self.views[v], quarter_turns) for v in group})

    def _list_log_scales(self, group: Sequence[int], step: float) -> NDArray:
        """List the log image scales, relative to the calibration's, that contain the keypoints."""
        min_scale = _MIN_IMAGE_SCALE
        for view in (self.views[v] for v in group):
            if len(points := view.points[view.points[..., 2] > 0]):
                extent = np.quantile(points[:, :2], 0.9, axis=0) / view.camera.image_size[0].numpy()
                min_scale = max(min_scale, 0.8 * extent.max())
        return np.arange(np.log(min_scale), np.log(_MAX_IMAGE_SCALE), step)

    def _undo_resize(self, group: Sequence[int], log_scale: NDArray) -> Repair:
        factors = " by ".join(f"{factor:.2f}" for factor in np.exp(log_scale))
        cause = (
            f"the keypoints of {format_cameras(self.names, group)} are from another resolution: "
            f"their images are about {factors} times the calibrated size"
        )
        matrix = np.eye(2) / np.exp(log_scale)
        changed = {v: transform_pixels(self.views[v], matrix, 0) for v in group}
        return Repair(cause, changed, len(log_scale), abs(log_scale).max() <= _MIN_LOG_SCALE)

    def _refine_parameters(
        self, make_repair: Callable[[NDArray], Repair], starts: Sequence[tuple], step: float
    ) -> Iterator[Repair]:
        """Yield the result of a pattern search from the best of `starts`, unless negligible."""
        if not starts:
            return
        compute_gain = cache(lambda values: self._compute_gain(make_repair(np.array(values))))
        best = max(starts, key=compute_gain)
        moves = np.array(list(product((0, -1, 1), repeat=len(best))))
        for size in (step, step, step / 2, step / 4):
            best = max(map(tuple, best + size * moves), key=compute_gain)
        if not (repair := make_repair(np.array(best))).is_negligible:
            yield repair


def _transform_extrinsics(view: View, undo: Callable[..., tuple[NDArray, NDArray]]) -> View:
    R, t = undo(view.camera.R[0].numpy(), view.camera.t[0].numpy(), view.rays.center)
    return View(view.camera.replace(R=R[None], t=t[None]), view.points)


def transform_pixels(view: View, matrix: NDArray, shift: NDArray | float) -> View:
    points = view.points.copy()
    points[..., :2] = points[..., :2] @ matrix.T + shift
    return View(view.camera, points)


def _unrotate_image(view: View, quarter_turns: int) -> View:
    """Map the keypoints of an image that was rotated clockwise back to the calibrated image."""
    matrix = np.linalg.matrix_power([[0, 1], [-1, 0]], quarter_turns)
    return transform_pixels(view, matrix, (matrix.sum(1) < 0) * view.camera.image_size[0].numpy())
