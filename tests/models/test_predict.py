"""`predict` on recordings that invite a silently wrong result."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from pose_kernels.geometry.skeleton import BODY_25, COCO17, convert_keypoints
from pose_kernels.io import read_poses
from pose_kernels.models.cli import main, predict
from pose_kernels.models.pipeline import MODELS
from tests.io.recordings import make_ring_cameras
from tests.models.rig.simulation import make_walking_poses

TRIANGULATE = "--model triangulate"


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_poses(frame_count, person_count=1, **options):
    return make_walking_poses(np.random.default_rng(0), frame_count, person_count, **options)


def project_poses(cameras, poses, noise=0.5):
    """Return (F, V, P, J, 3) keypoints, which are zero where `poses` is NaN."""
    rng, (frame_count, person_count, joint_count, _) = np.random.default_rng(1), poses.shape
    points = torch.from_numpy(poses).flatten(1, 2)
    pixels = cameras.to(torch.float64).project(points)[0].numpy()
    pixels = pixels.reshape(frame_count, -1, person_count, joint_count, 2)
    confidence = rng.uniform(0.7, 0.95, (*pixels.shape[:-1], 1))
    keypoints = np.concatenate([pixels + rng.normal(0, noise, pixels.shape), confidence], -1)
    return np.where(np.isnan(pixels[..., :1]), 0, keypoints)


def write_inputs(cameras, keypoints, joint_names=COCO17.joint_names, **arrays):
    cameras, tables = cameras.to(torch.float64), []
    for view in range(cameras.num_views):
        is_fisheye = cameras.fisheye is not None
        fields = {
            "name": f"'cam{view}'",
            "size": cameras.image_size[view].int().tolist(),
            "matrix": cameras.K[view].tolist(),
            "distortions": cameras.distortion[view].tolist() if is_fisheye else [0.0] * 5,
            "rotation": cv2.Rodrigues(cameras.R[view].numpy())[0].ravel().tolist(),
            "translation": cameras.t[view].tolist(),
            "fisheye": str(is_fisheye).lower(),
        }
        tables += [f"[cam_{view}]", *(f"{key} = {value}" for key, value in fields.items())]
    Path("calib.toml").write_text("\n".join(tables))
    np.savez("keypoints.npz", keypoints=keypoints, joint_names=joint_names, **arrays)


def call_predict(options):
    inputs = "--calibration calib.toml --keypoints keypoints.npz --out out.npz"
    return main(["predict", *inputs.split(), *options.split()])


def run_predict(options=TRIANGULATE):
    assert call_predict(options) == 0
    return read_poses("out.npz")


def compute_errors(tracks, poses):
    return np.linalg.norm(tracks.poses - poses, axis=-1)


@pytest.mark.parametrize("model", ["hourglass-gcn", "triangulate"])
def test_unobserved_joints_are_marked_and_counted(capsys, model):
    cameras, poses = make_ring_cameras(3), make_poses(4)
    keypoints = project_poses(cameras, poses)
    keypoints[:, :, :, 14] = 0
    keypoints[:2, :, :, 9] += [40, -30, 0]
    keypoints[:2, :, :, 9, 2] = 0.02
    keypoints[3, 1:, :, 10] = 0
    write_inputs(cameras, keypoints)
    tracks, printed = run_predict(f"--model {model}"), capsys.readouterr().out
    assert (tracks.views == 0).sum() == 6 and not tracks.confidence[tracks.views == 0].any()
    assert compute_errors(tracks, poses)[tracks.views == 3].max() < 0.02
    if model == "triangulate":
        assert np.array_equal(tracks.measured, tracks.views == 3)
        assert "7 of 68 joints are gaps" in printed
    else:
        assert np.isfinite(tracks.poses).all() and tracks.measured.sum() == 62
        assert "6 of 68 joints were seen by no camera" in printed
        assert "1 of 68 joints were seen by one camera" in printed
    assert "right_knee (4), left_wrist (2)" in printed


@pytest.mark.parametrize(
    ("model", "scales"),
    [("hourglass-gcn", (0.04, 0.04, 0.04)), ("triangulate", (1, 100, 0.2)), ("ctp", (0.03, 9, 1))],
)
def test_poses_are_independent_of_each_cameras_confidence_scale(model, scales):
    cameras, poses = make_ring_cameras(3), make_poses(2)
    keypoints = project_poses(cameras, poses)
    write_inputs(cameras, keypoints)
    expected = run_predict(f"--model {model}")
    keypoints[..., 2] *= np.reshape(scales, (3, 1, 1))
    write_inputs(cameras, keypoints)
    assert compute_errors(run_predict(f"--model {model}"), expected.poses).mean() < 0.003


def test_survey_coordinates_are_as_precise_as_local_ones():
    cameras, poses = make_ring_cameras(3).to(torch.float64), make_poses(5)
    keypoints = project_poses(cameras, poses)
    write_inputs(cameras, keypoints)
    options = "--model hourglass-gcn --smooth"
    local, offset = run_predict(options), np.array([612_000.0, 5_300_000, 0])
    exact = [cv2.Rodrigues(cv2.Rodrigues(R)[0])[0] for R in cameras.R.numpy()]
    write_inputs(cameras.replace(t=cameras.t - torch.tensor(np.stack(exact) @ offset)), keypoints)
    assert compute_errors(run_predict(options), local.poses + offset).max() < 1e-4
    assert local.poses.dtype == np.float32


@pytest.mark.parametrize("joints", [[1, 2], [0, 9, 10]])
def test_few_landmarks_are_triangulated_and_tracked(joints):
    cameras, poses = make_ring_cameras(3), make_poses(8)[:, :, joints]
    write_inputs(cameras, project_poses(cameras, poses), [f"marker{n}" for n in joints])
    tracks = run_predict(f"{TRIANGULATE} --units m")
    assert tracks.track_id.tolist() == [[0]] * 8 and tuple(tracks.up) == (0, 0, 1)
    assert compute_errors(tracks, poses).max() < 0.015


def test_animal_with_human_joint_names_is_not_a_person(capsys):
    # A quadruped 12 cm long, in millimetres: its trunk is that of an adult in centimetres.
    half = [(35, 10, 40), (28, 12, 24), (36, 10, 6), (-35, 10, 42), (-20, 14, 26), (-38, 12, 8)]
    limbs = [(x, side * y, z) for x, y, z in half for side in (1, -1)]
    face = [(75, 0, 40), (65, 5, 48), (65, -5, 48), (55, 9, 54), (55, -9, 54)]
    poses = np.array([[[*face, *limbs, (0, 0, 55)]]], float) + np.arange(3).reshape(3, 1, 1, 1)
    cameras = make_ring_cameras(3)
    cameras = cameras.replace(t=100 * cameras.t)
    write_inputs(cameras, project_poses(cameras, poses), [*COCO17.joint_names, "back"])
    assert call_predict("") == 1 and "pass --units" in capsys.readouterr().err
    assert call_predict("--units mm") == 1 and "--model triangulate" in capsys.readouterr().err
    assert compute_errors(run_predict(f"{TRIANGULATE} --units mm"), poses / 1000).max() < 0.002


def test_main_person_is_the_walker_with_all_tracks(capsys):
    walker, bystander = make_poses(60), make_poses(60, pose_step=0, speed=0) + np.array([1.5, 1, 0])
    walker[:4] = walker[12:48] = np.nan
    cameras = make_ring_cameras(3)
    write_inputs(cameras, project_poses(cameras, np.concatenate([bystander, walker], 1)))
    tracks, printed = run_predict(f"{TRIANGULATE} --person main"), capsys.readouterr().out
    np.testing.assert_allclose(tracks.poses, walker, atol=0.015)
    assert np.unique(tracks.track_id).tolist() == [-1, 1]
    assert "tracks 1, 2 are joined" in printed
    assert "Left out by --person: 1 track\n  id 0: 60 frames from 0 to 59" in printed
    assert "No pose in 40 of 60 frames: 0 to 3, 12 to 47" in printed


@pytest.mark.parametrize(
    "frames", [64 * np.arange(6), 1_700_000_000_000 + np.arange(6) * 100 // 3], ids=["nth", "ms"]
)
def test_sparse_frame_numbers_give_one_track_per_person(capsys, frames):
    cameras = make_ring_cameras(3)
    write_inputs(cameras, project_poses(cameras, make_poses(6, 2)), frames=frames)
    assert run_predict(f"{TRIANGULATE} --fps 30").track_id.tolist() == [[0, 1]] * 6
    assert "If they are timestamps, pass their rate as --fps" in capsys.readouterr().out


@pytest.mark.parametrize(("step", "is_kept"), [(1, False), (10, True)])
def test_brief_person_is_kept_or_listed(capsys, step, is_kept):
    cameras, poses = make_ring_cameras(2), make_poses(32, 2)
    poses[:10, 1] = poses[13:, 1] = np.nan
    write_inputs(cameras, project_poses(cameras, poses), frames=step * np.arange(32))
    tracks, printed = run_predict(), capsys.readouterr().out
    assert (tracks.track_id == 1).sum() == 3 * is_kept
    assert f"id 1: 3 frames from {10 * step} to {12 * step}" in printed
    assert ("unless --keep-brief: 1 brief two-view track" in printed) != is_kept


def test_unused_detections_and_joints_are_listed(capsys, monkeypatch):
    cameras = make_ring_cameras(3)
    keypoints = project_poses(cameras, make_poses(3, 2))
    keypoints[:, 1:, 1] = 0
    write_inputs(cameras, convert_keypoints(keypoints, COCO17, BODY_25), BODY_25.joint_names)
    monkeypatch.setattr(predict, "_FIRST_PROGRESS_SECONDS", 0)
    run_predict()
    printed = capsys.readouterr().out
    assert re.search(r"Left out 3 of 12 detections.*: cam0 \(3\)\n", printed)
    assert "Left out 8 joints that COCO lacks, unless --all-joints: neck, pelvis" in printed
    assert "Processed 0 of 3 frames" in printed


@pytest.mark.parametrize("model", MODELS)
def test_fisheye_cameras_match_opencv(model):
    # The person is about 50° off each optical axis, where a pinhole model is far off.
    ring, poses = make_ring_cameras(3, radius=3).to(torch.float64), make_poses(2)
    turn = torch.from_numpy(cv2.Rodrigues(np.radians([0.0, 50, 0]))[0])
    K, coefficients = np.array([[350.0, 0, 512], [0, 350, 384], [0, 0, 1]]), [0.04, -0.02, 0.005, 0]
    cameras = ring.replace(
        K=np.stack([K] * 3), R=turn @ ring.R, t=ring.t @ turn.T, distortion=coefficients
    ).replace(fisheye=True)
    keypoints = np.full((2, 3, 1, 17, 3), 0.9)
    for view, (R, t) in enumerate(zip(cameras.R.numpy(), cameras.t.numpy(), strict=True)):
        arguments = poses.reshape(1, -1, 3), cv2.Rodrigues(R)[0], t, K, np.array(coefficients)
        keypoints[:, view, 0, :, :2] = cv2.fisheye.projectPoints(*arguments)[0].reshape(2, 17, 2)
    write_inputs(cameras, keypoints)
    tracks = run_predict(f"--model {model}")
    tolerance = {"triangulate": 1e-4, "ctp": 0.025}.get(model, 0.008)
    assert compute_errors(tracks, poses).mean() < tolerance and tracks.cameras.fisheye.all()
