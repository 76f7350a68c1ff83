"""Other tools' calibration layouts, fisheye lenses, and files as editors save them."""

import json
import re

import cv2
import numpy as np
import pytest
import torch

from pose_kernels.io import InputError, read_calibration
from tests.io.recordings import make_ring_cameras
from tests.io.writers import write_calibration, write_storage

NAMES = ["a", "b", "c"]
DISTORTION = np.array([[-0.1, 0.02, 0.01, -0.02]])
RIG = make_ring_cameras(3, distortion=DISTORTION[0]).to(torch.float64)
RIG = RIG.replace(K=[[[800, 0, 500], [0, 820, 390], [0, 0, 1]]] * 3)
CAMERAS = {
    name: {"K": K, "D": DISTORTION, "R": R, "T": t[:, None]}
    for name, K, R, t in zip(NAMES, RIG.K.numpy(), RIG.R.numpy(), RIG.t.numpy(), strict=True)
}
POINTS = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (20, 3)))


def assert_reads_rig(path, format, views=(0, 1, 2)):
    calibration = read_calibration(path)
    assert calibration.format == format
    expected = RIG.select(views).project(POINTS)
    torch.testing.assert_close(calibration.cameras.project(POINTS), expected, atol=1e-3, rtol=0)
    return calibration


def project_with_fisheye(name):
    camera = CAMERAS[name]
    pose = cv2.Rodrigues(camera["R"])[0], camera["T"]
    return cv2.fisheye.projectPoints(POINTS.numpy()[None], *pose, camera["K"], DISTORTION)[0][0]


@pytest.mark.parametrize(("suffix", "syntax"), [("yml", "YAML"), ("xml", "XML"), ("json", "JSON")])
def test_every_storage_layout_is_read_in_every_syntax(tmp_path, suffix, syntax):
    flat = {f"{key}_{name}": x for name, camera in CAMERAS.items() for key, x in camera.items()}
    listed = [{"name": name, **camera} for name, camera in CAMERAS.items()]
    layouts = {"flat": flat, "nested": CAMERAS, "listed": {"cameras": listed}}
    paths = [write_storage(tmp_path / f"{key}.{suffix}", **x) for key, x in layouts.items()]
    for directory in ("files", "split", "pairs"):
        paths.append(tmp_path / directory)
        paths[-1].mkdir()
    for name, camera in CAMERAS.items():
        write_storage(tmp_path / f"files/{name}.{suffix}", **camera)
        for kind, keys in {"intr": "KD", "extr": "RT"}.items():
            part = {key: camera[key] for key in keys}
            write_storage(tmp_path / f"split/{kind}insic/{kind}_{name}.{suffix}", **part)
            write_storage(tmp_path / f"pairs/{name}_{kind}insics.{suffix}", **part)
    for path in paths:
        assert assert_reads_rig(path, f"OpenCV {syntax}").names == NAMES
    write_storage(tmp_path / f"split/intrinsic_zero/intr_a.{suffix}", D=0 * DISTORTION, K=np.eye(3))
    with pytest.raises(InputError, match=r"intrinsic_zero.* differ in"):
        read_calibration(tmp_path / "split")


def test_jarvis_has_transposed_matrices(tmp_path):
    for name, camera in CAMERAS.items():
        matrices = {"intrinsicMatrix": camera["K"].T.copy(), "R": camera["R"].T.copy()}
        path = tmp_path / f"{name}.yaml"
        write_storage(path, **matrices, distortionCoefficients=DISTORTION, T=camera["T"])
    assert assert_reads_rig(tmp_path, "JARVIS YAML").unit == "mm"


def test_caliscope_skips_ignored_and_uncalibrated_cameras(tmp_path):
    lines = ["[cameras.7]", "cam_id = 7", "size = [640, 480]"]
    for index, camera in enumerate(CAMERAS.values()):
        keys = {"matrix": "K", "distortions": "D", "rotation": "R", "translation": "T"}
        lines += [f"[cameras.{index}]", "rotation_count = 1", f"ignore = {json.dumps(index == 1)}"]
        lines += [f"{key} = {camera[field].squeeze().tolist()}" for key, field in keys.items()]
    (tmp_path / "camera_array.toml").write_text("\n".join(lines))
    for path in (tmp_path, tmp_path / "camera_array.toml"):
        assert assert_reads_rig(path, "Caliscope TOML", [0, 2]).names == ["0", "2"]


