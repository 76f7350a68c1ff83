import numpy as np
import pytest
import torch

import pose_kernels as pk
from pose_kernels.geometry.skeleton import skeleton_of
from pose_kernels.models.rig.figure import draw_rig
from tests.io.recordings import make_ring_cameras
from tests.models.rig.simulation import (
    RigRecording,
    draw_random_cameras,
    make_walking_poses,
    simulate_recording,
)

ALL_VIEWS = None
FAULTS = [
    ("inverted", [1], None, "the extrinsics of camera {1!r} are inverted"),
    ("inverted", ALL_VIEWS, None, "the extrinsics of every camera are inverted"),
    ("center", [2], None, "the translation of camera {2!r} is the camera's centre"),
    ("center", ALL_VIEWS, None, "the translation of every camera is the camera's centre"),
    ("swapped", [0, 3], None, "cameras {0!r} and {3!r} are swapped"),
    ("resolution", [1], 1.5, "the keypoints of camera {1!r} are from another resolution"),
    ("resolution", ALL_VIEWS, 0.5, "the keypoints of every camera are from another resolution"),
    ("lag", [2], 3, "camera {2!r} is out of sync by 3 frames: its frame n+3 shows"),
]


def assert_fault_reported(recording, fault, views, amount, message):
    names = recording.keypoints.views
    reported = recording.inject_fault(fault, views or range(len(names)), amount).run_check().fault
    assert reported.startswith(message.format(*names)) and ";" not in reported


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: f"{case[0]}-{case[1]}")
@pytest.mark.parametrize(
    "fixture_name", ["recording", "beam", pytest.param("shelf", marks=pytest.mark.exhaustive)]
)
def test_common_fault_is_diagnosed(request, fixture_name, case):
    assert_fault_reported(request.getfixturevalue(fixture_name), *case)


@pytest.mark.parametrize(
    "case",
    [
        ("swapped", [0, 1, 2], None, "cameras {0!r}, {1!r} and {2!r} are swapped"),
        ("inverted", [0, 2], None, "the extrinsics of cameras {0!r} and {2!r} are inverted"),
        ("rotated", [1], [6, 0, 0], "camera {1!r} points about 6 degrees away"),
        ("resolution", [1], (1.25, 0.94), "the keypoints of camera {1!r} are from another resol"),
        ("lag", [0], -14, "camera {0!r} is out of sync by 14 frames: its frame n-14"),
    ],
    ids=lambda case: case[0],
)
def test_rare_fault_is_diagnosed(recording, case):
    assert_fault_reported(recording, *case)


def test_faults_are_diagnosed_in_any_unit_and_with_two_cameras(recording):
    pair = recording.transform_world(1000, (20, 30, 40), (1, 2, 3)).select_subset([0, 1])
    assert "camera's centre" in pair.inject_fault("center", [1]).run_check().fault
    assert "out of sync by 4" in pair.inject_fault("lag", [1], 4).run_check().fault


def test_two_faults_are_both_reported(shelf):
    fault = (
        shelf.select_subset(frames=slice(0, 180, 60))
        .inject_fault("center", [0])
        .inject_fault("swapped", [2, 4])
        .run_check()
        .fault
    )
    assert "camera '0' is the camera's centre" in fault and "'2' and '4' are swapped" in fault


def test_fault_of_unknown_cause_is_reported(recording):
    short = recording.select_subset(frames=slice(12))
    assert (
        "keypoints of camera 'cam1'"
        in short.inject_fault("rotated", [1], [0, 0, 135]).run_check().fault
    )
    unrelated = short.replace_cameras(
        draw_random_cameras(np.random.default_rng(5), 4).to(torch.float64)
    ).select_subset([0, 1])
    assert "inconsistent with the keypoints: the best camera pair" in unrelated.run_check().fault


def test_detections_in_a_single_view_are_a_fault(recording):
    single_view = recording.replace_points(
        recording.keypoints.points * np.eye(4, dtype="f")[0, :, None, None, None]
    )
    assert "no frame has detections in two cameras" in single_view.run_check().fault


