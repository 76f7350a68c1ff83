import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import torch

import pose_kernels as pk
from pose_kernels.geometry.skeleton import BODY_25, BODY_25B, COCO17, convert_keypoints
from pose_kernels.io import read_poses
from pose_kernels.models import RayGCN
from pose_kernels.models.cli import main
from pose_kernels.models.cli.flags import insert_flags
from tests.io.recordings import make_ring_cameras, simulate_recording
from tests.io.writers import write_calibration, write_keypoints
from tests.models.rig.simulation import RigRecording

RECORDING = simulate_recording(make_ring_cameras(3), frame_count=3)
RIG_RECORDING = RigRecording.from_arrays(RECORDING.cameras, RECORDING.keypoints).transform_world(
    1000
)
NAMES = ["0", "1", "2"]
INPUTS = ["--calibration", "rig.json", "--keypoints", "pose"]
PREDICT = ["predict", *INPUTS, "--out", "out.npz"]


def write_rig(name, cameras):
    write_calibration(Path("rigs"), "voxelpose", NAMES[: cameras.num_views], cameras).rename(name)


def write_openpose(keypoints, skeleton=BODY_25):
    points = convert_keypoints(keypoints, COCO17, skeleton)
    write_keypoints(Path("pose"), "openpose", NAMES, points, skeleton)


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rig("rig.json", RIG_RECORDING.cameras)
    write_openpose(RECORDING.keypoints)


@pytest.mark.parametrize(
    ("skeleton", "options"),
    [(BODY_25, "--image-size 1024x768"), (BODY_25B, "--views 2,0 --units mm --up z --smooth")],
)
def test_predict_writes_tracked_coco_poses(capsys, skeleton, options):
    write_openpose(RECORDING.keypoints, skeleton)
    assert main([*PREDICT, *options.split()]) == 0
    printed = capsys.readouterr().out
    assert (
        f"3 frames of {skeleton.name};" in printed and "unit mm, up z, floor at 0.00 m" in printed
    )
    tracks = read_poses("out.npz")
    assert tracks.frames.tolist() == [0, 1, 2]
    assert tuple(tracks.joint_names) == COCO17.joint_names
    assert tracks.track_id.tolist() == [[0, 1, 2]] * 3
    errors = np.linalg.norm(tracks.poses[:, :, None] - RECORDING.poses.numpy()[:, None], axis=-1)
    assert errors.mean(-1).max(0).min(0).max() < 0.03
    views = list(map(NAMES.index, tracks.camera_names))
    assert (tracks.views == len(views)).all() and tracks.residual.mean() < 0.02
    torch.testing.assert_close(tracks.cameras.t.float(), RECORDING.cameras.t[views])


def test_predict_writes_one_persons_trc_with_all_joints():
    assert main([*PREDICT, "--out", "one.trc", "--fps", "50", "--person", "1", "--all-joints"]) == 0
    assert [file.name for file in Path().glob("*.trc")] == ["one.trc"]
    assert "LBigToe" in Path("one.trc").read_text()


def test_predict_accepts_a_recording_without_detections():
    write_openpose(0 * RECORDING.keypoints)
    assert main([*PREDICT, "--smooth"]) == 0
    assert read_poses("out.npz").poses.shape == (3, 0, 17, 3)


def test_predict_uses_the_given_weights():
    RayGCN(widths=(8, 8, 8)).save("custom.safetensors")
    poses = []
    for options in ([], ["--weights", "custom.safetensors"]):
        assert main([*PREDICT, "--model", "hourglass-gcn", *options]) == 0
        poses.append(read_poses("out.npz").poses)
    assert 1e-3 < abs(poses[0] - poses[1]).max() < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--image-size 320x240", "keypoints lie outside an image of 320x240"),
        ("--views 1", "two cameras are needed"),
        ("--views 0,7", "no camera '7'"),
        ("--calibration absent.json", "absent.json: No such file"),
        ("--calibration one.json", "one.json: two cameras are needed"),
        ("--calibration center.json", "center.json: the translation of camera '1' is"),
        ("--image-size 320x240", "check the resolution, or pass --image-size"),
        ("--units m", "rig.json: with this --units the people would be"),
        ("--out absent/out.npz", "out.npz: cannot write"),
        ("--device gpu", "device must be cpu, cuda or cuda:INDEX, got 'gpu'"),
        ("--device cuda:99", "device cuda:99 is not available"),
        ("--out rig.json", "rig.json: the output's name must end in .npz"),
        ("--out out.trc", "out.trc: a TRC file needs the frame rate: pass --fps"),
        (
            "--keypoints keypoints.npz --out keypoints.npz",
            "cannot write: it is the input keypoints.npz",
        ),
        ("--person 9 --model triangulate", "--person 9: no such track"),
        ("--weights rig.json", "rig.json: not a pose_kernels weights file"),
        ("--weights custom.safetensors --model ctp", "which --model ctp does not use"),
    ],
)
def test_invalid_input_prints_one_line_and_preserves_the_output(capsys, options, message):
    write_rig("one.json", RIG_RECORDING.cameras.select([0]))
    write_rig("center.json", RIG_RECORDING.inject_fault("center", [1]).cameras)
    write_keypoints(Path(), "npz", NAMES, RECORDING.keypoints, COCO17)
    RayGCN(widths=(8, 8, 8)).save("custom.safetensors")
    Path("out.npz").write_bytes(b"previous")
    assert main([*PREDICT, *options.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert Path("out.npz").read_bytes() == b"previous"


def test_check_prints_camera_errors_and_writes_a_figure(capsys):
    assert main(["check", *INPUTS]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if " px " in line]
    assert [row[:4] for row in rows] == [[name, "9", "of", "9"] for name in NAMES]
    assert all(0.3 < float(row[4]) < 1.5 for row in rows)
    assert matplotlib.image.imread("rig.png")[..., :3].std() > 0.05


def test_fault_fails_check_and_predict_unless_forced(capsys):
    write_rig("rig.json", RIG_RECORDING.inject_fault("inverted", [2]).cameras)
    assert main(["check", *INPUTS, "--out", "bad.png"]) == main(PREDICT) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert first == second and "camera '2' are inverted" in first
    assert Path("bad.png").exists() and not Path("out.npz").exists()
    assert main([*PREDICT, "--force", "--model", "triangulate"]) == 0
    assert read_poses("out.npz").poses.shape == (3, 3, 17, 3)


def test_warning_names_the_flag(capsys):
    assert main([*PREDICT, "--model", "triangulate", "--up", "y"]) == 0
    assert "Warning: --up is y, but the estimated vertical is z" in capsys.readouterr().out


def test_only_parameters_of_the_command_become_flags():
    message = insert_flags(
        "`model='ctp+gcn'`, `image_size`, `unit`, `other`", Namespace(model=1, image_size=1)
    )
    assert message == "--model ctp+gcn, --image-size, --units, `other`"


def test_info_lists_every_backend(capsys):
    assert main(["info"]) == 0
    lines = capsys.readouterr().out.splitlines()[1:]
    for line, backend in zip(lines, pk.backend_report(), strict=True):
        assert line.startswith(backend.name) and line.endswith(backend.detail)


def test_demo_runs_without_the_training_extra():
    script = (
        "import sys; sys.modules['lightning'] = None;"
        "from pose_kernels.models.cli import main; sys.exit(main(['demo']))"
    )
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    assert output.count(b"3 people found") == 2
    assert matplotlib.image.imread("demo.png")[..., :3].std() > 0.05
