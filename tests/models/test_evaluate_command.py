import json
import pickle

import numpy as np
import pytest
import torch

from pose_kernels.geometry.skeleton import COCO17, HUMAN36M, MPII16, SHELF14, Skeleton
from pose_kernels.io import read_poses
from pose_kernels.models import HourglassGCN
from pose_kernels.models.cli import main
from pose_kernels.models.datasets import read_human36m, read_shelf
from pose_kernels.models.evaluation import mpjpe, score_pcp, to_campus_joints, to_shelf_joints
from pose_kernels.models.evaluation.predictions import read_predictions
from tests.models import dataset_fixtures
from tests.models.dataset_fixtures import make_poses, write_tracks


@pytest.fixture
def evaluate(tmp_path):
    """Run the command, and return the metrics that it saved."""

    def run(labels, *options):
        out = tmp_path / "figures.json"
        assert main(list(map(str, ["evaluate", "--labels", labels, "--out", out, *options]))) == 0
        return json.loads(out.read_text())

    return run


@pytest.fixture
def get_error_line(capsys):
    def run(labels, *options):
        assert main(list(map(str, ["evaluate", "--labels", labels, *options]))) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture(scope="module")
def human36m(tmp_path_factory):
    return dataset_fixtures.write_human36m(tmp_path_factory.mktemp("human36m"))


def test_campus_score_of_a_published_tracker_is_reproduced(data_dir, tmp_path, evaluate):
    with np.load(data_dir / "campus/poses.npz") as file:
        dataset_fixtures.write_actors(tmp_path, file["truth"])
        poses = write_tracks(
            tmp_path / "tracker.npz", file["tracker"], COCO17.joint_names, file["test_frames"]
        )
    metrics = evaluate(tmp_path, "--poses", poses)
    assert (metrics["dataset"], metrics["frames"]) == ("campus", 222)
    np.testing.assert_allclose(metrics["pcp_by_actor"], [96.12, 94.13, 98.48], atol=0.01)


def test_predict_meets_the_accuracy_target_on_shelf(data_dir, tmp_path, capsys, get_error_line):
    shelf, out = data_dir / "shelf", tmp_path / "shelf.npz"
    inputs = ["--calibration", shelf / "calibration_shelf.json", "--image-size", "1032x776"]
    inputs += ["--keypoints", shelf / "openpose_body25"]
    assert main(["predict", *map(str, inputs), "--out", str(out)]) == 0
    assert (read_poses(out).track_id >= 0).any(1).tolist() == [True] * 301
    (result,) = read_predictions(out, read_shelf(shelf), frame_offset=300)
    score = score_pcp(to_shelf_joints(result.poses, result.skeleton), result.take.poses)
    assert score.mean_pcp >= 96.5 and score.limb_error < 0.05
    assert 2.9 <= score.people_per_frame <= 3.4

    evaluate = ["evaluate", "--poses", str(out), "--labels", str(shelf / "actorsGT.mat")]
    assert main([*evaluate, "--frame-offset", "300"]) == 0
    assert f"{score.mean_pcp:.1f} (mean of the first three" in capsys.readouterr().out
    line = get_error_line(shelf, "--poses", out)
    assert "lacks 300 of Shelf's test frames" in line and "--frame-offset 300" in line
    assert line.endswith("select --frames")


