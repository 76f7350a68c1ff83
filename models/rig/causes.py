"""The order in which the causes of a fault are tested.

A test runs only after those of the faults that it could mistake for its own: an exact repair
before a fitted one, timing before geometry, and a change before a constant error.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from . import hypotheses, repairs
from .adjustment import PAN_TILT, ROLL, Adjustment
from .correspondences import MAX_CONSISTENT_LEVEL, compute_levels, scan_levels
from .intervals import (
    MIN_FRAMES,
    MIN_TEMPORARY_FRAMES,
    FaultExtent,
    RaisedInterval,
    find_extent,
    find_jumping_camera,
    find_raised_intervals,
    format_extent,
    is_significant,
)
from .mirroring import find_mirroring
from .sample import (
    FrameSampler,
    View,
    format_cameras,
    nanmean,
    nanmedian,
    sample_evenly,
    select_partners,
)
from .timing import find_timing_faults

_REPAIR_BUDGET = 3000  # detection pairs per repair, over one camera's pairs
_FITTED_FRAMES = 32
_CHANCE_LEVEL, _MIN_UNEXPLAINED_RISE, _MIN_COUNT_RATIO = np.log(0.15), np.log(3), 0.9
_MIN_CHANGE_GAIN, _MIN_EXPLAINED_RATIO = 0.15, 0.6  # the latter of the rise in log residual
_MAX_NOISE_RATIO = 1.5  # after a correction, to the other frames'; above it the matches are false


class CauseSearch:
    """Finds the faults whose cause can be identified.

    Args:
        sampler: the recording.
        views: a sample of its frames.
        pair_scores: (V, V), of that sample.
    """

    def __init__(self, sampler: FrameSampler, views: Sequence[View], pair_scores: NDArray) -> None:
        self.sampler, self.views, self.names = sampler, views, sampler.names
        self.frames = sampler.keypoints.frames
        self.partners = select_partners(pair_scores)
        self.has_suspects = bool(repairs.find_suspect_cameras(pair_scores))
        rows = sampler.sample_rows(_REPAIR_BUDGET / len(views), 6, 16)
        self.few_views = sampler.extract_views(rows)

    @cached_property
    def levels(self) -> NDArray:
        """The (F, V) log residuals of the whole recording."""
        return scan_levels(self.sampler, self.partners)

    def find_faults(self) -> list[str]:
        """Return a message for each fault of the first kind that explains the residual."""
        if not any(self.partners):
            return []
        if faults := self._find_exact_repairs():
            return faults
        intervals = find_raised_intervals(self.levels)
        if mistimed := find_timing_faults(self.sampler, self.partners, intervals):
            return [fault.describe(self.names, self.frames) for fault in mistimed]
        return (
            next(filter(None, map(self._find_rotation, intervals)), [])
            or next(filter(None, map(self._find_disagreement, intervals)), [])
            or self._find_constant_faults()
        )

    def _find_exact_repairs(self) -> list[str]:
        """A mirror image resembles the opposite camera's view, so the lowest residual decides."""
        views = self.few_views
        found = repairs.find_repairs(views, self.names, fit=False) if self.has_suspects else []
        mirroring = find_mirroring(views, self.partners, self.names, self.sampler.skeleton)
        if found and mirroring:
            found = min(found, [mirroring], key=self._compute_level)
        return [repair.cause for repair in found or filter(None, [mirroring])]

    def _compute_level(self, applied: Sequence[repairs.Repair]) -> float:
        views = self.few_views
        for repair in applied:
            views = repair.apply(views)
        return float(nanmean(compute_levels(views, self.partners, range(len(views))).ravel()))

    def _find_constant_faults(self) -> list[str]:
        adjustment = self._adjust(self.views)
        faults = hypotheses.find_constant_faults(adjustment) if adjustment else []
        blamed = {view for fault in faults for view in fault.views}
        messages = [fault.describe(self.names) for fault in faults]
        if self.has_suspects and not (faults and all(fault.cause.is_distinct for fault in faults)):
            found = repairs.find_repairs(self.few_views, self.names, fit=True)
            if found and self._compute_level(found) < MAX_CONSISTENT_LEVEL:
                blamed = {view for repair in found for view in repair.changed}
                messages = [repair.cause for repair in found]
        return (
            messages
            if self._is_agreed_without(blamed, self.views)
            else [hypotheses.NO_SHARED_FRAME]
        )

    def _is_agreed_without(self, blamed: set[int], views: Sequence[View]) -> bool:
        """Return False if the other cameras disagree too, and so are no reference for `blamed`."""
        partners = [[view for view in row if view not in blamed] for row in self.partners]
        others = [view for view, row in enumerate(partners) if row and view not in blamed]
        if not blamed or not others:
            return True
        levels = nanmean(compute_levels(views, partners, others), 0)
        return bool(not nanmedian(levels) > MAX_CONSISTENT_LEVEL)

    def _find_rotation(self, interval: RaisedInterval) -> list[str]:
        """Test whether a camera points elsewhere in `interval` than in the other frames."""
        shared = np.flatnonzero(np.isfinite(self.levels).any(1))
        is_inside = (shared >= interval.rows.start) & (shared < interval.rows.stop)
        samples = (sample_evenly(shared[mask], _FITTED_FRAMES) for mask in (~is_inside, is_inside))
        baseline, changed = (self._adjust(self.sampler.extract_views(rows)) for rows in samples)
        if not baseline or not changed or changed.noise > _MAX_NOISE_RATIO * baseline.noise:
            return []
        if not (fault := hypotheses.find_change(baseline, changed)):
            return []

        # False matches can have as much evidence, so the rotation must hold with new matches.
        (view,) = fault.views
        gains = self.levels[:, view] - self._scan_rotated(view, fault.values[0, PAN_TILT + ROLL])
        extent, rise = find_extent(gains), interval.inside[view] - interval.outside[view]
        if not (
            is_significant(gains[interval.rows], max(_MIN_CHANGE_GAIN, _MIN_EXPLAINED_RATIO * rise))
            and interval.outside[view] < MAX_CONSISTENT_LEVEL
            and (extent.has_start or extent.has_end)
        ):
            return []
        cameras = self._name_changed_camera(list(fault.alternatives or fault.views), extent)
        return [
            f"{cameras} has moved during the recording, and differs from its calibration"
            f"{format_extent(extent, self.frames)}. Calibrate each part separately"
        ]

    def _find_disagreement(self, interval: RaisedInterval) -> list[str]:
        """Report a lasting rise of a camera's residual to the level of chance, of unknown cause.

        Its matches are also false if a camera has lost the subject and still detects a bystander.
        So the detections must be as many as before, and two cameras must not recover.
        """
        rows, (view, *_), inside, outside = interval
        cameras = [view, *self.partners[view]]
        counts = self.sampler.detection_counts[:, cameras]
        extent = FaultExtent(
            rows, 0, rows.start >= MIN_FRAMES, rows.stop <= len(counts) - MIN_FRAMES
        )
        views = self.sampler.extract_views(sample_evenly(np.array(rows), _FITTED_FRAMES))
        if not (
            inside[view] > max(_CHANCE_LEVEL, outside[view] + _MIN_UNEXPLAINED_RISE)
            and np.isfinite(self.levels[rows, view]).sum() >= MIN_TEMPORARY_FRAMES
            and (counts[rows].mean(0) > _MIN_COUNT_RATIO * np.delete(counts, rows, 0).mean(0)).all()
            and (len(cameras) > 2 or not (extent.has_start and extent.has_end))
        ):
            return []
        if len(cameras) == 2:
            blamed = self._name_changed_camera(sorted(cameras), extent)
        elif self._is_agreed_without({view}, views):
            blamed = format_cameras(self.names, [view])
        else:
            blamed = "more than one camera"
        return [
            f"the keypoints of {blamed} are inconsistent with the other cameras'"
            f"{format_extent(extent, self.frames)}. Inspect the videos there"
        ]

    def _name_changed_camera(self, candidates: list[int], extent: FaultExtent) -> str:
        row = extent.rows.start if extent.has_start else extent.rows.stop
        jumping = find_jumping_camera(self.sampler, candidates, row)
        named = candidates if jumping is None else [jumping]
        return format_cameras(self.names, named, conjunction="or")

    def _adjust(self, views: Sequence[View]) -> Adjustment | None:
        return Adjustment.from_views(views, self.partners, self.sampler.skeleton)

    def _scan_rotated(self, view: int, rotation_vector: NDArray) -> NDArray:
        """Return the (F,) levels of one camera, with its rays rotated in its own axes."""
        camera = self.views[view].camera
        rotation = torch.from_numpy(Rotation.from_rotvec(-rotation_vector).as_matrix())
        camera = camera.replace(R=rotation @ camera.R, t=camera.t @ rotation.T)
        levels = []
        for rows in self.sampler.split_rows(np.arange(len(self.levels))):
            views = self.sampler.extract_views(rows)
            views[view] = View(camera, views[view].points)
            levels.append(compute_levels(views, self.partners, [view])[:, 0])
        return np.concatenate(levels)
