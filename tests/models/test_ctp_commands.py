"""Both CTP designs from `train` through `predict` to `evaluate`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from pose_kernels.geometry.skeleton import COCO17, PANOPTIC15, SHELF14, skeleton_of
from pose_kernels.geometry.world import World
from pose_kernels.io import InputError, read_poses
from pose_kernels.models import CTP
from pose_kernels.models.cli import main
from pose_kernels.models.ctp import PaperCTP, backbones
from pose_kernels.models.data.recording import project_labels
from pose_kernels.models.datasets import panoptic, shelf
from pose_kernels.models.pipeline import Pipeline
from pose_kernels.models.trained_rig import TrainedRig
from pose_kernels.models.training import curves, labeled_ctp
from tests.io.recordings import make_ring_cameras, simulate_recording
from tests.io.writers import write_calibration, write_keypoints
from tests.models import dataset_fixtures as fixtures

pytest.importorskip("torchvision")
pytest.importorskip("lightning")

NAMES = ["a", "b", "c", "d"]
TINY = {"front_width": 2, "centre_widths": [4, 4], "pose_widths": [4], "cube_voxels": 20}
SHORT_RUN = ["--model=ctp", "--out=run", "--epochs=1", "--steps-per-epoch=2", "--batch-size=1"]
SHIPPED = [*SHORT_RUN, "--set=centre_widths=[4,4]", "--set=pose_widths=[4]"]
PAPER = [*SHORT_RUN, "--preset=paper", *(f"--set={name}={x}" for name, x in TINY.items())]
SMALL_ROOM = ["--set=space_size=[3,3,2]", "--set=space_voxel=0.2"]
PAPER_WEIGHTS = "run/ctp-paper.safetensors"
INPUTS = ["--calibration=rig.json", "--keypoints=pose"]
PEOPLE = simulate_recording(make_ring_cameras(4), 3, ((-1, 0.5, 0), (0.9, -0.8, 0)))
HAND = skeleton_of(["palm", "thumb", "index", "middle", "ring", "little"])
Y_DOWN = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])


@pytest.fixture(autouse=True)
def _work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(curves, "plot_curves", lambda *_: None)


@pytest.fixture
def use_analytic_layers(monkeypatch):
    """Return a function that replaces the paper's layers by the rays' intersections.

    Any weights then find separate subjects, so an error is due to the geometry around the network.
    """

    def sum_columns(_, layers):
        layers = functional.avg_pool2d(layers, 7, 1, 3)
        total, heights = layers.sum(1), torch.arange(layers.shape[1]) - (layers.shape[1] - 1) / 2
        height = (layers * heights[:, None, None]).sum(1) / total.clamp_min(1e-9)
        return torch.stack([(total / 0.004 + 1e-9).log(), 0.4 * height], 1)

    def patch():
        monkeypatch.setattr(backbones.FrontLayer, "forward", lambda _, x: x.pow(6).sum(1, True))
        monkeypatch.setattr(backbones.CenterNet, "forward", sum_columns)
        monkeypatch.setattr(backbones.HRNet3d, "forward", lambda _, x: (x + 1e-6).log() / 3)

    return patch


def write_rig(path, cameras, scale=1000, names=NAMES, format="voxelpose"):
    cameras = cameras.to(torch.float64)
    cameras = cameras.replace(t=scale * cameras.t)
    write_calibration(Path("rigs"), format, names, cameras).rename(path)


def write_people():
    write_rig("rig.json", PEOPLE.cameras)
    write_keypoints(Path("pose"), "openpose", NAMES, PEOPLE.keypoints, COCO17)
    fixtures.write_tracks(Path("labels.npz"), PEOPLE.poses.numpy(), COCO17.joint_names)


def write_hands(frame_count=12):
    """Write two hands 24 cm apart, which float at different heights. Some joints have no label."""
    rng, angles = np.random.default_rng(0), np.linspace(-1, 1, 5)
    hand = 0.09 * np.r_[[[0, 0, 0]], np.c_[np.sin(angles), np.cos(angles), 0.2 * angles]]
    poses = hand + np.array([[[-0.12, 0, 0.17]], [[0.12, 0, 0.25]]])
    poses = poses + rng.normal(0, 0.002, (frame_count, 2, len(HAND), 3))
    cameras = make_ring_cameras(4).to(torch.float64)
    cameras = cameras.replace(t=0.2 * cameras.t)
    write_rig("rig.json", cameras)
    write_keypoints(Path("pose"), "deeplabcut", NAMES, project_labels(poses, cameras), HAND)
    labels = np.where(rng.random((*poses.shape[:3], 1)) < 0.1, np.nan, poses)
    fixtures.write_tracks(Path("labels.npz"), labels, HAND.joint_names)
    return poses


def run_evaluate(*options):
    assert main(["evaluate", "--out=metrics.json", *options]) == 0
    return json.loads(Path("metrics.json").read_text())


def compute_errors(estimates, truth):
    """Return the mean joint error of the nearest of (F, P, J, 3) `estimates` to each true pose."""
    offsets = np.asarray(estimates)[:, :, None] - np.asarray(truth)[:, None]
    return np.nanmin(np.linalg.norm(offsets, axis=-1).mean(-1), 1)


def test_paper_network_trains_predicts_and_evaluates(use_analytic_layers, capsys):
    write_people()
    assert main(["train", *PAPER, "--set=space_size=[4,4,2]", "--calibration=rig.json"]) == 0
    rig = CTP.load(PAPER_WEIGHTS).rig
    assert (rig.names, rig.world.unit, rig.world.floor) == (tuple(NAMES), 0.001, 0)

    use_analytic_layers()
    predict = ["predict", *INPUTS, f"--weights={PAPER_WEIGHTS}", "--out=out.npz"]
    assert main(predict) == 0
    tracks = read_poses("out.npz")
    assert tracks.track_id.tolist() == [[0, 1]] * 3 and (tracks.views == 4).all()
    assert compute_errors(tracks.poses, PEOPLE.poses).max() < 0.05
    assert tracks.confidence.mean() > 0.6
    expected = run_evaluate("--labels=labels.npz", "--poses=out.npz")
    assert run_evaluate("--labels=labels.npz", f"--weights={PAPER_WEIGHTS}", *INPUTS) == expected

    write_rig("rig.json", PEOPLE.cameras, scale=1)
    assert main([*predict, "--views=d,b,a"]) == 0
    assert compute_errors(read_poses("out.npz").poses, PEOPLE.poses).max() < 0.06

    t = PEOPLE.cameras.t.clone()
    t[2, 2] += 0.25
    write_rig("rig.json", PEOPLE.cameras.replace(t=t))
    capsys.readouterr()
    assert main(predict) != 0
    assert "camera 'c' differs from its 'c' in position (by 0.25 m)" in capsys.readouterr().err


@pytest.mark.parametrize("has_rig", [True, False])
def test_pipeline_searches_beyond_the_room(use_analytic_layers, has_rig):
    """The file without a rig is like a released one. The floor is not at the origin."""
    cameras = make_ring_cameras(4, radius=9)
    _, poses, keypoints = simulate_recording(cameras, 1, ((0, 0, 0.5), (2.9, -2.4, 0.5)))
    keypoints[0, 3] = 0  # a dropped frame
    network = PaperCTP(**TINY, space_size=(3, 3, 2))
    network.rig = TrainedRig.from_calibration(NAMES, cameras, World(floor=0)) if has_rig else None
    network.save("paper.safetensors")
    use_analytic_layers()
    pipeline = Pipeline(cameras, World(floor=0.5), weights=["paper.safetensors"])
    people = pipeline(keypoints[0])
    assert len(people.poses) == 2 and compute_errors(people.poses[None], poses).max() < 0.06
    assert len(pipeline(0 * keypoints[0]).poses) == 0


def test_contradictory_world_or_skeleton_raises():
    network = PaperCTP(**TINY)
    network.rig = TrainedRig.from_calibration(NAMES, PEOPLE.cameras, World(up=(0, 0, -1)))
    network.save("paper.safetensors")
    with pytest.raises(InputError, match="trained with the vertical -z, but it is z"):
        Pipeline(PEOPLE.cameras, World(), weights=["paper.safetensors"])
    CTP(skeleton=HAND, centre_widths=(4, 4), pose_widths=(4,)).save("hand.safetensors")
    with pytest.raises(InputError, match=r"needs palm, thumb, .* which COCO-17 lacks"):
        Pipeline(PEOPLE.cameras, weights=["hand.safetensors"])
    with pytest.raises(InputError, match="also runs hourglass-gcn, on COCO-17"):
        Pipeline(PEOPLE.cameras, model="ctp+gcn", weights=["hand.safetensors"], skeleton=HAND)


@pytest.mark.parametrize("preset", ["paper", None])
def test_pose_file_of_hands_trains_and_predicts(use_analytic_layers, monkeypatch, preset):
    truth = write_hands()
    options = [*PAPER, "--set=space_size=[0.4,0.4,0.2]"] if preset else SHIPPED
    assert main(["train", *options, "--labels=labels.npz", *INPUTS, "--up=z"]) == 0
    (weights,) = Path("run").glob("*.safetensors")
    network = CTP.load(weights)
    assert network.skeleton.joint_names == HAND.joint_names and 0.07 < network.body_size < 0.13
    assert not (preset and network.on_floor)

    use_analytic_layers()
    if not preset:  # its joints start at the rays' intersections, but its scores near 0

        def compute_top_view(self, heatmaps, space):
            volumes = heatmaps.unproject(space).pow(6).sum(1)
            output = backbones.CenterNet.forward(None, volumes.permute(0, 3, 1, 2))
            return output[:, 0], original(self, heatmaps, space)[1]

        original = CTP.compute_top_view
        monkeypatch.setattr(CTP, "compute_top_view", compute_top_view)
    assert main(["predict", *INPUTS, f"--weights={weights}", "--out=out.npz"]) == 0
    tracks = read_poses("out.npz")
    assert tracks.poses.shape == truth.shape and tuple(tracks.joint_names) == HAND.joint_names
    assert compute_errors(tracks.poses, truth).max() < 0.006


@pytest.fixture
def trained_frames(monkeypatch):
    """The frame numbers of each recording that training or validation samples."""
    frames, initialize = [], labeled_ctp.CTPSampler.__init__

    def record(self, network, recordings, is_augmented):
        frames.extend(recording.frames.tolist() for recording in recordings)
        initialize(self, network, recordings, is_augmented)

    monkeypatch.setattr(labeled_ctp.CTPSampler, "__init__", record)
    return frames


@pytest.mark.parametrize(
    ("dataset", "actor_count", "options"),
    [("shelf", 4, [*PAPER, *SMALL_ROOM]), ("campus", 3, SHIPPED)],
)
def test_shelf_and_campus_train_without_test_frames(trained_frames, dataset, actor_count, options):
    truth = np.full((760, actor_count, len(SHELF14), 3), np.nan)
    truth[::10, 0] = fixtures.make_poses(SHELF14.joint_names, 1)
    fixtures.write_actors(Path(), truth)
    write_rig(f"calibration_{dataset}.json", PEOPLE.cameras)
    assert main(["train", *options, "--labels=.", "--image-size=1024x768"]) == 0
    test_frames = shelf.SHELF_TEST_FRAMES if dataset == "shelf" else shelf.CAMPUS_TEST_FRAMES
    training, held_out = trained_frames
    assert training + held_out == [x for x in range(0, 760, 10) if x not in test_frames]
    (weights,) = Path("run").glob("*.safetensors")
    network = CTP.load(weights)
    assert (network.skeleton, network.body_size, network.rig.names) == (SHELF14, 1, tuple(NAMES))


def write_panoptic_sequence(name, first_frame, radius):
    poses = fixtures.make_poses(fixtures.PANOPTIC_19, 7)[:, None] @ Y_DOWN.T
    directory = Path("data", name)
    people = np.concatenate([poses, np.ones((*poses.shape[:3], 1))], -1)
    fixtures.write_panoptic(directory, people, first_frame)
    cameras = fixtures.make_rig(6, radius)
    cameras = cameras.replace(R=cameras.R @ torch.from_numpy(Y_DOWN.T))
    names = [*panoptic.VIEWS, "00_00"]
    write_rig(directory / f"calibration_{name}.json", cameras, 100, names, "panoptic")


@pytest.mark.parametrize(
    ("split", "title", "first_frames", "test_sequence"),
    [
        ([], "VoxelPose's", {100, 300, 400}, "160422_haggling1"),
        (["--split=ctp"], "CTP's", {200, 400}, "160224_haggling1"),
    ],
)
def test_panoptic_splits(
    trained_frames, use_analytic_layers, capsys, split, title, first_frames, test_sequence
):
    names = "160224_haggling1 160422_haggling1 160422_ultimatum1 160906_ian1"
    for index, name in enumerate(names.split(), 1):
        write_panoptic_sequence(name, 100 * index, radius=4 + index / 10)
    assert main(["train", *PAPER, "--set=space_size=[2,2,2]", "--labels=data", *split]) == 0
    assert f"Split: {title}" in capsys.readouterr().out
    assert {frame // 100 * 100 for frames in trained_frames for frame in frames} == first_frames
    network = CTP.load(PAPER_WEIGHTS)
    assert network.skeleton == PANOPTIC15 and network.rig is None and network.on_floor

    use_analytic_layers()
    evaluate = ["--labels=data", f"--weights={PAPER_WEIGHTS}"]
    metrics = run_evaluate(*evaluate, *([] if split else [f"--takes={test_sequence}"]))
    printed = capsys.readouterr().out
    assert f"CMU Panoptic ({test_sequence}" in printed and f"split             {title}" in printed
    assert f"cameras {', '.join(panoptic.VIEWS)}" in printed and metrics["mpjpe"] < 50
    assert main(["evaluate", *evaluate, f"--split={'voxelpose' if split else 'ctp'}"]) != 0
    assert "includes test sequences" in capsys.readouterr().err


def test_training_on_a_panoptic_test_sequence_fails(capsys):
    write_panoptic_sequence("160422_ultimatum1", 0, radius=4)
    assert main(["train", *SHIPPED, "--labels=data/160422_ultimatum1", "--split=ctp"]) != 0
    assert "CTP's split trains on 160226_haggling1" in capsys.readouterr().err


def test_evaluate_runs_ctp_on_a_single_person_dataset(use_analytic_layers):
    fixtures.write_human36m(Path(), frames=2)
    network = PaperCTP(**TINY, space_size=(2, 2, 2), skeleton="h36m")
    network.save("paper.safetensors")
    use_analytic_layers()
    metrics = run_evaluate("--labels=.", "--takes=S9/Walking", "--weights=paper.safetensors")
    assert metrics["mpjpe"] < 50


def test_paper_network_finds_people_for_the_shipped_gcn(use_analytic_layers):
    PaperCTP(**TINY, space_size=(4, 4, 2)).save("paper.safetensors")
    use_analytic_layers()
    pipeline = Pipeline(PEOPLE.cameras, model="ctp+gcn", weights=["paper.safetensors"])
    poses = pipeline(PEOPLE.keypoints[0]).poses
    assert len(poses) == 2 and compute_errors(poses[None], PEOPLE.poses[:1]).max() < 0.015


def test_real_panoptic_sequence_trains(data_dir, capsys):
    assert main(["train", *SHIPPED, f"--labels={data_dir / 'panoptic'}"]) == 0
    assert "5 cameras, unit cm, up -y, floor at 0.00 m" in capsys.readouterr().out
    network = CTP.load("run/ctp.safetensors")
    assert (network.skeleton, network.rig.names) == (PANOPTIC15, panoptic.VIEWS)
