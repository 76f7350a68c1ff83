import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence
from scipy.spatial.transform import Rotation

from pose_kernels.geometry.skeleton import SKELETONS
from pose_kernels.io import read_poses
from pose_kernels.models.cli import main, view
from pose_kernels.view import Viewpoint
from pose_kernels.view.style import COLORS, TRACK_COLORS
from tests.io.writers import write_calibration
from tests.models.dataset_fixtures import make_rig, write_tracks
from tests.view.rendering import JOINTS, find_pixels, make_two_people, render_images

SMALL_SIZE = ["--size", "480x270"]


def test_each_track_has_its_color_and_position(tmp_path):
    file = write_tracks(tmp_path / "a.npz", make_two_people(), JOINTS)
    (image,) = render_images(file, tmp_path / "a.PNG", *SMALL_SIZE, "--azimuth", "0")
    assert image.shape == (270, 480, 3)
    first, second, third = (find_pixels(image, color) for color in TRACK_COLORS[:3])
    # Seen from +x with z up, +y is to the right.
    assert first[:, 0].max() < 240 < second[:, 0].min()
    assert np.ptp(first[:, 1]) > 150 and not len(third)


@pytest.mark.parametrize("up", ["stored", "estimated", "given"])
def test_image_is_invariant_to_the_vertical_and_floor(tmp_path, up):
    cameras, rotation, shift = (
        make_rig(4),
        np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]),
        [3, -2, 5],
    )
    R = cameras.R.numpy() @ rotation.T
    rotated = cameras.replace(R=R, t=cameras.t.numpy() - R @ shift)
    stored = {"up": np.array([0, -1, 0]), "floor": 2.0} if up == "stored" else {}
    z_up = write_tracks(tmp_path / "a.npz", make_two_people(), JOINTS, cameras=cameras)
    y_down = write_tracks(
        tmp_path / "b.npz",
        make_two_people() @ rotation.T + shift,
        JOINTS,
        cameras=rotated,
        **stored,
    )
    options = [*SMALL_SIZE, "--title", "", "--azimuth", "30"]
    (expected,) = render_images(z_up, tmp_path / "a.png", *options)
    (image,) = render_images(
        y_down, tmp_path / "b.png", *options, *["--up", "-y"] * (up == "given")
    )
    for color in TRACK_COLORS[:2]:
        actual_pixels, expected_pixels = find_pixels(image, color), find_pixels(expected, color)
        np.testing.assert_allclose(actual_pixels.mean(0), expected_pixels.mean(0), atol=3)


@given(st.integers(0, 2**32), st.sampled_from([0.05, 1, 3]), st.floats(0.5, 2))
def test_people_and_cameras_are_visible_in_any_world(tmp_path, seed, scale, aspect):
    rng, cameras = np.random.default_rng(seed), make_rig(3)
    rotation, shift = Rotation.random(random_state=rng).as_matrix(), 20 * rng.normal(size=3)
    R = cameras.R.numpy() @ rotation.T
    cameras = cameras.replace(R=R, t=scale * cameras.t.numpy() - R @ shift)
    poses = scale * make_two_people() @ rotation.T + shift
    file = write_tracks(tmp_path / "a.npz", poses, JOINTS, cameras=cameras, up=rotation[:, 2])
    scene = view.make_scene(read_poses(file))
    heights = scene.poses[:, :, :17, 2] / scale
    np.testing.assert_allclose(heights, make_two_people()[..., 2], atol=0.14)
    viewpoint = Viewpoint.from_scene(scene, aspect)
    points = viewpoint.project(np.concatenate([scene.poses.reshape(-1, 3), scene.frustums[:, 0]]))
    assert (np.abs(points[:, :2] - viewpoint.window_center) < viewpoint.window_size / 2).all()


@pytest.mark.parametrize("joints", [SKELETONS["Human3.6M"].joint_names, ("snout", "$tail^$")])
def test_any_skeleton_of_a_version_1_file_is_drawn(tmp_path, joints):
    poses = make_two_people(2, joints) + np.arange(len(joints))[:, None] / 500
    arrays = {"confidence": np.ones(poses.shape[:3]), "track_id": [[0, 13]] * 2, "frames": [4, 5]}
    np.savez(tmp_path / "a.npz", format_version=1, poses=poses, joint_names=joints, **arrays)
    (image,) = render_images(
        tmp_path / "a.npz", tmp_path / "a.png", *SMALL_SIZE, "--title", r"$\frac{$"
    )
    assert len(find_pixels(image, TRACK_COLORS[0])) and len(find_pixels(image, TRACK_COLORS[3]))


def test_cameras_come_from_the_file_or_a_calibration(tmp_path):
    cameras, names = make_rig(4), ["a", "b", "c", "d"]
    without_cameras = write_tracks(tmp_path / "without_cameras.npz", make_two_people(), JOINTS)
    with_cameras = write_tracks(
        tmp_path / "with_cameras.npz",
        make_two_people(),
        JOINTS,
        cameras=cameras,
        camera_names=names,
    )
    calibration = write_calibration(tmp_path, "anipose", names, cameras)
    out, options = tmp_path / "a.png", ["--size", "800x450", "--title", ""]
    (expected,) = render_images(with_cameras, out, *options)
    assert (
        np.abs(
            render_images(without_cameras, out, *options, "--calibration", calibration)[0]
            - 1.0 * expected
        ).mean()
        < 0.01
    )
    assert len(find_pixels(expected[:400], COLORS["camera"])) > 50
    assert not len(
        find_pixels(render_images(without_cameras, out, *options)[0][:400], COLORS["camera"])
    )


