"""Detection of cameras that lag, drop frames or run at another frame rate.

Each is a map from the camera's frames to its partners', which holds over some interval. The maps
are searched by shape alone: for a walking person, a calibration error can mimic a lag.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from .epipolar import (
    MAX_MATCH_RESIDUAL,
    MAX_RESIDUAL,
    MIN_NOISE,
    ShapeComparison,
    average_residuals,
    compare_shapes,
    to_log_scale,
)
from .intervals import (
    MIN_FRAMES,
    MIN_TEMPORARY_FRAMES,
    FaultExtent,
    RaisedInterval,
    find_extent,
    find_jumping_camera,
    is_significant,
)
from .sample import FrameSampler, nanmean, nanmedian, sample_evenly
from .time_maps import COMMON_RATES, TimeMap, TimingFault, compute_ticks

_MAX_LAG, _MAX_LAG_AT_OTHER_RATE = 240, 64
_MAX_DENSE_LAG, _LAG_STRIDE = 24, 3  # the refinement fills in the longer lags
_PROBE_LAGS = np.array([0, *(sign * lag for lag in (1, 2, 6, 24) for sign in (-1, 1))])
_SEARCH_FRAMES, _REFINEMENT_FRAMES, _VALIDATION_FRAMES = 16, 48, 160
_MAX_DETECTIONS = 3  # of the camera under test, per frame
_CHUNK_ELEMENTS = 2**19
_REFINED_COUNT, _REFINEMENT_STEPS = 5, 3
_MAX_ROUNDS = 3
# The following gains are in log residual.
_MIN_GAIN, _MIN_SINGLE_FRAME_GAIN, _MIN_RATE_GAIN = 0.05, 0.1, 0.03
# A search finds a lag at which correlated noise agrees, by this much over the root of the frames.
_CHANCE_GAIN, _DECORRELATION_LAG = 1.3, 12
_DISTINCT_GAIN = 0.1  # of no lag over the longest probes, to skip the search
_MIN_SINGLE_FRAME_RATIO = 0.55  # of the gains over lags 0 and 2: the lag is then above 3/4 frame
_MIN_MOTION_RATIO, _MOTION_QUANTILE = 4, 0.8  # over the lag, to the residual; noise alone gives 2.5
_MIN_OVERLAP = 0.3  # of the camera's frames, which a map must keep within the recording


def find_timing_faults(
    sampler: FrameSampler, partners: Sequence[Sequence[int]], intervals: Sequence[RaisedInterval]
) -> list[TimingFault]:
    """Return the cameras with a constant lag, or the clearest other fault.

    Args:
        sampler: the recording.
        partners: from `select_partners`.
        intervals: rows in which a fault may hold, to search besides the whole recording.
    """
    if len(sampler.occupied) < 2 * MIN_FRAMES:
        return []
    search = _TimingSearch(sampler, partners)
    whole = [(view, range(len(sampler.occupied))) for view in range(len(partners))]
    parts = [(view, interval.rows) for interval in intervals for view in interval.views]
    for _ in range(_MAX_ROUNDS):
        faults = [*search.find_faults(whole + parts)]
        faults.sort(key=lambda fault: -fault.extent.gain)
        if not faults:
            break
        if not faults[0].is_constant_lag:
            return [*search.list_lags(), search.attribute_fault(faults[0])]
        # Each correction changes the evidence against the other cameras, so they are tested again.
        for fault in faults:
            if fault.is_constant_lag and (fault is faults[0] or search.confirm_lag(fault)):
                search.offsets[fault.view] = fault.time_map.offset
        parts = []
    return search.list_lags()


class _TimingSearch:
    """The attribute `offsets` holds the (V,) constant `TimeMap.offset`s found so far."""

    def __init__(self, sampler: FrameSampler, partners: Sequence[Sequence[int]]) -> None:
        self.sampler, self.partners, self.frames = sampler, partners, sampler.keypoints.frames
        self.ticks = compute_ticks(self.frames)
        self.offsets = np.zeros(len(partners), int)

    def find_faults(self, candidates: Sequence[tuple[int, range]]) -> Iterator[TimingFault]:
        """Search each candidate: a camera, and the rows in which it may be faulty."""
        for view, interval in candidates:
            rows = interval.start + np.flatnonzero(self.sampler.occupied[interval, view])
            if self.partners[view] and len(rows) >= MIN_FRAMES and self._needs_search(view, rows):
                is_partial = len(interval) < len(self.frames)
                # Many intervals times many lags would find a chance match in a repeated motion.
                is_inner = min(interval.start, len(self.frames) - interval.stop) >= MIN_FRAMES
                max_lag = _MAX_DENSE_LAG if is_inner else _MAX_LAG
                time_map = self._search(view, rows, max_lag, vary_rate=not is_partial)
                if self._validate(view, rows, time_map, is_partial):
                    extent = self._find_extent(view, time_map)
                    if not is_inner or len(extent.rows) >= MIN_TEMPORARY_FRAMES:
                        yield TimingFault(view, time_map, extent)

    def confirm_lag(self, fault: TimingFault) -> bool:
        rows = np.flatnonzero(self.sampler.occupied[:, fault.view])
        return self._validate(fault.view, rows, fault.time_map, is_partial=False)

    def list_lags(self) -> list[TimingFault]:
        """Return `offsets` relative to their median."""
        offsets = self.offsets[[bool(partners) for partners in self.partners]]
        reference = min(offsets, key=lambda x: abs(offsets - x).sum(), default=0)
        whole = FaultExtent(range(len(self.frames)), 0, has_start=False, has_end=False)
        return [
            TimingFault(view, TimeMap(offset - reference), whole)
            for view, offset in enumerate(self.offsets)
            if offset != reference and self.partners[view]
        ]

    def attribute_fault(self, fault: TimingFault) -> TimingFault:
        """Each of two cameras' faults is the other's inverse: choose the one that loses frames.

        Cameras repeat frames less often, so that needs a jump in the camera's keypoints.
        """
        view, (offset, rate), extent = fault
        partner, *others = self.partners[view]
        if others:
            return fault
        keep = (rate, offset) > (1, self.offsets[view])
        if rate == 1 and extent.has_start:
            jumping = find_jumping_camera(self.sampler, [view, partner], extent.rows.start)
            keep = keep if jumping is None else jumping == view
        if keep:
            return fault
        inverse = TimeMap(self.offsets[view] + (self.offsets[partner] - offset) / rate, 1 / rate)
        return TimingFault(
            partner, inverse, self._find_extent(partner, inverse) if rate == 1 else extent
        )

    def _needs_search(self, view: int, rows: NDArray) -> bool:
        """Return False if nothing moves, or if no lag is distinctly best in each third."""
        rows = sample_evenly(rows, _REFINEMENT_FRAMES)
        maps = [TimeMap(self.offsets[view] + lag) for lag in _PROBE_LAGS]
        costs = self._compute_costs(view, rows, maps)
        thirds = np.array([nanmean(part) for part in np.array_split(costs, 3, axis=1)])
        is_distinct = thirds[:, -2:].min(1) - thirds[:, 0] > _DISTINCT_GAIN
        is_best = (thirds[:, 0] - thirds.min(1) < _MIN_GAIN).all() and not thirds.mean(0).argmin()
        if is_best and is_distinct.all():
            return False
        return self._has_motion(view, rows, np.roll(rows, len(rows) // 3), 2 * MIN_NOISE)

    def _search(self, view: int, rows: NDArray, max_lag: int, vary_rate: bool) -> TimeMap:
        """Search a grid on a few frames, and refine its best maps on more."""
        span = max(1, self.ticks[-1])
        lags = np.arange(-min(span, max_lag), min(span, max_lag) + 1)
        lags = lags[(abs(lags) <= _MAX_DENSE_LAG) | (lags % _LAG_STRIDE == 0)]
        families = [[TimeMap(lag) for lag in lags]]
        if vary_rate:
            starts = lags[(abs(lags) <= _MAX_LAG_AT_OTHER_RATE) & (lags % _LAG_STRIDE == 0)]
            drifts = 1 + lags[(lags != 0) & (2 * abs(lags) < span)] / span
            families.append([TimeMap(self.offsets[view], rate) for rate in drifts])
            families[1] += [TimeMap(x * max(1, r), r) for r in COMMON_RATES for x in starts]
        maps = [time_map for family in families for time_map in family]
        costs = nanmean(self._compute_costs(view, sample_evenly(rows, _SEARCH_FRAMES), maps))
        rows, shortlist = sample_evenly(rows, _REFINEMENT_FRAMES), []
        for family, family_costs in zip(families, np.split(costs, [len(lags)]), strict=False):
            shortlist += [family[index] for index in family_costs.argsort()[:_REFINED_COUNT]]

        best = TimeMap(self.offsets[view])
        shortlist += [TimeMap(best.offset + lag) for lag in _PROBE_LAGS]
        for _ in range(_REFINEMENT_STEPS):
            maps = list(dict.fromkeys([best, *shortlist]))
            penalties = _MIN_RATE_GAIN * np.array([time_map.rate != 1 for time_map in maps])
            costs = nanmean(self._compute_costs(view, rows, maps)) + penalties
            if not (index := np.nan_to_num(costs).argmin()):
                break
            best = maps[index]
            moves = product(range(-2, 3), range(-2, 3) if best.rate != 1 else [0])
            shortlist = [TimeMap(best.offset + a, best.rate * (1 + b / span)) for a, b in moves]
        return best

    def _validate(self, view: int, rows: NDArray, time_map: TimeMap, is_partial: bool) -> bool:
        """Return whether `time_map` is better than the current map, and than others as far away.

        If a failure of the detector spoils the current map, then any other is better. If the camera
        lags, only one is. A partial fault must also show against every partner.
        """
        rows, current = sample_evenly(rows, _VALIDATION_FRAMES), TimeMap(self.offsets[view])
        targets = self._map_rows(view, rows, [time_map])[0]
        lags = (time_map.rate - 1) * self.ticks[rows] + time_map.offset - current.offset
        lag, valid = round(np.sqrt(np.mean(lags**2))), targets >= 0
        if not lag or valid.mean() < _MIN_OVERLAP or valid.sum() < MIN_FRAMES:
            return False
        # Twice a long lag may leave the recording, so the rivals then include nearer ones.
        fractions = np.array([1, -1] if lag < _DECORRELATION_LAG else [1, -1, 0.5, -0.5])
        shifts = np.copysign(lag, lags.sum()) * fractions
        maps = [time_map, current, *(time_map._replace(offset=time_map.offset + x) for x in shifts)]
        levels = [self._compute_varying_levels(view, x, rows, maps) for x in self.partners[view]]
        by_partner = np.array([nanmean(x[1:] - x[0]) for x in levels])  # (partners, maps, F)
        gains = nanmean(by_partner, 0)
        rival_gains = nanmean(gains[1:])

        decorrelation = min(1, lag / _DECORRELATION_LAG)
        chance_gain = _CHANCE_GAIN * decorrelation / np.sqrt(valid.sum())
        min_gain = _MIN_GAIN + chance_gain
        if lag == 1:  # cameras without a common trigger are up to half a frame apart
            min_gain = np.fmax(_MIN_SINGLE_FRAME_GAIN, _MIN_SINGLE_FRAME_RATIO * rival_gains[0])
        residual = np.exp(nanmedian(np.concatenate([np.fmin.reduce(x[0], -1) for x in levels])))
        return bool(
            is_significant(gains[0], min_gain)
            and not (rival_gains < chance_gain).any()
            and not (is_partial and (nanmean(by_partner[:, 0]) < 0).any())
            and residual < MAX_MATCH_RESIDUAL
            and self._has_motion(view, rows[valid], targets[valid], decorrelation * residual)
        )

    def _has_motion(self, view: int, rows: NDArray, other_rows: NDArray, noise: float) -> bool:
        displacements = self.sampler.compute_displacements(view, rows, other_rows)
        moved = displacements[np.isfinite(displacements)] > _MIN_MOTION_RATIO * noise
        return int(moved.sum()) > (1 - _MOTION_QUANTILE) * moved.size

    def _find_extent(self, view: int, time_map: TimeMap) -> FaultExtent:
        maps = [TimeMap(self.offsets[view]), time_map]
        chunks = self.sampler.split_rows(np.arange(len(self.frames)))
        costs = np.concatenate([self._compute_costs(view, rows, maps) for rows in chunks], 1)
        return find_extent(costs[0] - costs[1])

    def _compute_costs(self, view: int, rows: NDArray, maps: Sequence[TimeMap]) -> NDArray:
        """Return (L, F) log costs of the best matches under L `maps`, relative to their mean.

        A detection that a map shifts out of the partner's recording thus contributes 0.
        """
        relative = []
        for partner in self.partners[view]:
            targets = self._map_rows(partner, rows, maps)
            cells, inverse = np.unique(
                targets * len(rows) + np.arange(len(rows)), return_inverse=True
            )
            target_rows, index = np.divmod(cells, len(rows))
            comparisons = self._compare(view, partner, rows, index, target_rows)
            best = np.concatenate([comparison.costs.min(-1) for comparison in comparisons])
            costs = to_log_scale(np.where(np.isfinite(best), best.clip(max=MAX_RESIDUAL), np.nan))
            costs = costs[inverse.reshape(targets.shape)]
            mean = nanmean(costs, 0)
            relative.append(nanmean(np.where(np.isnan(costs), mean, costs) - mean))
        return nanmean(np.array(relative), 0)

    def _compute_varying_levels(
        self, view: int, partner: int, rows: NDArray, maps: Sequence[TimeMap]
    ) -> NDArray:
        """Return (L, F, N) log residuals of the best matches, without each joint's mean.

        That mean is the detector's bias, which a shift of a slow motion can cancel.
        """
        levels = []
        for targets in self._map_rows(partner, rows, maps):
            parts = []
            for costs, *fields in self._compare(view, partner, rows, np.arange(len(rows)), targets):
                best = costs.argmin(-1)[..., None, None]
                parts.append([np.take_along_axis(x, best, 2)[:, :, 0] for x in fields])
            residuals, weights = map(np.concatenate, zip(*parts, strict=True))
            inliers = weights * (abs(residuals) < 2 * MAX_MATCH_RESIDUAL)
            bias = (inliers * residuals).sum((0, 1)) / inliers.sum((0, 1)).clip(1e-9)
            levels.append(to_log_scale(average_residuals(residuals - bias, weights)))
        return np.array(levels)

    def _map_rows(self, target: int, rows: NDArray, maps: Sequence[TimeMap]) -> NDArray:
        """Return the (L, F) rows of camera `target` that `maps` pair with `rows`, or -1."""
        offsets, rates = np.array(maps).T[..., None]
        ticks = np.rint(rates * self.ticks[rows] + offsets) - self.offsets[target]
        found = self.ticks.searchsorted(ticks).clip(max=len(self.ticks) - 1)
        return np.where(self.ticks[found] == ticks, found, -1)

    def _compare(
        self, view: int, partner: int, rows: NDArray, index: NDArray, targets: NDArray
    ) -> Iterator[ShapeComparison]:
        """Compare `view` in `rows[index]` with `partner` in `targets`, chunk by chunk."""
        rays = self.sampler.extract_view(view, rows).rays.select_rows(slice(None), _MAX_DETECTIONS)
        person_count = self.sampler.keypoints.points.shape[2]
        size = max(
            1, _CHUNK_ELEMENTS // (_MAX_DETECTIONS * person_count * len(self.sampler.skeleton))
        )
        for start in range(0, len(index), size):
            chunk = slice(start, start + size)
            loaded, inverse = np.unique(targets[chunk], return_inverse=True)
            other = self.sampler.extract_view(partner, loaded).rays
            other = other._replace(confidence=other.confidence * (loaded >= 0)[:, None, None])
            yield compare_shapes(rays, other, index[chunk], inverse)
