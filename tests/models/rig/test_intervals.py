import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pose_kernels.models.rig.bones import remove_proportions
from pose_kernels.models.rig.intervals import find_extent, find_raised_intervals, is_significant
from pose_kernels.models.rig.time_maps import compute_ticks


@settings(max_examples=25)
@given(st.integers(0, 60), st.integers(10, 60), st.integers(0, 60))
def test_extent_has_a_boundary_only_where_the_correction_does_harm(before, inside, after):
    gains = np.repeat([-1.0, 1.0, np.nan], [before, inside, after])
    extent = find_extent(gains)
    assert (extent.rows, extent.gain) == (range(before, before + inside), inside)
    assert (extent.has_start, extent.has_end) == (before > 4, False)


@settings(max_examples=25)
@given(st.integers(20, 400), st.integers(40, 150), st.integers(0, 2))
def test_raised_interval_covers_a_step_in_one_camera(start, length, view):
    levels = np.random.default_rng(start).normal(-3.5, 0.1, (600, 3))
    assert find_raised_intervals(levels) == []
    levels[start : start + length, view] += 1
    (interval,) = find_raised_intervals(levels)
    assert interval.views[0] == view
    assert len(set(interval.rows) ^ set(range(start, start + length))) < length / 4


def test_gain_in_one_run_of_frames_is_not_significant():
    run = np.repeat([2.0, 0.0], [30, 210])
    assert not is_significant(run, 0.1)
    assert is_significant(np.random.default_rng(0).permutation(run), 0.1)


def test_ticks_follow_irregular_timestamps_and_gaps():
    assert compute_ticks(np.array([1000, 1033, 1067, 1100, 1200, 1233])).tolist() == [
        0,
        1,
        2,
        3,
        6,
        7,
    ]


def test_sizes_and_proportions_leave_no_bone_residual():
    rng = np.random.default_rng(0)
    log_lengths = rng.normal(size=(20, 1)) + rng.normal(size=8)
    assert abs(remove_proportions(log_lengths, rng.uniform(0.5, 1, (20, 8)))).max() < 1e-3
