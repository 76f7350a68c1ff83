"""Faults that only a comparison with the detector's noise reveals, and healthy rigs like them."""

import re

import numpy as np
import pytest
import torch

from bench.rig import faults, rates
from bench.rig.simulated_rig import SceneSettings, SimulatedRig, rotate_cameras
from pose_kernels.geometry.skeleton import skeleton_of
from pose_kernels.io import read_calibration, read_keypoints
from pose_kernels.models.data.capture_area import make_cameras
from pose_kernels.models.rig import sample
from tests.models.rig.simulation import RigRecording


def make_scene(seed=0, positions=None, **settings):
    """The cameras at `positions` all point at the first person."""
    defaults = {"person_count": 1, "jitter": 0.004, "view_count": len(positions or "abc")}
    scene = SimulatedRig(np.random.default_rng(seed), SceneSettings(**defaults | settings))
    if positions:
        positions = np.array(positions, float)
        cameras = make_cameras(positions, [0, 0, 1] - positions, [0, 0, 1], 800, (1024, 768))
        scene.cameras = scene.calibrated = cameras.to(torch.float64)
    return scene


def find_named_views(fault):
    return {int(view) for view in re.findall(r"'cam(\d+)'", fault)}


def record_with_rotation(scene, view, rows, degrees=(0, 3, 0)):
    points = scene.record()
    camera = rotate_cameras(scene.cameras.select([view]), np.array([degrees]))
    points[rows, view] = scene.record_view(view, camera)[rows]
    return points


PAIR = [(4, 0, 2.2), (-1, 4, 2.4)]
TRIPLE = [*PAIR, (-2.5, -3.5, 2)]


@pytest.mark.parametrize("inject", faults.FAULTS.values(), ids=lambda inject: inject.__name__)
def test_fault_is_attributed_to_its_camera(inject):
    is_lens = "distortion" in inject.__name__
    scene = make_scene(1, TRIPLE, person_count=3 if is_lens else 1, frame_count=60)
    points, expected = inject(scene, 1)
    fault = scene.check(points).fault
    assert expected.matches(fault), fault
    assert find_named_views(fault) == {expected.view} - {None}


@pytest.mark.parametrize("view", [0, 1])
def test_rotation_of_one_of_two_cameras_is_attributed_by_its_jump(view):
    scene = make_scene(2, PAIR)
    fault = scene.check(record_with_rotation(scene, view, slice(60, None))).fault
    assert fault.startswith(f"camera 'cam{view}' has moved") and "from about frame 60." in fault


def test_rotation_during_a_gap_names_both_of_two_cameras():
    scene = make_scene(2, PAIR)
    points = record_with_rotation(scene, 1, slice(50, None))
    points[40:55] = 0
    fault = scene.check(points).fault
    assert fault.startswith("camera 'cam0' or 'cam1' has moved") and "frame 55" in fault


def test_brief_rotation_in_a_long_recording_is_located(monkeypatch):
    monkeypatch.setattr(sample, "_MAX_CACHED_KEYPOINTS", 0)
    monkeypatch.setattr(sample, "_CHUNK_KEYPOINTS", 20_000)
    scene = make_scene(3, TRIPLE, frame_count=1500)
    fault = scene.check(record_with_rotation(scene, 2, slice(1010, 1050), (2, 0, 0))).fault
    assert find_named_views(fault) == {2} and "frame 1010 until about frame 1049" in fault


@pytest.mark.parametrize("view", [0, 1])
def test_dropped_frames_in_one_of_two_cameras(view):
    scene = make_scene(4, PAIR)
    scene.times[view, 52:] += 5
    fault = scene.check(scene.record()).fault
    assert fault.startswith(f"camera 'cam{view}' is missing 5 frames at about frame 52")


def test_frame_rate_is_named_despite_an_offset_and_a_shorter_file():
    scene = make_scene(5, PAIR, frame_count=120, fps=50)
    scene.times[1] = 2 * scene.times[1] - 14
    points = scene.record()
    points[60:, 1] = 0
    fault = scene.check(points).fault
    assert fault.startswith("camera 'cam1' has another frame rate: about 0.5 times")


def test_each_unsynchronized_camera_gets_its_lag():
    scene = make_scene(6, TRIPLE)
    scene.times += [[-7], [0], [12]]
    fault = scene.check(scene.record()).fault
    assert re.findall(r"'cam(\d)'[^;]*n([+-]\d+)", fault) == [("0", "+7"), ("2", "-12")]


@pytest.mark.parametrize(("offset", "is_fault"), [(0.5, False), (1, True)])
def test_only_a_whole_frame_is_a_lag_at_a_low_frame_rate(offset, is_fault):
    scene = make_scene(7, PAIR, fps=10, frame_count=40)
    scene.times[1] -= offset
    assert ("out of sync by 1 frame:" in str(scene.check(scene.record()).fault)) == is_fault