def test_real_calibrations_pass(data_dir, beam, shelf):
    others = [
        RigRecording.from_files(data_dir / "pose2sim" / name, data_dir / "pose2sim/pose")
        for name in ("Calib.toml", "Calib.qca.txt")
    ]
    # Cameras 1 and 3 of Calib.toml have a calibration error that a lag would also explain.
    for variant in (
        beam,
        shelf,
        *others,
        others[0].select_subset([0, 2]),
        shelf.select_subset([2, 3, 4], slice(110, 113)),
    ):
        report = variant.run_check()
        assert (report.fault, report.world.up, report.world.floor) == (None, (0, 0, 1), 0)
    assert all(
        2 < fit.pixels < 6 and 0.008 < fit.distance < 0.016 for fit in shelf.run_check().fits
    )


@pytest.mark.parametrize(
    ("views", "people", "frames"), [(2, 1, 1), (2, 3, 30), (3, 1, 4), (3, 8, 20), (10, 2, 20)]
)
def test_consistent_rigs_pass(views, people, frames):
    rng = np.random.default_rng(views * people)
    recording = simulate_recording(
        draw_random_cameras(rng, views), make_walking_poses(rng, frames, people), rng
    )
    for view in range(views):
        recording = recording.inject_fault("rotated", [view], rng.normal(0, 0.2, 3))
    assert recording.run_check().fault is None


def test_static_people_cause_no_lag_fault():
    rng = np.random.default_rng(1)
    assert (
        simulate_recording(
            draw_random_cameras(rng, 3), make_walking_poses(rng, 60, 2, pose_step=0, speed=0), rng
        )
        .run_check()
        .fault
        is None
    )


def test_camera_without_detections_is_a_warning(recording):
    points = recording.keypoints.points.copy()
    points[:, 2] = 0
    report = recording.replace_points(points).run_check()
    assert (report.fault, report.warnings) == (None, ["camera 'cam2' has no detections"])


def test_disjoint_camera_groups_pass():
    rng = np.random.default_rng(2)
    rooms = [
        simulate_recording(make_ring_cameras(2), make_walking_poses(rng, 12, 1), rng)
        for _ in range(2)
    ]
    near, far = rooms[0].cameras, rooms[1].transform_world(shift=(0, -40, 0)).cameras
    cameras = pk.Cameras(
        *(torch.cat([getattr(near, n), getattr(far, n)]) for n in "KRt"), (1024, 768)
    )
    points = np.concatenate([room.keypoints.points for room in rooms], 1)
    assert RigRecording.from_arrays(cameras, points).run_check().fault is None


def test_report_is_invariant_to_camera_order(recording):
    first, second = recording.run_check(), recording.select_subset([2, 0, 3, 1]).run_check()
    np.testing.assert_allclose(first.world.measured_up, second.world.measured_up, atol=1e-5)
    for (_, *values), (_, *expected) in zip(first.fits, sorted(second.fits), strict=True):
        assert values == pytest.approx(expected, rel=1e-3)


def test_nonhuman_skeleton_requires_a_unit_and_is_checked(recording):
    mice = recording.transform_world(50)._replace(
        keypoints=recording.keypoints._replace(skeleton=skeleton_of(f"part{n}" for n in range(17)))
    )
    assert "pass `unit`" in mice.run_check().fault
    report = mice.run_check(unit=0.001)
    assert report.fault is None and report.world.body == pytest.approx(0.05, rel=0.3)
    assert "are swapped" in mice.inject_fault("swapped", [0, 1]).run_check(unit=0.001).fault


@pytest.mark.parametrize("scale", [0, 1])
def test_figure_labels_every_camera(recording, scale):
    report = (
        recording.select_subset(frames=slice(4))
        .replace_points(scale * recording.keypoints.points[:4])
        .run_check()
    )
    top = draw_rig(report).axes[0]
    assert {text.get_text() for text in top.texts} >= {*recording.keypoints.views}
    assert top.collections[0].get_array().max() == 4


def test_rotated_images_are_diagnosed(recording):
    points = recording.keypoints.points[:8].copy()
    x, y, _ = np.moveaxis(points[:, 3].copy(), -1, 0)
    points[:, 3, ..., 0], points[:, 3, ..., 1] = 768 - y, x
    fault = recording.select_subset(frames=slice(8)).replace_points(points).run_check().fault
    assert "camera 'cam3' are from images rotated by 90 degrees clockwise" in fault