def test_outlier_joints_and_empty_files_are_drawn(tmp_path):
    poses = make_two_people(60)
    poses[30, 0, 9], poses[31, 1, 3] = 1e4, np.inf
    file = write_tracks(tmp_path / "a.npz", poses, JOINTS)
    images = render_images(file, tmp_path / "a.gif", *SMALL_SIZE, "--step", 10)
    assert np.ptp(find_pixels(images[0], TRACK_COLORS[0])[:, 1]) > 120
    for empty in (poses[:, :0], poses * np.nan):
        file = write_tracks(tmp_path / "a.npz", empty, JOINTS)
        (image,) = render_images(file, tmp_path / "a.png", *SMALL_SIZE)
        assert len(find_pixels(image, COLORS["tile"])) and not len(
            find_pixels(image, TRACK_COLORS[0])
        )
        assert main(["view", str(file)]) == 0


@pytest.mark.parametrize(
    ("fps", "options", "count", "seconds"),
    [(None, [], 12, 0.4), (120, [], 3, 0.1), (120, ["--fps", 10, "--frames", "5-10"], 6, 0.6)],
)
def test_gif_plays_in_real_time(tmp_path, fps, options, count, seconds):
    file = write_tracks(tmp_path / "a.npz", make_two_people(12), JOINTS, fps=fps)
    images = render_images(file, tmp_path / "a.gif", *SMALL_SIZE, "--azimuth", -90, *options)
    assert len(images) == count
    assert (np.diff([find_pixels(p, TRACK_COLORS[0])[:, 0].mean() for p in images]) > 0).all()
    with Image.open(tmp_path / "a.gif") as gif:
        assert (
            sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 1000 * seconds
        )


def test_long_recording_becomes_a_time_lapse_or_fails(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(view, "_MAX_GIF_PIXELS", 5 * 480 * 270)
    monkeypatch.setattr(view, "_MAX_PAGE_JOINTS", 1000)
    file = write_tracks(tmp_path / "a.npz", make_two_people(50), JOINTS)
    assert len(render_images(file, tmp_path / "a.gif", *SMALL_SIZE)) == 5
    assert main(["view", "--poses", str(file)]) == 1
    assert main(["view", "--poses", str(file), "--step", "2"]) == 0
    out, err = capsys.readouterr()
    assert "10 times as fast" in out and "pass --frames or --step" in err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("a.npz --out a.mp4", "a.mp4: the output's name must end in"),
        ("a.npz --out a.npz", "a.npz: the output's name must end in"),
        ("a.npz --out absent/a.png", "cannot write"),
        ("a.npz --out a.png --frames 50-60", "a.npz: no frame to draw, only 0 to 9"),
        ("truncated.npz --out a.png", "truncated.npz: not a"),
        ("nan.npz --out a.png", "the floor or a camera is not finite"),
        ("b.npz --out a.png", "b.npz: No such file"),
    ],
)
def test_invalid_input_prints_one_line_and_preserves_the_output(
    tmp_path, monkeypatch, capsys, options, cause
):
    monkeypatch.chdir(tmp_path)
    content = write_tracks(tmp_path / "a.npz", make_two_people(), JOINTS).read_bytes()
    with np.load(tmp_path / "a.npz") as arrays:
        np.savez(tmp_path / "nan.npz", **arrays, floor=np.nan)
    (tmp_path / "truncated.npz").write_bytes(content[:-40])
    (tmp_path / "a.png").write_text("previous")
    assert main(["view", *options.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and (tmp_path / "a.png").read_text() == "previous"


def test_fisheye_cameras_are_drawn_like_pinholes(tmp_path):
    scenes = []
    for cameras in (make_rig(3), make_rig(3).replace(fisheye=True)):
        file = write_tracks(tmp_path / "a.npz", make_two_people(), JOINTS, cameras=cameras)
        scenes.append(view.make_scene(read_poses(file)))
    np.testing.assert_allclose(scenes[1].frustums, scenes[0].frustums)


def test_survey_coordinates_are_drawn_and_scored_as_at_the_origin(tmp_path):
    poses, cameras = make_two_people().astype(float), make_rig(3).to(torch.float64)
    scenes, origin = [], np.array([4e5, 5e6, 300])
    for shift in (0 * origin, origin):
        moved = cameras.replace(t=cameras.t - cameras.R @ torch.from_numpy(shift))
        file = write_tracks(tmp_path / "a.npz", poses + shift, JOINTS, dtype=float, cameras=moved)
        scenes.append(view.make_scene(read_poses(file)._replace(floor=shift[2])))
    np.testing.assert_allclose(scenes[1].poses, scenes[0].poses, atol=1e-4)
    np.testing.assert_allclose(scenes[1].frustums, scenes[0].frustums, atol=1e-4)
    estimate = write_tracks(tmp_path / "b.npz", poses + origin + [0, 0.007, 0], JOINTS, dtype=float)
    output = tmp_path / "metrics.json"
    assert main(["evaluate", f"--labels={file}", f"--poses={estimate}", f"--out={output}"]) == 0
    assert json.loads(output.read_text())["mpjpe"] == pytest.approx(7, abs=1e-3)