@pytest.mark.parametrize("angle", [90, 180, 270, -90])
def test_qualisys_view_rotation_turns_the_image_clockwise(tmp_path, angle):
    path = write_calibration(tmp_path, "qualisys", NAMES, RIG)
    text = re.sub(r' viewrotation="\d+"', "", path.read_text())
    path.write_text(text.replace("<camera ", f'<camera viewrotation="{angle}" ', 1))
    cameras = read_calibration(path).cameras
    width, height = RIG.image_size[0].int().tolist()
    # Each pixel of the rotated image holds the coordinates that it had.
    image = np.rot90(np.stack(np.meshgrid(range(width), range(height)), -1), -angle // 90)
    assert cameras.image_size.tolist() == [[*image.shape[1::-1]], *[[width, height]] * 2]
    u, v = cameras.project(POINTS)[0][0].numpy().T[..., None]
    restored = image[0, 0] + u * (image[0, 1] - image[0, 0]) + v * (image[1, 0] - image[0, 0])
    np.testing.assert_allclose(restored, RIG.project(POINTS)[0][0], atol=1e-3)


def test_fisheye_in_toml_applies_to_its_camera(tmp_path):
    path = write_calibration(tmp_path, "pose2sim", NAMES, RIG)
    path.write_text("fisheye = true".join(path.read_text().rsplit("fisheye = false", 1)))
    pixels = read_calibration(path).cameras.project(POINTS)[0]
    np.testing.assert_allclose(pixels[:2], RIG.project(POINTS)[0][:2], atol=1e-3)
    np.testing.assert_allclose(pixels[2], project_with_fisheye("c"), atol=1e-3)


@pytest.mark.parametrize("layout", ["nested", "flat"])
@pytest.mark.parametrize("expected", [[True, True, True], [False, True, False]])
@pytest.mark.parametrize(
    ("key", "value"),
    [("fisheye_model", 1), ("distortion_type", "equidistant"), ("model_type", "KANNALA_BRANDT")],
)
def test_fisheye_in_storage_applies_to_the_file_or_camera(tmp_path, layout, expected, key, value):
    entries = CAMERAS if all(expected) else CAMERAS | {"b": CAMERAS["b"] | {key: value}}
    if layout == "flat":
        entries = {f"{k}_{name}": x for name, camera in entries.items() for k, x in camera.items()}
    shared = {key: value} if all(expected) else {}
    cameras = read_calibration(write_storage(tmp_path / "rig.yml", **entries, **shared)).cameras
    assert cameras.fisheye.tolist() == expected
    np.testing.assert_allclose(cameras.project(POINTS)[0][1], project_with_fisheye("b"), atol=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fisheye": 1, "D": np.ones((1, 5))}, "4 distortion coefficients, got 5"),
        ({"fisheye": "maybe"}, "fisheye must be true or false"),
        ({"fisheye": ""}, "fisheye must be true or false"),
        ({"camera_model": "equirectangular"}, "equirectangular is not supported"),
        ({"k1": 0.1}, "k1 is not read"),
    ],
)
def test_lens_that_would_be_misread_raises(tmp_path, keys, message):
    camera = {key: CAMERAS["a"][key] for key in "KRT"}
    with pytest.raises(InputError, match=message):
        read_calibration(write_storage(tmp_path / "rig.yml", a=camera | keys))


def test_camera_names_are_composed_as_a_keyboard_types_them(tmp_path):
    path = write_calibration(tmp_path, "anipose", ["cafe\N{COMBINING ACUTE ACCENT}", "b", "c"], RIG)
    assert read_calibration(path).names[0] == "caf\xe9"