def test_voxelpose_directory_runs_through_predict_and_evaluate(tmp_path, evaluate):
    people = make_poses(COCO17.joint_names, 20)[:, None] + [
        [[0, -1, 0]],
        [[-1, 0.5, 0]],
        [[1, 1, 0]],
    ]
    truth = np.full((800, 3, 14, 3), np.nan)
    truth[350:370] = to_campus_joints(people, COCO17)
    dataset_fixtures.write_actors(tmp_path, truth)
    cameras = dataset_fixtures.make_rig(3, distance=6)
    lens = {"fx": 1145, "fy": 1143, "cx": 512, "cy": 505, "k": [[0]] * 3, "p": [[0]] * 2}
    calibration = {
        str(view): {"R": R.tolist(), "T": (1000 * center[:, None]).tolist(), **lens}
        for view, (R, center) in enumerate(zip(cameras.R, cameras.centers, strict=True))
    }
    (tmp_path / "calibration_campus.json").write_text(json.dumps(calibration))
    pixels = cameras.project(torch.from_numpy(people))[0].numpy()
    detections = {
        f"{view}_{350 + row}": [{"pred": np.c_[person[view], np.full(17, 0.9)]} for person in frame]
        for row, frame in enumerate(pixels)
        for view in range(3)
    }
    (tmp_path / "pred_campus.pkl").write_bytes(pickle.dumps(detections, 3))

    options = ["--calibration", tmp_path / "calibration_campus.json", "--image-size", "1000x1000"]
    options += ["--keypoints", tmp_path / "pred_campus.pkl", "--out", tmp_path / "campus.npz"]
    assert main(["predict", *map(str, options), "--model", "triangulate"]) == 0
    metrics = evaluate(tmp_path, "--poses", tmp_path / "campus.npz", "--frames", "350-369")
    assert (metrics["pcp"], metrics["found"], metrics["people"]) == (100, 60, 3)
    assert metrics["mpjpe"] < 2


def test_panoptic_ranks_all_sequences_together(tmp_path, evaluate, get_error_line):
    truth = np.pad(
        make_poses(dataset_fixtures.PANOPTIC_19, 13), [(0, 0), (0, 0), (0, 1)], constant_values=1
    )
    person = make_poses(COCO17.joint_names, 13)[:, None]
    for name in ("a", "b"):
        dataset_fixtures.write_panoptic(tmp_path / name, truth[:, None])
    write_tracks(tmp_path / "out/a.npz", np.add(person, [0, 0.04, 0]), COCO17.joint_names, 100, 0.9)
    with_false_positive = np.concatenate([person + 2, person], 1)
    write_tracks(
        tmp_path / "out/b.npz", with_false_positive, COCO17.joint_names, 100, np.array([0.1, 0.5])
    )
    metrics = evaluate(tmp_path, "--poses", tmp_path / "out", "--takes", "a,b")
    assert (metrics["frames"], metrics["people"]) == (4, 1.5)
    assert (metrics["ap"]["25"], metrics["ap"]["50"]) == (25, 100)
    assert metrics["mpjpe"] == pytest.approx(20, abs=0.01)
    assert "no take '160906_pizza1', only a, b" in get_error_line(
        tmp_path, "--poses", tmp_path / "out"
    )
    line = get_error_line(tmp_path, "--poses", tmp_path / "out/a.npz", "--takes", "a,b")
    assert "2 takes" in line and line.endswith("with --takes")


def test_human36m_mpjpe_is_root_relative_and_averaged_over_actions(human36m, tmp_path, evaluate):
    for take in read_human36m(human36m):
        poses = take.poses + 3
        poses[:, :, 16, 0] += 0.17 if "Photo" in take.name else 0.34
        write_tracks(tmp_path / "out" / f"{take.name}.npz", poses, HUMAN36M.joint_names)
    metrics = evaluate(human36m, "--poses", tmp_path / "out")
    assert metrics["mpjpe_by_action"] == pytest.approx({"Photo": 10, "Walking": 20}, abs=0.01)
    assert [metrics["mpjpe"], metrics["mpjpe_of_frames"]] == pytest.approx([15, 18], abs=0.01)
    assert metrics["pck"] == pytest.approx(100 * 16 / 17)


def test_models_run_on_human36m(human36m, evaluate, capsys):
    metrics = evaluate(human36m, "--model", "triangulate", "--step", 2)
    assert metrics["mpjpe"] < 1 and metrics["frames"] == 16 and "left_out" not in metrics
    assert "not detections" in capsys.readouterr().out
    metrics = evaluate(human36m, "--model", "hourglass-gcn", "--views", "54138969,55011271")
    assert metrics["mpjpe"] < 30
    assert metrics["left_out"] == "spine, thorax, upper_neck, head_top"


