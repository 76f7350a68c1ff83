"""The scale of a detector's confidences, which may differ between cameras.

Matching, the networks and `rays.MIN_CONFIDENCE` expect good keypoints to score from 0.5 to 1.
Such confidences have the scale 1, so normalizing twice changes nothing.
"""

import numpy as np
from numpy.typing import NDArray

# An outlier-robust maximum. It is this high because some detectors report every joint in every
# frame, with a confidence near 0 while the subject is out of view.
_PEAK_QUANTILE = 0.999
_MIN_UNIT_PEAK, _MAX_UNIT_PEAK = 0.5, 1.5  # heatmap peaks slightly exceed 1
_PERCENT = 100.0
_BINS_PER_OCTAVE, _MAX_OCTAVE = 8, 32


def estimate_confidence_scale(confidence: NDArray) -> float:
    """Return the divisor that normalizes one camera's confidences.

    Args:
        confidence: of any shape. Values that are not positive and finite are ignored.

    Returns:
        1 for the range 0 to 1, 100 for percentages, and otherwise the robust maximum.
    """
    values = confidence[_is_reported(confidence)]
    if not len(values):
        return 1.0
    return _choose_scale(float(np.quantile(values, _PEAK_QUANTILE, method="lower")))


class ConfidenceHistogram:
    """`estimate_confidence_scale` for each camera of a stream, in constant memory."""

    def __init__(self, view_count: int) -> None:
        self._counts = np.zeros((view_count, 2 * _MAX_OCTAVE * _BINS_PER_OCTAVE + 1), np.int64)

    def add(self, confidence: NDArray) -> None:
        """Count one frame's (V, ...) confidences."""
        is_reported = _is_reported(confidence)
        octaves = np.log2(confidence[is_reported]).clip(-_MAX_OCTAVE, _MAX_OCTAVE) + _MAX_OCTAVE
        bins = np.ceil(_BINS_PER_OCTAVE * octaves).astype(int)
        np.add.at(self._counts, (is_reported.nonzero()[0], bins), 1)

    def estimate_scales(self) -> NDArray:
        """Return the (V,) divisors for the confidences so far."""
        cumulative = self._counts.cumsum(1)
        ranks = (_PEAK_QUANTILE * (cumulative[:, -1:] - 1)).astype(int)
        peaks = 2 ** ((cumulative > ranks).argmax(1) / _BINS_PER_OCTAVE - _MAX_OCTAVE)
        return np.array([*map(_choose_scale, np.where(cumulative[:, -1], peaks, 1))])


def _is_reported(confidence: NDArray) -> NDArray:
    return (confidence > 0) & (confidence < np.inf)


def _choose_scale(peak: float) -> float:
    scales = (1.0, _PERCENT)
    return next((x for x in scales if _MIN_UNIT_PEAK <= peak / x <= _MAX_UNIT_PEAK), peak)
