from argparse import ArgumentParser

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pose_kernels.geometry.world import transform_cameras
from pose_kernels.io import InputError, read_calibration
from pose_kernels.models.cli.arguments import add_world_arguments
from pose_kernels.models.rig import world_from_cameras
from pose_kernels.models.rig.vertical import choose_floor, estimate_vertical
from tests.io.recordings import make_ring_cameras
from tests.models.rig.simulation import (
    RigRecording,
    draw_random_cameras,
    euler_to_matrix,
    make_walking_poses,
    simulate_recording,
)

ANGLES = st.tuples(*[st.floats(-180, 180)] * 3)
SHIFTS = st.tuples(*[st.floats(-50, 50)] * 3)


def compute_angle_degrees(a, b):
    return np.degrees(np.arccos(np.clip(np.dot(a, b), -1, 1)))


@settings(max_examples=12)
@given(st.sampled_from([1, 100, 1000]), ANGLES, SHIFTS)
def test_unit_and_vertical_are_equivariant(recording, scale, angles, shift):
    recording = recording.select_subset(frames=slice(0, None, 4))
    report, expected = (
        recording.transform_world(scale, angles, shift).run_check(),
        recording.run_check().world,
    )
    assert report.fault is None and report.world.unit == 1 / scale
    assert (
        compute_angle_degrees(
            report.world.measured_up, euler_to_matrix(angles) @ expected.measured_up
        )
        < 0.1
    )
    assert compute_angle_degrees(report.world.measured_up, euler_to_matrix(angles)[:, 2]) < 4


@pytest.mark.parametrize(
    ("angles", "height", "up"), [((0, 0, 30), 0, (0, 0, 1)), ((90, 0, 0), 1.3, (0, -1, 0))]
)
def test_axis_aligned_world_gets_its_axis_and_floor(recording, angles, height, up):
    world = recording.transform_world(100, angles, (0, 0, -height)).run_check().world
    assert world.up == up and world.floor == pytest.approx(height, abs=0.05)


def test_camera_frame_is_not_snapped_to_an_axis(shelf):
    R, center = shelf.cameras.R[0].numpy(), shelf.cameras.centers[0].numpy()
    world = shelf.replace_cameras(transform_cameras(shelf.cameras, 1, R, center)).run_check().world
    assert (
        compute_angle_degrees(world.up, R[:, 2]) < 1.5 < compute_angle_degrees((0, -1, 0), R[:, 2])
    )


def make_lying(poses):
    hips = poses[:, :, 11:12]
    return (poses - hips) @ euler_to_matrix([0, 90, 0]).T + hips * [1, 1, 0] + [0, 0, 0.3]


def make_sitting(poses):
    poses = poses.copy()
    poses[:, :, 13:15] = poses[:, :, 11:13] + [0.42, 0, 0]
    poses[:, :, 15:] = poses[:, :, 13:15] - [0, 0, 0.42]
    return poses - [0, 0, 0.42]


@pytest.mark.parametrize("posture", [make_lying, make_sitting, lambda poses: 0.55 * poses])
@pytest.mark.parametrize("angles", [(0, 0, 0), (50, -30, 0)])
def test_lying_sitting_and_small_people_pass(posture, angles):
    rng = np.random.default_rng(3)
    recording = simulate_recording(
        draw_random_cameras(rng, 3),
        posture(make_walking_poses(rng, 10, 1, pose_step=0, speed=0)),
        rng,
    )
    report = recording.transform_world(1000, angles).run_check()
    assert report.fault is None and report.world.unit == 0.001
    assert compute_angle_degrees(report.world.up, euler_to_matrix(angles)[:, 2]) <= (
        10 if any(angles) else 0
    )


def test_rolled_cameras_pass(recording):
    rng = np.random.default_rng(4)
    cameras = recording.inject_fault("rotated", range(4), [0, 0, 90]).cameras
    assert simulate_recording(
        cameras, make_walking_poses(rng, 10, 2), rng
    ).run_check().world.up == (0, 0, 1)


def test_ambiguous_vertical_is_a_fault():
    # Either the cameras hang upside down and -z is up, or the person does a handstand.
    rng = np.random.default_rng(4)
    cameras = make_ring_cameras(3)
    hung = RigRecording.from_arrays(cameras, np.zeros((1, 3, 1, 17, 3)))
    cameras = hung.inject_fault("rotated", range(3), [0, 0, 180]).cameras
    poses = make_walking_poses(rng, 10, 1, pose_step=0, speed=0) + np.array([0, 0, 0.6])
    rotated = simulate_recording(cameras, poses, rng).transform_world(1, (180, 0, 0), (0, 0, 1.2))
    assert "the vertical is ambiguous" in rotated.run_check().fault
    assert rotated.run_check(up=(0, 0, -1)).fault is None


@pytest.mark.parametrize("scale", [1 / 0.0254, 1 / 0.3048, 10, 0.2])
def test_ambiguous_unit_is_a_fault(recording, scale):
    scaled = recording.select_subset(frames=slice(8)).transform_world(scale)
    assert "the unit is ambiguous" in scaled.run_check().fault
    assert scaled.run_check(unit=1 / scale).fault is None


def test_overrides_that_contradict_the_poses_are_reported(recording):
    short = recording.select_subset(frames=slice(8))
    assert "would be 0.001" in short.run_check(unit=0.001).fault
    report = short.run_check(up=(0, 1, 0))
    assert (report.fault, report.world.up, report.world.measured_up) == (None, (0, 1, 0), None)
    assert report.warnings == ["`up` is y, but the estimated vertical is z"]


