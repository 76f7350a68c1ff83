import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pose_kernels.geometry.confidence import ConfidenceHistogram, estimate_confidence_scale

SCORES = np.linspace(0.3, 0.9, 400)


@pytest.mark.parametrize(
    ("confidence", "expected"),
    [
        (SCORES, 1),
        (1.3 * SCORES, 1),
        (100 * SCORES, 100),
        (SCORES / 20, 0.045),
        (np.r_[SCORES, 1e9, np.inf, np.nan, -1], 1),
        (np.r_[SCORES, np.full(50_000, 0.01)], 1),  # the subject is rarely in view
        (np.zeros(5), 1),
    ],
)
def test_scale_of_a_camera(confidence, expected):
    assert estimate_confidence_scale(confidence) == pytest.approx(expected, rel=0.01)


@settings(derandomize=True)
@given(st.floats(-6, 6))
def test_normalization_is_idempotent_and_the_stream_agrees(exponent):
    confidence = SCORES * 10**exponent
    assert estimate_confidence_scale(confidence / estimate_confidence_scale(confidence)) == 1
    histogram = ConfidenceHistogram(3)
    for frame in np.split(np.stack([confidence, SCORES, 0 * SCORES]), 4, axis=1):
        histogram.add(frame)
    scale, *others = histogram.estimate_scales()
    assert 0.45 < confidence.max() / scale < 1.51 and others == [1, 1]
