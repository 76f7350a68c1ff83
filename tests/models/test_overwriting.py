"""No command replaces an input, or a file that it was not told to write."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from pose_kernels.geometry.skeleton import BODY_25, COCO17, convert_keypoints
from pose_kernels.io import PoseTracks, write_poses
from pose_kernels.models.cli import demo_figure, fit_prior, main
from pose_kernels.models.rig import figure
from tests.io.recordings import make_ring_cameras, simulate_recording
from tests.io.writers import write_calibration, write_keypoints

RECORDING = simulate_recording(make_ring_cameras(3), frame_count=3)
NAMES = ["a", "b", "c"]
INPUTS = ["--calibration=calibration.toml", "--keypoints=take", "--units=m", "--up=z"]
PREDICT = ["predict", *INPUTS, "--model=triangulate", "--fps=30"]


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_calibration(Path(), "anipose", NAMES, RECORDING.cameras)
    Path("take").mkdir()
    for view, name in enumerate(NAMES):
        np.savez(f"take/{name}.npz", keypoints=RECORDING.keypoints[:, view])
    ids, names = np.tile(np.arange(3), (3, 1)), np.array(COCO17.joint_names)
    poses = RECORDING.poses.numpy()
    write_poses("poses.npz", PoseTracks(poses, np.ones((3, 3, 17)), ids, np.arange(3), names))


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(capsys, command, message):
    files = read_files()
    assert main(command) == 1
    assert message in capsys.readouterr().err
    assert read_files() == files


@pytest.mark.parametrize("output", ["take/a.npz", "take/c.npz", "link.npz", "link.trc", "hard.npz"])
def test_predict_keeps_used_and_unused_keypoints(capsys, output):
    for link in ("link.npz", "link.trc"):
        Path(link).symlink_to("take/c.npz")
    Path("hard.npz").hardlink_to("take/c.npz")
    assert_refused(capsys, [*PREDICT, "--views=a,b", f"--out={output}"], "input directory take")


def test_predict_keeps_the_target_of_a_link_in_the_input_directory(capsys):
    Path("take/c.npz").rename("raw.npz")
    Path("take/c.npz").symlink_to("../raw.npz")
    assert_refused(capsys, [*PREDICT, "--out=raw.npz"], "input directory take")


@pytest.mark.parametrize("output", ["take/poses.npz", "take/poses.csv", "take/poses.trc"])
def test_predict_replaces_its_output_in_the_input_directory(output):
    assert main([*PREDICT, f"--out={output}"]) == main([*PREDICT, f"--out={output}"]) == 0


@pytest.mark.parametrize(
    ("command", "target", "output"),
    [
        (PREDICT, "calibration.toml", "out.csv"),
        ([*PREDICT, "--weights=poses.npz"], "poses.npz", "out.npz"),
        (["check", *INPUTS], "calibration.toml", "out.png"),
        (["view", "poses.npz"], "poses.npz", "out.html"),
        (["evaluate", "--labels=poses.npz", "--poses=poses.npz"], "poses.npz", "out.json"),
    ],
)
def test_output_that_links_to_an_input_is_refused(capsys, command, target, output):
    Path(output).symlink_to(target)
    assert_refused(capsys, [*command, f"--out={output}"], f"it is the input {target}")


def test_evaluate_keeps_the_files_of_its_dataset(capsys):
    Path("take/calibration.json").write_text("{}")
    command = ["evaluate", "--labels=take", "--poses=poses.npz", "--out=take/calibration.json"]
    assert_refused(capsys, command, "input directory take")
    command = ["evaluate", "--labels=poses.npz", "--poses=.", "--out=metrics.json"]
    assert main(command) == main(command) == 0


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["check", *INPUTS], "rig.png"),
        (["view", "poses.npz"], "poses.html"),
        (["demo"], "demo.png"),
    ],
)
def test_default_output_skips_an_unrelated_file_and_replaces_its_own(monkeypatch, command, name):
    monkeypatch.setattr(figure, "draw_rig", lambda *_: Figure((1, 1)))
    monkeypatch.setattr(demo_figure, "draw_demo", lambda *_: Figure((1, 1)))
    Path(name).write_text("unrelated")
    files = read_files()
    assert main(command) == main(command) == 0
    assert read_files().items() > files.items()
    assert read_files().keys() - files.keys() == {Path(name.replace(".", "-2."))}


def test_demo_accepts_an_upper_case_suffix(monkeypatch):
    monkeypatch.setattr(demo_figure, "draw_demo", lambda *_: Figure((1, 1)))
    assert main(["demo", "--out=A.PNG"]) == 0
    assert Path("A.PNG").read_bytes().startswith(b"\x89PNG")


def test_predict_neither_loses_nor_mixes_track_files(capsys):
    command = [*PREDICT, "--out=w.trc"]
    Path("w_P1.trc").write_text("unrelated")
    assert_refused(capsys, command, "w_P1.trc: cannot write w.trc beside it")
    Path("w_P1.trc").unlink()
    assert main(command) == main(command) == 0
    second_track = Path("w_P1.trc").read_bytes()
    Path("w_P1.trc").write_bytes(second_track.replace(b"Nose", b"Tip"))
    assert_refused(capsys, command, "w_P1.trc: cannot write w.trc beside it")
    Path("w_P1.trc").write_bytes(second_track)
    assert main([*command, "--person=0"]) == 0
    assert "*.bak: w_P1.trc, w_P2.trc" in capsys.readouterr().out
    assert list(Path().glob("*.trc")) == [Path("w.trc")]
    assert Path("w_P1.trc.bak").read_bytes() == second_track


@pytest.mark.parametrize("options", [[], ["--all-joints"]])
def test_body_25_has_the_marker_chip(options):
    points = convert_keypoints(RECORDING.keypoints, COCO17, BODY_25)
    write_keypoints(Path(), "npz", NAMES, points, BODY_25)
    assert main([*PREDICT, "--keypoints=keypoints.npz", "--out=w.trc", *options]) == 0
    markers = Path("w.trc").read_text().splitlines()[3].split()
    assert "CHip" in markers and "Hip" not in markers


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [([], 2, "required"), (["absent", "p.npz"], 1, "no npz"), (["take", "take/a.npz"], 1, "input")],
)
def test_prior_command_reports_invalid_arguments(capsys, arguments, status, message):
    with pytest.raises(SystemExit, match=str(status)):
        fit_prior.main(arguments)
    assert message in capsys.readouterr().err