def test_lag_is_stated_in_sparse_frame_numbers():
    scene = make_scene(8, TRIPLE, frame_count=40)
    scene.times[2] -= 3
    recording = RigRecording.from_arrays(scene.calibrated, scene.record())
    keypoints = recording.keypoints._replace(frames=10**12 + 40 * np.arange(40))
    fault = recording._replace(keypoints=keypoints).run_check().fault
    assert fault.startswith("camera 'cam2' is out of sync by 120 frames")


def test_mirroring_is_found_when_the_other_cameras_face_each_other():
    scene = make_scene(9, [(4, 0, 1.2), (0, 4, 1.2), (-4, 0, 1.2)], frame_count=12)
    fault = scene.check(faults.mirror_video(scene, 1)[0]).fault
    assert fault.startswith("the video of camera 'cam1' is mirrored left to right")


def test_frozen_video_is_reported_without_a_cause():
    scene = make_scene(10, TRIPLE, frame_count=120, speed=2)
    scene.times[1, 70:] = 70
    fault = scene.check(scene.record()).fault
    assert fault.startswith("the keypoints of camera 'cam1' are inconsistent with the other")


def test_bone_lengths_reveal_a_pan_along_the_epipolar_lines():
    scene = make_scene(11, [(5, -1.2, 1), (5, 1.2, 1)], frame_count=64, fps=2, jitter=0.002)
    fault = scene.check(record_with_rotation(scene, 1, slice(None), (0, -10, 0))).fault
    assert fault.startswith("camera 'cam0' or 'cam1'") and "has moved since" in fault
    assert scene.check(scene.record()).fault is None


def test_fisheye_rig_passes_and_is_diagnosed():
    scene = make_scene(12, [(2, 0, 2), (-0.5, 2, 2), (-1.5, -1.5, 2)], frame_count=30)
    K = scene.cameras.K * torch.tensor([[0.5, 1, 1], [1, 0.5, 1], [1, 1, 1]])
    lens = {"K": K, "distortion": [0.03, -0.01, 0, 0], "fisheye": True}
    scene.cameras = scene.calibrated = scene.cameras.replace(**lens)
    points = scene.record()
    report = scene.check(points)
    assert report.fault is None and report.cameras.fisheye.all()
    rotated = scene.check(record_with_rotation(scene, 0, slice(None), (5, 0, 0)))
    assert rotated.fault.startswith("camera 'cam0' points about 5 degrees away")
    recording = RigRecording.from_arrays(scene.cameras, points).inject_fault("center", [1])
    assert "camera 'cam1' is the camera's centre" in recording.run_check().fault


def test_survey_coordinates_change_neither_the_errors_nor_the_diagnosis():
    scene = make_scene(13, TRIPLE, frame_count=40)
    healthy = RigRecording.from_arrays(scene.cameras, scene.record())
    distant = healthy.transform_world(shift=(-4e5, -5e6, 0))
    report = distant.run_check()
    assert report.fault is None
    expected = [fit.distance for fit in healthy.run_check().fits]
    assert [fit.distance for fit in report.fits] == pytest.approx(expected, rel=0.01)
    fault = (
        distant.replace_points(record_with_rotation(scene, 1, slice(25, None))).run_check().fault
    )
    assert find_named_views(fault) == {1} and "from about frame 25" in fault


@pytest.mark.parametrize("joint_count", [1, 2, 3])
def test_skeleton_of_few_joints_passes(joint_count):
    scene = make_scene(14, TRIPLE, frame_count=40, bias=0.005, calibration_error=0.2)
    skeleton = skeleton_of(f"marker{joint}" for joint in range(joint_count))
    points = scene.record()[:, :, :, [9, 7, 5][:joint_count]]
    recording = RigRecording.from_arrays(scene.cameras, points, skeleton)
    assert recording.run_check(unit=1.0, up=(0, 0, 1)).fault is None


@pytest.mark.parametrize("seed", range(2))
def test_correlated_noise_on_a_still_subject_is_no_fault(seed):
    noise = {"drift": 0.012, "bias": 0.012, "failure_rate": 0.1, "calibration_error": 0.3}
    scene = make_scene(seed, view_count=2 + seed % 2, speed=0.03, **noise)
    assert scene.check(scene.record()).fault is None


def test_real_mouse_passes_without_its_duplicated_camera(data_dir):
    pytest.importorskip("h5py")
    calibration = read_calibration(data_dir / "formats/anipose/calibration.toml")
    keypoints = read_keypoints(
        data_dir / "formats/sleap", calibration.names, ["back", "mid", "top"]
    )
    assert RigRecording(calibration, keypoints).run_check(unit=0.001, up=(0, 0, -1)).fault is None


@pytest.mark.exhaustive
def test_benchmark_prints_both_tables(capsys):
    rates.main(["--healthy", "3", "--faulty", "1", "--seed", "0"])
    output = capsys.readouterr().out
    assert "0 of 3" in output and all(kind in output for kind in faults.FAULTS)
