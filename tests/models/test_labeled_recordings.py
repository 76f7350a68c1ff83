"""Labeled recordings as training data, and `train` to `predict` to `evaluate` with both GCNs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from bench import custom_skeletons
from bench.custom_recordings import SUBJECTS, animate_subject, write_recording
from pose_kernels.geometry.rays import Rays
from pose_kernels.geometry.skeleton import COCO17, Skeleton, skeleton_of
from pose_kernels.geometry.world import World
from pose_kernels.io import InputError, Keypoints, read_poses
from pose_kernels.io.keypoints.joints import rename_joints
from pose_kernels.models import HourglassGCN, RayGCN
from pose_kernels.models.cli import main
from pose_kernels.models.data import DetectorErrors, LabeledPoses, measure_body_size, sample_scenes
from pose_kernels.models.data.recording import LabelPairing, project_poses
from pose_kernels.models.datasets import Take
from pose_kernels.models.training import curves
from pose_kernels.models.training.labeled_config import make_labeled_config
from tests.doc_examples import run_example
from tests.models.dataset_fixtures import make_poses, make_rig

MOUSE = SUBJECTS["mouse"]
MOUSE_SKELETON = skeleton_of(joint.name for joint in MOUSE.joints)
MOUSE_BONES = {frozenset((index, x.parent)) for index, x in enumerate(MOUSE.joints) if index}
ONE_STEP = ["--epochs=1", "--steps-per-epoch=1", "--batch-size=4"]


@pytest.fixture(autouse=True)
def _disable_plots(monkeypatch):
    monkeypatch.setattr(curves, "plot_curves", lambda *_: None)


def make_labeled_people(frame_count=20, pixel_std=0.0):
    """Return two people's labels, keypoints from cameras in metres, and those cameras."""
    poses = make_poses(COCO17.joint_names, frame_count)[:, None] + [[[0, -0.5, 0]], [[0, 0.5, 0]]]
    cameras = make_rig(3)
    pixels = np.random.default_rng(0).normal(project_poses(poses, cameras)[0], pixel_std)
    points = np.concatenate([pixels, np.ones_like(pixels[..., :1])], -1).astype("f4")
    frames, views = np.arange(frame_count), list("abc")
    keypoints = Keypoints(frames, points, COCO17, [*map(Path, views)], views, "npz")
    return Take("labels", frames, poses, COCO17), keypoints, cameras


def test_frames_joints_and_subjects_are_matched():
    take, keypoints, cameras = make_labeled_people()
    expected, order = keypoints.points[3:, :, :, ::-1].copy(), np.arange(17)[::-1]
    keypoints.points[:, 1] = keypoints.points[:, 1, ::-1].copy()
    keypoints.points[5, 0, 1] = expected[2, 0, 1] = 0
    take.poses[6, 0], expected[3, :, 0] = np.nan, 0
    take.poses[7, 1, :5] = np.nan
    names = [COCO17.joint_names[joint].title().replace("_", " ") for joint in order]
    take = Take("labels", take.frames[:2:-1] + 100, take.poses[:2:-1, :, order], skeleton_of(names))
    with pytest.raises(InputError, match="none of its frames, 103 to 119, has keypoints"):
        LabelPairing.from_take(take, keypoints)

    recording = LabelPairing.from_take(take, keypoints, 100).make_recording(cameras, World())
    np.testing.assert_array_equal(recording.keypoints, expected)
    pixels = project_poses(recording.poses, recording.cameras)[0]
    assert np.nanmax(abs(pixels - expected[..., :2])[expected[..., 2] > 0]) < 0.01
    training, held_out = recording.split_by_time()
    assert (training.frames.tolist(), held_out.frames.tolist()) == ([*range(103, 118)], [118, 119])


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("joint_0 joint_1", "snout tail", "snout tail"),
        ("snout tail", "joint_0 joint_1", "joint_0 joint_1"),
        ("joint_0 joint_1", "joint_1 joint_0", "joint_0 joint_1"),
        ("joint_0 joint_1", "snout tail ear", "joint_0 joint_1"),
        ("Tail-Base ear a A", "A tail_base", "tail_base ear a A"),
    ],
)
def test_keypoint_joints_take_the_names_of_the_labels(source, target, expected):
    renamed = rename_joints(skeleton_of(source.split()), skeleton_of(target.split()))
    assert list(renamed.joint_names) == expected.split()