def test_world_from_cameras(recording):
    calibration = recording.transform_world(100, (90, 0, 0), (0, 0, 5)).calibration
    world = world_from_cameras(calibration)
    assert (world.unit, world.up) == (0.01, (0, -1, 0))
    heights = world.upright(calibration.cameras).centers[:, 2]
    np.testing.assert_allclose(heights, recording.cameras.centers[:, 2], atol=0.3)
    with pytest.raises(InputError, match="Pass `unit`"):
        world_from_cameras(recording.transform_world(0.1).calibration)


def test_world_from_real_cameras(data_dir, beam):
    panoptic = read_calibration(next((data_dir / "panoptic").rglob("calibration*.json")))
    campus = read_calibration(data_dir / "campus/calibration_campus.json")
    worlds = [
        world_from_cameras(calibration).describe()
        for calibration in (panoptic, campus, beam.calibration)
    ]
    assert worlds == [
        f"unit {unit}, up {up}, floor at 0.00 m"
        for unit, up in (("cm", "-y"), ("mm", "z"), ("m", "z"))
    ]


@pytest.mark.parametrize(
    ("options", "unit", "up"),
    [("--units MM --up -y", 0.001, (0, -1, 0)), ("--units 0.5 --up -3,0,4", 0.5, (-0.6, 0, 0.8))],
)
def test_world_arguments_are_parsed(options, unit, up):
    parser = ArgumentParser()
    add_world_arguments(parser)
    assert vars(parser.parse_args(options.split())) == {"units": unit, "up": up}
    for invalid in ("--units 0", "--units nan", "--units yd", "--up 0,0,0", "--up 1,2", "--up w"):
        with pytest.raises(SystemExit):
            parser.parse_args(invalid.split())


def test_vertical_without_cameras_is_the_trunk_direction():
    poses = make_walking_poses(np.random.default_rng(0), 10, 2).reshape(-1, 17, 3)
    assert estimate_vertical(None, poses @ euler_to_matrix((105, 0, 0)).T).snap_to_axis() == (
        0,
        -1,
        0,
    )
    oblique = euler_to_matrix((45, 0, 45))
    up = estimate_vertical(None, poses @ oblique.T).snap_to_axis()
    assert compute_angle_degrees(up, oblique[:, 2]) < 10
    for uninformative in (poses[:0], 0 * poses, np.nan * poses):
        assert estimate_vertical(None, uninformative).snap_to_axis() == (0, 0, 1)


def make_static_poses(tilt=0, heading=0, height=0):
    """Return (4, 17, 3) poses of a motionless person whose whole body is tilted by degrees."""
    pose = make_walking_poses(np.random.default_rng(0), 1, 1)[0, 0]
    pose[11:, :2] = pose[[11, 12] * 3, :2]  # straight legs
    pose = (pose - pose[15:].mean(0)) @ euler_to_matrix((0, tilt, heading)).T
    return np.repeat(pose[None] + [0, 0, height + 0.08 - pose[:, 2].min()], 4, 0)


def make_rolled_cameras(view_count, roll):
    cameras, rotation = make_ring_cameras(view_count), euler_to_matrix((0, 0, roll))
    return cameras.replace(R=rotation @ cameras.R.numpy(), t=cameras.t.numpy() @ rotation.T)


def estimate_in_frame(cameras, poses, axes, origin=(0, 0, 0)):
    origin = np.array(origin, float)
    return estimate_vertical(transform_cameras(cameras, 1, axes, origin), (poses - origin) @ axes.T)


@settings(max_examples=20, derandomize=True)
@given(st.floats(0, 100), st.floats(0, 360), st.integers(2, 5), st.sampled_from([0, 90, 180]))
def test_leaning_or_lying_person_does_not_tilt_a_level_world(tilt, heading, view_count, roll):
    cameras, poses = make_rolled_cameras(view_count, roll), make_static_poses(tilt, heading)
    vertical = estimate_in_frame(cameras, poses, np.eye(3))
    assert vertical.axis == (0, 0, 1) and (roll or not vertical.rival)


@settings(max_examples=20, derandomize=True)
@given(st.floats(15, 75), st.floats(0, 360), st.integers(3, 5))
def test_tilted_world_is_measured(tilt, heading, view_count):
    axes = euler_to_matrix((tilt, 0, heading))
    vertical = estimate_in_frame(make_ring_cameras(view_count), make_static_poses(), axes)
    assert not vertical.rival and compute_angle_degrees(vertical.snap_to_axis(), axes[:, 2]) < 3


@pytest.mark.parametrize("bundle_adjustment", [0, 1.5])
def test_leaning_person_does_not_tilt_a_camera_frame(bundle_adjustment):
    cameras = make_ring_cameras(4).to(torch.float64)
    axes = euler_to_matrix((bundle_adjustment, 0, 0)) @ cameras.R[0].numpy()
    vertical = estimate_in_frame(cameras, make_static_poses(28), axes, cameras.centers[0].numpy())
    assert not vertical.rival and compute_angle_degrees(vertical.snap_to_axis(), axes[:, 2]) < 1


@pytest.mark.parametrize(
    ("heights", "tilt", "expected"),
    [
        ([0.6], 0, 0),  # a treadmill
        ([2.5], 0, 0),  # a climber, above the cameras
        ([-0.25], 0, 0),
        ([-1.1], 0, -1.1),  # a board on the wall
        ([-1.1, -0.6, -0.6], 0, -1.1),
        ([0.5], 30, 0.5),
    ],
)
def test_floor_is_the_origin_unless_that_is_impossible(heights, tilt, expected):
    poses = np.concatenate([make_static_poses(height=height) for height in heights])
    axes = euler_to_matrix((tilt, 0, 0))
    centers, up = make_ring_cameras(3).centers.numpy() @ axes.T, tuple(axes[:, 2])
    assert choose_floor(poses @ axes.T, centers, up, 1) == pytest.approx(expected)
