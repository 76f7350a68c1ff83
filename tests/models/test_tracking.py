import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.io import InputError
from pose_kernels.models.pipeline import TrackedPeople, gather, smooth
from pose_kernels.models.pipeline.tracking import Tracker
from tests.models.rig.simulation import make_walking_poses

JOINTS = ["nose", "tail"]


def generate_people(positions_by_frame, views=2, fps=None):
    """Yield tracked people of two joints, at the given x positions."""
    tracker = Tracker(fps)
    for frame, xs in positions_by_frame.items():
        poses = np.float32(xs).reshape(-1, 1, 1) * np.float32([[1, 0, 0]] * 2)
        ones = np.ones(poses.shape[:2], np.float32)
        fields = poses, ones, 0 * ones, views * ones.astype(int), tracker(frame, poses, ones)
        yield TrackedPeople(*map(torch.from_numpy, fields))


def run_tracker(positions_by_frame, views=2, fps=None, **options):
    people = generate_people(positions_by_frame, views, fps)
    return gather(np.array(list(positions_by_frame)), people, JOINTS, **options)


def test_tracks_keep_ids_and_slots_across_a_gap():
    tracks = run_tracker({0: [0.0, 2.0], 1: [2.1, 0.1], 2: [2.2], 15: [5.0, 0.8, 2.3], 16: []})
    assert tracks.track_id.tolist() == [[0, 1, -1], [0, 1, -1], [-1, 1, -1], [0, 1, 2], [-1] * 3]
    np.testing.assert_allclose(tracks.poses[3, :, 0, 0], [0.8, 2.3, 5.0], rtol=1e-5)
    assert np.array_equal(np.isnan(tracks.poses).all((2, 3)), tracks.track_id < 0)


def test_jump_or_timeout_starts_a_new_track():
    assert run_tracker({0: [0.0], 1: [1.0], 100: [1.0]}).track_id.tolist() == [[0], [1], [2]]
    assert run_tracker({0: [0.0], 100: [0.0]}, fps=120).track_id.tolist() == [[0], [0]]


def test_people_who_cross_while_occluded_keep_their_ids():
    frames = [*range(12), *range(27, 30)]
    tracks = run_tracker({frame: [0.05 * frame - 1, 1 - 0.05 * frame] for frame in frames})
    assert tracks.track_id[-1].tolist() == [0, 1] and tracks.poses[-1, 0, 0, 0] > 0


def test_duplicate_causes_no_id_switch():
    positions = {frame: [0.0] for frame in range(20)} | {10: [0.0, 0.2], 11: [0.15]}
    assert run_tracker(positions).track_id.tolist() == [[0]] * 20


def test_only_rare_brief_two_view_tracks_are_removed():
    positions = {frame: [0.0] for frame in range(40)} | {7: [0.0, 3.0], 8: [0.0, 3.0]}
    assert run_tracker(positions).track_id.max() == 0
    assert run_tracker(positions, keep_brief=True).track_id.max() == 1
    assert run_tracker(positions, views=3).track_id.max() == 1
    unrelated = run_tracker({frame: [float(frame)] for frame in range(40)})
    assert unrelated.track_id[:, 0].tolist() == list(range(40))


def test_person_selects_one_track():
    positions = {0: [0.0], 1: [0.0, 2.0], 2: [2.0], 3: [2.0]}
    assert run_tracker(positions, person=0).track_id.tolist() == [[0], [0], [-1], [-1]]
    assert run_tracker(positions, person="main").track_id.tolist() == [[-1], [1], [1], [1]]
    assert run_tracker({0: []}, person="main").poses.shape == (1, 0, 2, 3)
    with pytest.raises(InputError, match="no such track; the longest are 1, 0"):
        run_tracker(positions, person=5)


@given(st.lists(st.lists(st.floats(-3, 3, width=32), max_size=4), min_size=1, max_size=12))
def test_every_pose_is_kept_once_and_each_track_has_one_slot(positions):
    tracks = run_tracker(dict(enumerate(positions)), keep_brief=True)
    for xs, poses, ids in zip(positions, tracks.poses, tracks.track_id, strict=True):
        assert sorted(poses[ids >= 0, 0, 0]) == sorted(xs) and len({*ids} - {-1}) == len(xs)
    for track_id in np.unique(tracks.track_id[tracks.track_id >= 0]):
        assert (tracks.track_id == track_id).any(0).sum() == 1