@pytest.mark.parametrize("unit", [1, 0.01, 0.001, 0.0254])
def test_unit_is_inferred_from_the_labels(unit):
    take, keypoints, cameras = make_labeled_people(3, pixel_std=5)
    pairing, cameras = LabelPairing.from_take(take, keypoints), cameras.replace(t=cameras.t / unit)
    assert pairing.infer_unit(cameras) == pairing.infer_unit(cameras, unit) == unit
    with pytest.raises(InputError, match=f"with {unit:g} m per calibration unit, but `unit` is 9"):
        pairing.infer_unit(cameras, 9)


def test_labels_that_contradict_the_keypoints_raise():
    take, keypoints, cameras = make_labeled_people(4)
    with pytest.raises(InputError, match="only 0 of its joints have keypoints"):
        LabelPairing.from_take(take._replace(skeleton=skeleton_of("abcdefghijklmnopq")), keypoints)
    with pytest.raises(InputError, match="no frame has a label"):
        LabelPairing.from_take(take._replace(poses=take.poses * np.nan), keypoints)
    with pytest.raises(InputError, match="two labeled frames need detections in two views, got 1"):
        pairing = LabelPairing.from_take(take.select_frames(slice(1)), keypoints)
        pairing.make_recording(cameras, World()).split_by_time()
    keypoints.points[:, 2, ..., 1] += 300
    with pytest.raises(InputError, match="camera 'c' in only 0 of 4 frames"):
        LabelPairing.from_take(take, keypoints).make_recording(cameras, World())


def test_detector_errors_are_measured_and_resampled():
    take, keypoints, cameras = make_labeled_people(60, pixel_std=3)
    rng, wrists = np.random.default_rng(0), COCO17.get_indices(["left_wrist", "right_wrist"])
    keypoints.points[:, :, :, 0] = 0
    keypoints.points[:, :, :, 1] *= rng.random((60, 3, 2, 1)) < 0.5
    keypoints.points[:, :, :, wrists] = keypoints.points[:, :, :, wrists[::-1]]
    poses = take.poses.copy()
    take.poses[rng.random(take.poses.shape[:3]) < 0.2] = np.nan
    recording = LabelPairing.from_take(take, keypoints).make_recording(cameras, World())
    errors = DetectorErrors.from_recording(recording)
    assert errors.std == pytest.approx(3 * 4 / 1143, rel=0.15)

    simulated, (pixels, _) = errors.simulate(poses, cameras, rng), project_poses(poses, cameras)
    rates = (simulated[..., 2] > 0).mean((0, 1, 2))
    assert rates[0] == 0 and 0.35 < rates[1] < 0.65 and rates[2:].min() > 0.9
    assert 1.5 < np.median(abs(simulated[..., 2:9, :2] - pixels[..., 2:9, :])) < 2.7
    assert np.median(abs(simulated[..., wrists, 0] - pixels[..., wrists[::-1], 0])) < 5


@pytest.mark.parametrize("missing_rate", [0, 0.25])
def test_variations_of_labeled_poses_keep_their_bones(missing_rate):
    poses, rng = animate_subject(MOUSE, np.arange(120), 0), np.random.default_rng(0)
    labels = np.where(rng.random((120, 16, 1)) < missing_rate, np.nan, poses)
    source = LabeledPoses(labels, MOUSE_SKELETON)
    assert {*map(frozenset, source.skeleton.bones)} == MOUSE_BONES
    assert source.body_size == pytest.approx(measure_body_size(poses), rel=0.1)
    inner, outer = np.array(source.skeleton.bones).T
    sampled, labeled = (
        np.linalg.norm(x[:, inner] - x[:, outer], axis=-1) for x in (source.sample(rng, 99), poses)
    )
    ratios = sampled / labeled[0]
    assert abs(ratios - 1).max() < 0.2 and ratios.std(1).mean() < 0.01