@pytest.mark.parametrize("views", [1, 4])
def test_paper_gcn_is_scored_in_every_view(human36m, tmp_path, evaluate, views):
    network = HourglassGCN(views=views, widths=(8, 8, 8)).eval()
    network.save(tmp_path / "paper.safetensors")
    options = ["--weights", tmp_path / "paper.safetensors", "--takes", "S9/Photo"]
    (take,) = read_human36m(human36m, ["S9/Photo"])
    seen = take.select_views(take.views[:views])
    lifted = network.lift(torch.from_numpy(seen.keypoints[..., :2]), seen.cameras).detach()
    error = 1000 * mpjpe(lifted, seen.cameras.to_camera(torch.from_numpy(seen.poses[:, 0])), root=0)
    assert evaluate(human36m, *options)["mpjpe"] == pytest.approx(error, rel=1e-4)


def test_3dhp_counts_fourteen_joints_in_pck(tmp_path, evaluate, get_error_line):
    dataset_fixtures.write_3dhp_test(tmp_path / "TS1", [0, 1, 1, 1, 1])
    dataset_fixtures.write_3dhp_studio(tmp_path / "S8/Seq1")
    poses = make_poses(HUMAN36M.joint_names, 5)[:, None]
    poses[:, :, HUMAN36M.get_indices(["spine", "left_wrist"]), 1] += 0.17
    poses[4] = np.nan
    file = write_tracks(tmp_path / "TS1.npz", poses, HUMAN36M.joint_names)
    metrics = evaluate(tmp_path, "--poses", file)
    assert metrics["pck"] == pytest.approx(75 * 13 / 14)
    assert (metrics["mpjpe"], metrics["missing_joints"]) == (pytest.approx(20, abs=0.01), 17)

    assert "--takes S8" in get_error_line(tmp_path, "--model", "triangulate")
    options = ["--takes", "S8", "--views", "0,2,7,8", "--model"]
    assert evaluate(tmp_path, *options, "triangulate")["mpjpe"] < 1
    assert evaluate(tmp_path, *options, "hourglass-gcn")["mpjpe"] < 25


def test_pose_file_as_ground_truth(tmp_path, evaluate, get_error_line):
    people = make_poses(COCO17.joint_names, 4)[:, None] + [[[0, 0, 0]], [[2, 0, 0]]]
    truth = write_tracks(tmp_path / "truth.npz", people, COCO17.joint_names)
    one = write_tracks(tmp_path / "one.npz", people[:, 1:] + [0, 0.03, 0], COCO17.joint_names)
    metrics = evaluate(truth, "--poses", one)
    assert [metrics[key] for key in ("mpjpe", "p_mpjpe")] == pytest.approx([30, 0], abs=0.01)
    assert [metrics["pck"], metrics["pcp"], metrics["ap"]["50"]] == [50, 50, 50]

    empty = write_tracks(tmp_path / "nobody.npz", people[:, :0], COCO17.joint_names)
    metrics = evaluate(truth, "--poses", empty)
    assert (metrics["mpjpe"], metrics["pck"]) == (None, 0)
    mouse = write_tracks(tmp_path / "mouse.npz", people[:, :, :2], ["snout", "tail {0}"])
    assert evaluate(mouse, "--poses", mouse)["pck"] == 100
    assert "mouse.npz: not poses with the joints" in get_error_line(truth, "--poses", mouse)


