"""End-to-end tests, from input files to poses."""

import numpy as np
import pytest

from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.io import read_poses
from pose_kernels.models.cli import main
from pose_kernels.models.pipeline import Pipeline, gather
from tests.doc_examples import read_code_blocks, run_example
from tests.io.recordings import make_ring_cameras, simulate_recording
from tests.io.writers import CALIBRATION_FORMATS, write_calibration, write_keypoints
from tests.models.rig.simulation import euler_to_matrix


def run_pipeline(recording, **options):
    report, keypoints = recording.run_check(), recording.keypoints
    assert report.fault is None
    pipeline = Pipeline(report.cameras, report.world, skeleton=keypoints.skeleton, **options)
    people = map(pipeline, keypoints.points, keypoints.frames)
    return gather(keypoints.frames, people, pipeline.skeleton.joint_names)


def test_beam_recording_needs_no_flags(data_dir, tmp_path):
    directory, output = data_dir / "pose2sim", tmp_path / "beam.npz"
    inputs = ["--calibration", directory / "Calib_scene.toml", "--keypoints", directory / "pose"]
    assert main(list(map(str, ["predict", *inputs, "--out", output]))) == 0
    tracks = read_poses(output)
    assert tracks.track_id[:, 0].tolist() == [0] * 100
    poses = tracks.poses[:, 0]
    for inner, outer, max_std in [
        ("hip", "knee", 0.02),
        ("knee", "ankle", 0.02),
        ("shoulder", "elbow", 0.025),
        ("elbow", "wrist", 0.025),
    ]:
        for side in ("left", "right"):
            a, b = COCO17.get_indices([f"{side}_{inner}", f"{side}_{outer}"])
            assert np.linalg.norm(poses[:, a] - poses[:, b], axis=-1).std() < max_std
    assert np.linalg.norm(poses - poses[:, 11:13].mean(1, keepdims=True), axis=-1).max() < 1.1


def test_poses_are_invariant_to_world_frame_and_camera_order(beam):
    beam, angles, shift = beam.select_subset(frames=slice(30, 50)), (25, -40, 70), (3, -2, 1.5)
    level, tilted = (
        run_pipeline(beam),
        run_pipeline(beam.transform_world(1000, angles, shift).select_subset([3, 1, 0, 2])),
    )
    assert np.array_equal(level.track_id, tilted.track_id)
    np.testing.assert_allclose(
        tilted.poses @ euler_to_matrix(angles) + shift, level.poses, atol=0.005
    )


@pytest.mark.parametrize(("case", "format"), list(enumerate(CALIBRATION_FORMATS)))
def test_shelf_in_every_format_unit_and_vertical(shelf, tmp_path, case, format):
    recording = shelf.select_subset(frames=slice(230, 234))
    angles = [(0, 0, 0), (90, 0, 0), (100, 10, 50)][case // 3 % 3]
    shift = (0, 0, 1.5 * (case % 2))
    cameras = recording.transform_world(
        [1e-3, 0.1, 1][case % 3], angles, 1000 * np.array(shift)
    ).cameras
    names, source = recording.keypoints.views, recording.keypoints
    calibration = write_calibration(tmp_path / "rig", format, names, cameras)
    keypoints = write_keypoints(tmp_path / "pose", "npz", names, source.points, source.skeleton)
    inputs = ["--calibration", calibration, "--keypoints", keypoints, "--model", "hourglass-gcn"]
    assert main(list(map(str, ["predict", *inputs, "--out", tmp_path / "out.npz"]))) == 0
    poses = read_poses(tmp_path / "out.npz").poses @ euler_to_matrix(angles) + shift
    np.testing.assert_allclose(
        poses, run_pipeline(recording, model="hourglass-gcn").poses, atol=0.005
    )


def test_shelf_keeps_track_ids_across_a_gap(shelf):
    rows = np.r_[225:245, 260:280]
    complete = run_pipeline(shelf.select_subset(frames=slice(225, 280)), model="triangulate")
    gapped = run_pipeline(shelf.select_subset(frames=rows), model="triangulate")
    assert np.array_equal(gapped.track_id[:, :4], complete.track_id[rows - 225, :4])
    np.testing.assert_allclose(gapped.poses[:, :4], complete.poses[rows - 225, :4], atol=0.005)


def test_documented_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cameras, _, points = simulate_recording(make_ring_cameras(3), frame_count=2)
    write_calibration(tmp_path, "pose2sim", ["a", "b", "c"], cameras).rename("Calib.toml")
    write_keypoints(tmp_path / "pose", "coco", ["a", "b", "c"], points, COCO17)
    for line in (
        "".join(read_code_blocks("docs/your-rig.md", "sh")).replace("\\\n", " ").splitlines()
    ):
        assert main(line.split()[1:]) == 0
    assert run_example("docs/your-rig.md")["knee"].shape == (2, 3)
    assert run_example("docs/check.md")["report"].fault is None
    assert run_example("docs/predict.md")["people"].track_id.tolist() == [0, 1, 2]