def test_yaml_aliases_and_merge_keys_are_expanded(tmp_path):
    K, D = (CAMERAS["a"][key].tolist() for key in "KD")
    lines = [f"lens: &lens {{D: {D}}}", f"matrix: &matrix {K}", "cameras:"]
    for name, camera in CAMERAS.items():
        pose = f"R: {camera['R'].tolist()}, T: {camera['T'].tolist()}"
        lines.append(f"  {name}: {{<<: *lens, K: *matrix, {pose}}}")
    (tmp_path / "rig.yml").write_text("\n".join(lines))
    assert_reads_rig(tmp_path / "rig.yml", "OpenCV YAML")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("rig.xml", '<Cameras><Camera DEVICEID="1"/></Cameras>', "Vicon's XCP.*Pose2Sim"),
        ("rig.yml", "camera_0: {camera_matrix: [1], camera_pose_matrix: [1]}", "MC-Calib.*invert"),
        ("rig.yaml", "cam1: {intrinsics: [1, 1, 1, 1], T_cn_cnm1: [1]}", "Kalibr"),
        ("cameras.txt", "# Camera list with one line of data per camera:\n1 PINHOLE", "COLMAP"),
        ("rig.mat", "MATLAB 5.0 MAT-file\0\0", "MATLAB.*cv2.FileStorage"),
        ("rig.qca", "\0\1", r"binary.*\.qca\.txt"),
    ],
)
def test_unread_format_is_named_with_a_conversion(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_calibration(tmp_path / name)


@pytest.mark.parametrize(
    ("format", "syntax"), [("anipose", "TOML"), ("opencv", "YAML"), ("panoptic", "JSON")]
)
def test_pasted_text_names_the_syntax_and_the_character(tmp_path, format, syntax):
    path = write_calibration(tmp_path, format, NAMES, RIG)
    text = path.read_text()
    for changed, message in [
        (f"Here it is:\n```{syntax}\n{text}\n```", f"{syntax} has a Markdown fence, ``` in line 2"),
        (text.replace(" ", "\xa0"), rf"{syntax} has the character U\+00A0 \(no-break space\)"),
        (text.replace("-0.1", "\N{MINUS SIGN}0.1"), rf"{syntax} has the character U\+2212"),
        (text.replace("dist", "\N{ZERO WIDTH SPACE}dist"), rf"{syntax} has the character U\+200B"),
    ]:
        path.write_text(changed, "utf-8")
        with pytest.raises(InputError, match=message):
            read_calibration(path)


@pytest.mark.parametrize(
    ("format", "name"), [("anipose", "Anipose TOML"), ("opencv", "OpenCV YAML")]
)
def test_blank_lines_and_comments_in_a_legacy_encoding_are_skipped(tmp_path, format, name):
    path = write_calibration(tmp_path, format, NAMES, RIG)
    path.write_text(" \n" * 80_000 + "# café\n" + path.read_text(), "cp1252")
    assert_reads_rig(path, name)


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
        "a: &a [*a]",
        "a." * 40_000 + "a = 1",
    ],
    ids=["nested aliases", "recursive alias", "dotted key"],
)
def test_small_file_that_expands_raises(tmp_path, text):
    (tmp_path / "rig.txt").write_text(text)
    with pytest.raises(InputError, match=r"over 100,000 values|over 64 parts"):
        read_calibration(tmp_path / "rig.txt")


@pytest.mark.parametrize(
    ("path", "format", "count"),
    [
        ("caliscope/camera_array.toml", "Caliscope TOML", 4),
        ("opencv_xml/multiviewx", "OpenCV XML", 6),
        ("freemocap_fisheye.toml", "Anipose TOML", 5),
    ],
)
def test_real_files_are_read(data_dir, path, format, count):
    calibration = read_calibration(data_dir / "formats" / path)
    assert (calibration.format, len(calibration.names)) == (format, count)
    assert (calibration.cameras.fisheye is not None) == ("fisheye" in path)


@pytest.mark.parametrize("name", ["cv5.xml", "cv5.json"])
def test_real_storage_equals_the_toml_that_it_was_written_from(data_dir, name):
    paths = data_dir / "formats/opencv_xml" / name, data_dir / "pose2sim/Calib.toml"
    actual, expected = (read_calibration(path).cameras.project(POINTS) for path in paths)
    torch.testing.assert_close(actual, expected)