def test_invalid_inputs_report_their_cause(human36m, tmp_path, get_error_line):
    labels = dataset_fixtures.write_actors(tmp_path, np.ones((601, 4, 14, 3)))
    limbs = write_tracks(tmp_path / "a.npz", np.ones((601, 1, 12, 3)), SHELF14.joint_names[:12])
    assert "has no upper_neck, head_top" in get_error_line(labels, "--poses", limbs)
    assert "need --calibration" in get_error_line(labels, "--model", "triangulate")
    assert "no frame to score" in get_error_line(labels, "--poses", limbs, "--frames", "900-950")
    assert "before 750" in get_error_line(labels, "--poses", limbs, "--dataset", "campus")
    assert "must end in .json" in get_error_line(labels, "--poses", limbs, "--out", limbs)
    assert "No such file" in get_error_line(tmp_path / "absent", "--poses", limbs)
    (tmp_path / "empty").mkdir()
    assert "no labels found: expected actorsGT.mat" in get_error_line(
        tmp_path / "empty", "--poses", limbs
    )
    assert "no camera '1'" in get_error_line(human36m, "--model", "triangulate", "--views", "1,2")
    assert "two cameras" in get_error_line(
        human36m, "--model", "triangulate", "--views", "54138969"
    )
    assert "S9/Photo.npz: No such file" in get_error_line(human36m, "--poses", tmp_path)


@pytest.mark.parametrize(
    ("middle_joints", "unscored"),
    [(("thorax", "upper_neck"), "spine"), (("spine", "thorax"), "upper_neck")],
)
def test_both_stacked_hourglass_layouts_are_identified(tmp_path, evaluate, middle_joints, unscored):
    names = (*MPII16.joint_names[:7], *middle_joints, *MPII16.joint_names[9:])
    dataset_fixtures.write_human36m(tmp_path, 2, Skeleton("detector", names))
    metrics = evaluate(tmp_path, "--model", "triangulate")
    assert metrics["mpjpe"] < 0.3 and metrics["left_out"] == unscored


@pytest.mark.parametrize("scale", [0.1, 0.001, 10])
def test_thresholds_scale_with_the_body_size(tmp_path, evaluate, scale):
    rng, names = np.random.default_rng(0), [f"marker_{joint}" for joint in range(8)]
    corners = np.array(np.meshgrid(*[[-1, 1]] * 3)).reshape(3, 8).T / 12**0.5  # of radius 0.5 m
    truth = np.tile(corners, (20, 1, 1, 1))
    poses = truth + rng.normal(0, 0.06, truth.shape)
    poses[0] += 0.4
    adult, scaled = (
        evaluate(
            write_tracks(tmp_path / "truth.npz", factor * truth, names, dtype="f8"),
            "--poses",
            write_tracks(tmp_path / "poses.npz", factor * poses, names, dtype="f8"),
        )
        for factor in (1, scale)
    )
    assert (adult["body_size"], scaled["body_size"]) == (1, scale) and 50 < adult["pck"] < 95
    assert (scaled["pck"], scaled["auc"]) == (adult["pck"], adult["auc"])
    assert scaled["mpjpe"] == pytest.approx(scale * adult["mpjpe"])
    assert [*scaled["ap"].values()] == [*adult["ap"].values()]
    assert scaled["thresholds"]["pck"] == pytest.approx(150 * scale)


def test_thresholds_can_be_given_and_children_keep_the_defaults(tmp_path, evaluate, capsys):
    child = 0.6 * make_poses(COCO17.joint_names, 2)[:, None]
    truth = write_tracks(tmp_path / "truth.npz", child, COCO17.joint_names)
    poses = write_tracks(tmp_path / "poses.npz", np.add(child, [0.03, 0, 0]), COCO17.joint_names)
    assert evaluate(truth, "--poses", poses)["thresholds"]["pck"] == 150
    assert evaluate(truth, "--poses", poses, "--body-size=0.1")["pck"] == 0
    options = "--pck-threshold=20", "--ap-thresholds=40,12.5", "--match-distance=25"
    metrics = evaluate(truth, "--poses", poses, *options)
    assert (metrics["pck"], metrics["ap"], metrics["mpjpe"]) == (0, {"12.5": 0, "40": 100}, None)
    assert "0.0 within 20 mm" in capsys.readouterr().out