def test_gather_peak_memory_is_bounded_by_its_result():
    positions = {frame: [0.0, 2.0] for frame in range(1000)}
    tracemalloc.start()
    tracks = run_tracker(positions)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * sum(field.nbytes for field in tracks if field is not None)


@pytest.mark.parametrize(("period", "gain"), [(60, 1), (10, 0.5), (3, 0)])
def test_smoothing_has_half_gain_at_the_period_and_no_delay(period, gain):
    wave = 0.1 * np.sin(2 * np.pi * np.arange(120) / period)
    tracks = smooth(run_tracker({frame: [x] for frame, x in enumerate(wave)}), 10)
    np.testing.assert_allclose(tracks.poses[20:100, 0, 0, 0], gain * wave[20:100], atol=0.002)


def test_smoothing_preserves_gaps_and_track_boundaries():
    positions = {frame: [0.01 * frame + 5 * (frame >= 30)] for frame in range(0, 60, 2)} | {10: []}
    tracks = run_tracker(positions)
    tracks.poses[2, 0, 1] = np.nan
    np.testing.assert_allclose(smooth(tracks, 12).poses, tracks.poses, atol=1e-5)


def test_smoothing_follows_irregular_timestamps():
    wave = 0.1 * np.sin(2 * np.pi * np.arange(120) / 10)
    tracks = smooth(run_tracker({row * 100 // 3: [x] for row, x in enumerate(wave)}), 1000 / 3)
    np.testing.assert_allclose(tracks.poses[20:100, 0, 0, 0], 0.5 * wave[20:100], atol=0.002)


@pytest.mark.parametrize("step", [33, 33_333_333])
def test_timestamps_keep_tracks_across_an_occlusion_but_not_a_jump(step):
    positions = {step * row: [0.0, 1.0] if row in (0, 1, 2, 12) else [0.0] for row in range(14)}
    positions[13 * step] = [0.0, 9.0]
    ids = run_tracker(positions, keep_brief=True).track_id
    assert ids[12:].tolist() == [[0, 1], [0, 2]]


def select_main_rows(*tracks):
    """Each track is (rows, x, body scale, is moving). Return which have a pose in each row."""
    rng = np.random.default_rng(0)
    bodies = [make_walking_poses(rng, 100, 1, 2 * moves, 0)[:, 0] for *_, moves in tracks]

    def make_people(row):
        ids = [index for index, (rows, *_) in enumerate(tracks) if row in rows]
        poses = [tracks[i][2] * bodies[i][row] + [tracks[i][1], 0, 0] for i in ids]
        poses = np.reshape(poses, (-1, 17, 3)) + rng.normal(0, 0.01, (len(ids), 17, 3))
        ones = np.ones(poses.shape[:2])
        return TrackedPeople(*map(torch.tensor, (poses, ones, 0.01 * ones, 3 * ones, ids)))

    people, target = map(make_people, range(100)), np.array([0, 0, 1])
    result = gather(np.arange(100), people, COCO17.joint_names, "main", target=target)
    return np.flatnonzero(result.track_id[:, 0] >= 0).tolist()


FIRST, MIDDLE, LAST, ALL = range(20), range(30, 60), range(75, 100), range(100)


@pytest.mark.parametrize(
    ("tracks", "expected"),
    [
        ([(ALL, 1, 1, False), (MIDDLE, 0, 1, True)], [*MIDDLE]),
        ([(range(90), 0, 1, False), (MIDDLE, 3, 1, True)], [*range(90)]),
        ([(FIRST, 0, 1, True), (LAST, 2, 1, True)], [*FIRST, *LAST]),
        ([(FIRST, 0, 1, True), (MIDDLE, 2, 1, False), (LAST, 0, 1, True)], [*FIRST, *LAST]),
        ([(FIRST, 0, 1, True), (MIDDLE, 0, 0.7, True), (LAST, 0, 1, True)], [*FIRST, *LAST]),
        ([(FIRST, 0, 1, True), (range(30, 90), 3, 1, True), (LAST, 0, 1, True)], [*FIRST, *LAST]),
    ],
    ids=["bystander", "passer-by", "return", "bystander in gap", "child in gap", "overlap"],
)
def test_main_person(tracks, expected):
    assert select_main_rows(*tracks) == expected