@settings(max_examples=10)
@given(st.integers(2, 9), st.integers(1, 5), st.sampled_from([0.002, 0.1, 5]), st.booleans())
def test_scenes_scale_with_any_skeleton_and_body_size(joint_count, pose_count, scale, is_collinear):
    poses = np.random.default_rng(0).normal(size=(pose_count, joint_count, 3))
    poses[..., 1:] *= not is_collinear
    poses *= 0.5 / np.median(poses.var(1).sum(-1) ** 0.5)
    skeleton = skeleton_of(map(str, range(joint_count)))
    adult, scaled = (
        sample_scenes(LabeledPoses(x * poses, skeleton), np.random.default_rng(1), 4, 3, people=2)
        for x in (1, scale)
    )
    assert scaled.poses.isfinite().all() and scaled.locatable.any()
    torch.testing.assert_close(scaled.cameras.t / scale, adult.cameras.t, rtol=0, atol=1e-4)
    if pose_count == 1 and joint_count > 2 and not is_collinear:  # else the alignment is ambiguous
        torch.testing.assert_close(scaled.keypoints, adult.keypoints, rtol=0, atol=0.05)


@torch.no_grad()
def test_ray_gcn_with_a_shape_prior_is_equivariant_and_reloads(tmp_path):
    source, rng = (
        LabeledPoses(animate_subject(MOUSE, np.arange(60), 0), MOUSE_SKELETON),
        np.random.default_rng(0),
    )
    network = RayGCN((8, 8, 8), skeleton=source.skeleton, body_size=source.body_size)
    network.fit_shape_prior(torch.from_numpy(source.sample(rng, 300)), 0.002)
    for parameter in network.parameters():
        parameter.copy_((parameter + 0.05 * torch.randn_like(parameter)).half())
    network.save(tmp_path / "mouse.safetensors")
    loaded = RayGCN.load(tmp_path / "mouse.safetensors")
    assert (loaded.skeleton, loaded.body_size) == (source.skeleton, source.body_size)

    scenes = sample_scenes(source, rng, 6, 4, people=1)
    rays = Rays.from_keypoints(scenes.keypoints[:, :, 0], scenes.cameras)
    rotation, expected = torch.tensor(Rotation.random(rng=rng).as_matrix()).float(), network(rays)
    moved = Rays(rays.origins @ rotation.T + 1, rays.directions @ rotation.T, rays.confidence)
    moved = Rays(*(field[:, [2, 0, 3, 1, 0]] for field in moved))
    moved.confidence[:, -1] = 0
    torch.testing.assert_close(loaded(moved), expected @ rotation.T + 1, rtol=0, atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(network(rays), expected, rtol=0, atol=2e-3)
    assert network(rays._replace(confidence=0 * rays.confidence)).isfinite().all()
    assert network(Rays(*(field[:0] for field in rays))).shape == (0, 16, 3)


@pytest.mark.parametrize("skeleton", [COCO17, Skeleton("no bones", tuple("abcdefghijklmnopq"))])
def test_ray_gcn_losses_ignore_missing_labels(skeleton):
    take, keypoints, cameras = make_labeled_people(2, pixel_std=3)
    rays = Rays.from_keypoints(
        torch.from_numpy(keypoints.points[:, :, 0]), cameras.to(torch.float32)
    )
    network, truth = (
        RayGCN((4, 4, 4), skeleton=skeleton),
        torch.from_numpy(take.poses[:, 0]).float(),
    )
    truth[0], truth[1, :4] = torch.nan, torch.nan
    estimates = network(rays, all_stages=True)
    losses = network.losses(estimates, truth)
    torch.testing.assert_close(
        losses["error_mm"], 1000 * (estimates[-1] - truth).norm(dim=-1).nanmean()
    )
    losses["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    assert network.losses(estimates, truth * torch.nan)["loss"] == 0


def test_labels_with_coco_joints_fine_tune_the_shipped_weights():
    take, keypoints, cameras = make_labeled_people(pixel_std=3)
    take = take._replace(
        poses=take.poses[:, :, ::-1], skeleton=skeleton_of(COCO17.joint_names[::-1])
    )
    recording = LabelPairing.from_take(take, keypoints).make_recording(cameras, World())
    config = make_labeled_config("hourglass-gcn", None, {}, None, [recording])
    network = config.recipe.make_network()
    assert config.is_fine_tuning and network.skeleton == COCO17
    for sample_batch in (config.sample_training_batch, config.sample_held_out_batch):
        batch = sample_batch(np.random.default_rng(0), 8)
        assert config.recipe.compute_losses(network, batch)["error_mm"] < 50


@pytest.mark.parametrize(
    ("subject", "steps", "frame_count"),
    [
        ("hand", 5, 120),
        *(pytest.param(x, 800, 240, marks=pytest.mark.exhaustive) for x in SUBJECTS),
    ],
)
def test_trained_ray_gcn_has_lower_error_than_triangulation(subject, steps, frame_count, tmp_path):
    baseline, error, _ = custom_skeletons.measure_errors(subject, tmp_path, steps, frame_count)
    assert error < 0.8 * baseline


def test_paper_gcn_runs_from_train_through_predict_to_evaluate(tmp_path, capsys):
    labels, inputs = write_recording(tmp_path / "data", MOUSE._replace(instance_count=1), range(40))
    options = [
        "--model=hourglass-gcn",
        "--preset=paper",
        "--set=widths=[16,16,16]",
        "--set=blocks=2",
    ]
    options += ["--epochs=1", "--steps-per-epoch=80", "--batch-size=32", "--learning-rate=0.02"]
    assert main(["train", labels, *inputs, *options, f"--out={tmp_path}/run"]) == 0
    path, out = tmp_path / "run/hourglass-gcn-paper.safetensors", tmp_path / "poses.npz"
    assert HourglassGCN.load(path).rig.names == ("a", "b", "c")

    def score(*source):
        assert main(["evaluate", labels, *source, f"--out={tmp_path}/metrics.json"]) == 0
        return json.loads((tmp_path / "metrics.json").read_text())["mpjpe"]

    assert main(["predict", *inputs, f"--weights={path}", "--views=c,a,b", f"--out={out}"]) == 0
    tracks = read_poses(out)
    assert tracks.poses.shape == (40, 1, 16, 3) and np.isfinite(tracks.poses).all()
    # The joints are 42 mm from the body's center.
    assert score(f"--poses={out}") == pytest.approx(score(f"--weights={path}", *inputs), rel=0.02)
    assert score(f"--poses={out}") < 20

    calibration = json.loads((tmp_path / "data/calibration.json").read_text())
    calibration["b"]["t"][0] += 20
    (tmp_path / "data/calibration.json").write_text(json.dumps(calibration))
    assert main(["predict", *inputs, f"--weights={path}", f"--out={out}"]) == 1
    assert "trained for another rig, with cameras a, b, c: camera 'b'" in capsys.readouterr().err


def test_documented_example_writes_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_example("docs/own-skeleton.md")
    assert read_poses("labels.npz").poses.shape == (240, 1, 3, 3)


def test_labeled_run_resumes_only_with_the_same_recording(tmp_path, capsys):
    hand, options = SUBJECTS["hand"], ["--model=hourglass-gcn", "--set=widths=[4,4,4]", *ONE_STEP]
    labels, inputs = write_recording(tmp_path / "a", hand, range(10))
    command = ["train", *options, f"--out={tmp_path}/run", *inputs]
    assert main([*command, labels]) == main([*command, labels]) == 0
    output = capsys.readouterr().out
    assert "unit cm" in output and "frames 9 to 9 are held out" in output and "Resuming" in output
    for arguments, cause in [
        (
            [write_recording(tmp_path / "b", hand, range(10), missing_labels=0.01).labels],
            "settings",
        ),
        ([labels, "--set=body_size=1"], "--set cannot change body_size"),
        ([labels, "--units=m"], "with 0.01 m per calibration unit, but --units is 1 m"),
    ]:
        assert main([*command, *arguments]) == 1 and cause in capsys.readouterr().err
    assert main([*command[:-1], labels]) == 1
    assert "needs --keypoints and --calibration" in capsys.readouterr().err
