"""Change detection and significance tests on per-frame series, in which NaN marks no data.

A gain is a frame's log residual before a correction, minus that after it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .correspondences import MAX_CONSISTENT_LEVEL
from .sample import FrameSampler, nanmean

MIN_FRAMES = 8  # a shorter disturbance cannot be told from a failure of the detector
MIN_TEMPORARY_FRAMES = 30  # likewise, for one that begins and ends within the recording
_MIN_LEVEL_RISE = np.log(1.2)
_LENGTH_RATIO = 1.25  # between the interval lengths that are tried
_MAX_INTERVALS, _MAX_RAISED_VIEWS = 3, 2
_MAX_OVERLAP = 0.6  # intersection over union, above which two intervals are one
_BLOCK_COUNT, _MIN_T_SCORE = 12, 3.5
_GAIN_SLACK, _MIN_CONTRARY_FRAMES = 0.3, 3  # in units of the mean gain within an extent
_JUMP_SEARCH_RADIUS, _JUMP_CONTEXT_RADIUS, _MIN_JUMP_RATIO = 4, 12, 2.5


class FaultExtent(NamedTuple):
    """The rows in which a correction helps."""

    rows: range
    gain: float  # the total over `rows`
    has_start: bool  # the correction does harm before `rows`, so the fault began there
    has_end: bool


class RaisedInterval(NamedTuple):
    rows: range
    views: list[int]  # the cameras whose levels rise most in `rows`, in descending order
    inside: NDArray  # (V,) mean levels in `rows`
    outside: NDArray  # (V,) mean levels in the other rows


def find_raised_intervals(levels: NDArray) -> list[RaisedInterval]:
    """Return the few intervals in which a camera's (F, V) `levels` most exceed its others.

    They are only candidates: the level also rises with occlusion and with false matches.
    """
    candidates = sorted(map(_find_raised_interval, levels.T), key=lambda found: -found[0])
    intervals: list[RaisedInterval] = []
    for score, rows in candidates:
        if score > 0 and all(_compute_overlap(rows, x.rows) < _MAX_OVERLAP for x in intervals):
            inside, outside = nanmean(levels[rows], 0), nanmean(np.delete(levels, rows, 0), 0)
            views = np.argsort(outside - inside)[:_MAX_RAISED_VIEWS].tolist()
            intervals.append(RaisedInterval(rows, views, inside, outside))
        if len(intervals) == _MAX_INTERVALS:
            break
    return intervals


def find_extent(gains: NDArray) -> FaultExtent:
    """Return the interval with the largest sum of (F,) `gains`."""
    rows, total = _find_max_subarray(gains)
    mean = total / max(1, int(np.isfinite(gains[rows]).sum()))
    has_start, has_end = (
        _find_max_subarray(-outside - _GAIN_SLACK * mean)[1] > _MIN_CONTRARY_FRAMES * mean
        for outside in (gains[: rows.start], gains[rows.stop :])
    )
    return FaultExtent(rows, total, bool(has_start), bool(has_end))


def is_significant(gains: NDArray, min_gain: float) -> bool:
    """Test the mean of (F,) `gains`, by blocks: neighboring frames are not independent."""
    gains = gains[np.isfinite(gains)]
    if len(gains) < MIN_FRAMES:
        return False
    means = np.array([x.mean() for x in np.array_split(gains, min(len(gains), _BLOCK_COUNT))])
    return bool(means.mean() > max(min_gain, _MIN_T_SCORE * means.std(ddof=1) / len(means) ** 0.5))


def find_jumping_camera(sampler: FrameSampler, candidates: list[int], row: int) -> int | None:
    """Return the only one of the `candidates` whose keypoints jump near `row`, or None.

    Geometry cannot tell which of two cameras changed, but their images can.
    """
    rows = np.arange(row - _JUMP_CONTEXT_RADIUS, row + _JUMP_CONTEXT_RADIUS)
    rows = rows[(rows > 0) & (rows < len(sampler.occupied))]
    ratios = []
    for view in candidates:
        steps = nanmean(sampler.compute_displacements(view, rows, rows - 1))
        is_near = abs(rows - row) <= _JUMP_SEARCH_RADIUS
        near, context = (steps[mask & np.isfinite(steps)] for mask in (is_near, True))
        ratios.append(near.max() / np.median(context).clip(1e-9) if len(near) else 0)
    *_, second, first = sorted([0, *ratios])
    is_unique = first > _MIN_JUMP_RATIO and second < max(_MIN_JUMP_RATIO, first / 2)
    return candidates[int(np.argmax(ratios))] if is_unique else None


def format_extent(extent: FaultExtent, frames: NDArray) -> str:
    """Return a phrase such as " from about frame 12", or "" for the whole recording."""
    first, last = frames[extent.rows[0]], frames[extent.rows[-1]]
    start, end = f" from about frame {first}", f" until about frame {last}"
    return start * extent.has_start + end * extent.has_end


def _find_raised_interval(levels: NDArray) -> tuple[float, range]:
    """Maximize the two-sample z statistic over prefixes, suffixes and windows of all scales."""
    rows = np.flatnonzero(np.isfinite(levels))
    if (count := len(rows)) < 2 * MIN_FRAMES:
        return 0, range(0)
    sums = np.cumsum(np.r_[0, levels[rows] - levels[rows].mean()], dtype=float)
    splits = np.arange(MIN_FRAMES, count - MIN_FRAMES + 1)
    bounds = [(0 * splits, splits), (splits, 0 * splits + count)]
    log_lengths = np.arange(*np.log([MIN_TEMPORARY_FRAMES, count - MIN_FRAMES, _LENGTH_RATIO]))
    for length in np.exp(log_lengths).round().astype(int):
        starts = np.arange(0, count - length + 1, max(1, length // 16))
        bounds.append((starts, starts + length))
    starts, stops = map(np.concatenate, zip(*bounds, strict=True))
    harmonic_count = (stops - starts) * (1 - (stops - starts) / count)
    rise = (sums[stops] - sums[starts]) / harmonic_count
    scores = (rise - _MIN_LEVEL_RISE) * np.sqrt(harmonic_count)
    outside = levels[rows].mean() - rise * (stops - starts) / count
    scores[outside >= MAX_CONSISTENT_LEVEL] = 0
    best = scores.argmax()
    return scores[best], range(rows[starts[best]], rows[stops[best] - 1] + 1)


def _find_max_subarray(values: NDArray) -> tuple[range, float]:
    sums = np.cumsum(np.r_[0, np.nan_to_num(values)], dtype=float)
    stop = int((sums - np.minimum.accumulate(sums)).argmax())
    start = stop - int(sums[stop::-1].argmin())
    return range(start, stop), sums[stop] - sums[start]


def _compute_overlap(a: range, b: range) -> float:
    intersection = len(range(max(a.start, b.start), min(a.stop, b.stop)))
    return intersection / (len(a) + len(b) - intersection)
