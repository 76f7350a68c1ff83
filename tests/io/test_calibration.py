import json
import re

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pose_kernels as pk
from pose_kernels.io import InputError, read_calibration
from tests.io.recordings import make_ring_cameras
from tests.io.writers import CALIBRATION_FORMATS, write_calibration, write_storage

DISTORTION = [-0.1, 0.02, 1e-3, -2e-3, 0.01]
NAMES = ["cam1", "cam2", "cam10"]
SIZES = [[1024, 768], [1000, 800], [768, 1024]]
_RING = make_ring_cameras(3)
RIG = pk.Cameras(_RING.K.double(), _RING.R, 1000 * _RING.t, SIZES, DISTORTION)
K, R, T = (np.array(field[1]) for field in (RIG.K.tolist(), RIG.R.tolist(), RIG.t.tolist()))
FORMATS_WITHOUT_SIZE = ("easymocap", "voxelpose")

parametrize_format = pytest.mark.parametrize("format", CALIBRATION_FORMATS)


def assert_same_projection(cameras, expected):
    points = 1000 * torch.rand(20, 3, dtype=torch.float64)
    torch.testing.assert_close(cameras.project(points), expected.project(points), atol=1e-3, rtol=0)


def write_rig(directory, format):
    """Return the path to read, and the file in it that contains a camera's rotation."""
    path = write_calibration(directory, format, NAMES, RIG)
    other = {"easymocap": directory / "extri.yml", "opencv-directory": path / "cam10.yaml"}
    return path, other.get(format, path)


@parametrize_format
def test_each_format_reads_the_rig_without_unit_conversion(tmp_path, format):
    path, _ = write_rig(tmp_path / "mön rig", format)
    calibration = read_calibration(path)
    assert calibration.names == NAMES
    assert format.removesuffix("-directory") in calibration.format.lower()
    assert calibration.cameras.dtype == torch.float64
    assert_same_projection(calibration.cameras, RIG)
    assert calibration.sized == (format not in FORMATS_WITHOUT_SIZE)
    assert calibration.cameras.image_size.tolist() == (
        SIZES if calibration.sized else [[1024, 768]] * 3
    )
    resized = read_calibration(path, (640, 480))
    assert resized.sized and resized.cameras.image_size.tolist() == [[640, 480]] * 3


@parametrize_format
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_read(tmp_path, format, encoding):
    path, file = write_rig(tmp_path, format)
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert_same_projection(read_calibration(path).cameras, RIG)


@pytest.mark.parametrize("format", ["anipose", "opencv", "panoptic", "qualisys"])
def test_format_is_detected_from_the_content(tmp_path, format):
    path, _ = write_rig(tmp_path, format)
    assert read_calibration(path.rename(tmp_path / "RIG.TXT")).names == NAMES


@parametrize_format
@given(fraction=st.floats(0, 0.999))
def test_truncated_file_raises_or_gives_only_correct_cameras(tmp_path, format, fraction):
    path, file = write_rig(tmp_path, format)
    text = file.read_bytes()
    file.write_bytes(text[: int(fraction * len(text))])
    try:
        calibration = read_calibration(path)
    except InputError as error:
        assert str(tmp_path) in str(error) and "\n" not in str(error)
    else:
        assert_same_projection(
            calibration.cameras, RIG.select(list(map(NAMES.index, calibration.names)))
        )


@parametrize_format
def test_nan_raises(tmp_path, format):
    spelling = {"toml": "nan", "json": "NaN", "txt": "nan", "yml": ".Nan", "yaml": ".Nan"}
    path, _ = write_rig(tmp_path, format)
    file = path / "cam1.yaml" if path.is_dir() else path
    nan = spelling[file.suffix[1:]]
    file.write_text(re.sub(r"\b(800|51200)(\.0?)?", nan, file.read_text(), count=1))
    with pytest.raises(InputError, match=rf"{path.name}: .*camera 'cam1'.* NaN"):
        read_calibration(path)


@pytest.mark.parametrize("format", ["anipose", "opencv", "panoptic", "voxelpose", "qualisys"])
def test_duplicate_camera_name_raises(tmp_path, format):
    path, _ = write_rig(tmp_path, format)
    path.write_text(path.read_text().replace("cam10", "cam2"))
    with pytest.raises(InputError, match=r"duplicate (camera name|key) 'cam2'"):
        read_calibration(path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"T": [0, 1]}, "T has 2 numbers, not 3"),
        ({"fy": 0}, "focal lengths must be positive, got 800 and 0"),
        ({"R": np.diag([1, 1, -1]).tolist()}, "not a rotation but a reflection"),
        ({"R": np.diag([1, 1, 2]).tolist()}, "not a rotation"),
        ({"k": "none"}, "k is not an array of numbers"),
    ],
)
def test_invalid_camera_raises(tmp_path, overrides, message):
    document = json.loads(write_rig(tmp_path, "voxelpose")[0].read_text())
    document["cam2"].update(overrides)
    (tmp_path / "rig.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=rf"rig\.json.*camera 'cam2'.*{message}"):
        read_calibration(tmp_path / "rig.json")


@pytest.mark.parametrize(
    "text",
    [
        *("", "[]", "{}", '{"0": 1}', '{"0": {}}', "<a/>", "words", "a: 1", "a = 1", "\0\1\2"),
        *('{"a": ' * 10**4, "a: &a [1]\nK_1: [*a, *a]", "a: !!python/object/apply:exit []"),
        " " * 2**22 + "{}",
    ],
    ids=lambda text: repr(text[:12]),
)
def test_unrelated_file_raises(tmp_path, text):
    (tmp_path / "rig.json").write_text(text)
    with pytest.raises(InputError, match=r"rig\.json: "):
        read_calibration(tmp_path / "rig.json")


@pytest.mark.parametrize("level", ["file", "camera"])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"camera_model": "double_sphere"}, "double_sphere is not supported"),
        ({"xi": 1.2}, "omnidirectional"),
    ],
)
def test_unsupported_lens_model_in_yaml_raises(tmp_path, level, overrides, message):
    camera = {"K": K, "R": R, "T": T, "D": np.full((4, 1), 0.1)}
    entries = {"a": camera | overrides} if level == "camera" else {"a": camera, **overrides}
    with pytest.raises(InputError, match=message):
        read_calibration(write_storage(tmp_path / "rig.yml", **entries))


@pytest.mark.parametrize("count", [4, 5, 8, 12, 14])
def test_every_distortion_length_matches_opencv(tmp_path, count):
    distortion = np.array([*DISTORTION, 0.05, -0.02, 0.01, *[0] * 6])[None, :count]
    entries = {"K_a": K, "dist_a": distortion, "R_a": R, "T_a": T, "fisheye_model": 0}
    cameras = read_calibration(write_storage(tmp_path / "rig.yml", **entries)).cameras
    points = 1000 * torch.rand(9, 3, dtype=torch.float64)
    expected = cv2.projectPoints(points.numpy(), cv2.Rodrigues(R)[0], T, K, distortion)[0]
    np.testing.assert_allclose(cameras.project(points)[0][0], expected[:, 0], atol=1e-3)
    if count > 8:
        distortion[0, -1] = 1e-3
        with pytest.raises(InputError, match="thin-prism and tilted-sensor"):
            read_calibration(write_storage(tmp_path / "rig.yml", **entries))


@pytest.mark.parametrize("key", ["D", "distCoeffs", "distortion_coeffs", "DistortionVector"])
def test_every_distortion_key_is_read(tmp_path, key):
    camera = {"distortion_model": "plumb_bob", "cameraMatrix": K, "R": R, "T": T}
    path = write_storage(tmp_path / "rig.yml", a=camera | {key: np.array([DISTORTION])})
    assert read_calibration(path).cameras.distortion.tolist() == [DISTORTION]


def test_transposed_camera_matrix_raises(tmp_path):
    with pytest.raises(InputError, match="transposed"):
        read_calibration(write_storage(tmp_path / "rig.yml", a={"K": K.T.copy(), "R": R, "T": T}))


def test_opencv_stereo_pair_uses_the_first_camera_frame(tmp_path):
    distortion = np.array([DISTORTION])
    write_storage(tmp_path / "intrinsics.yml", M1=K, D1=distortion, M2=K, D2=distortion)
    with pytest.raises(InputError, match="matching extri file is missing"):
        read_calibration(tmp_path / "intrinsics.yml")
    path = write_storage(tmp_path / "extrinsics.yml", R=R, T=T, R1=R.T.copy(), R2=R.T.copy())
    calibration = read_calibration(path)
    assert calibration.names == ["1", "2"]
    np.testing.assert_allclose(calibration.cameras.R, [np.eye(3), R])
    np.testing.assert_allclose(calibration.cameras.t, [np.zeros(3), T])


def test_easymocap_reads_common_cameras_from_either_file_or_the_directory(tmp_path):
    intri = {"K_01": K, "K_02": K, "K_03": K, "W_01": 640, "H_01": 480, "W_03": 800, "H_03": 600}
    write_storage(tmp_path / "Intri.YML", names=["01", "02", "03"], **intri)
    write_storage(tmp_path / "extri.yml", names=["03", "01"], R_01=R, T_01=T, R_03=R, T_03=-T)
    for path in (tmp_path, tmp_path / "Intri.YML", tmp_path / "extri.yml"):
        calibration = read_calibration(path)
        assert calibration.names == ["01", "03"]
        assert calibration.cameras.image_size.tolist() == [[640, 480], [800, 600]]
        np.testing.assert_allclose(calibration.cameras.t, [T, -T])


def test_qualisys_skips_marker_cameras_and_applies_the_crop(tmp_path):
    path, _ = write_rig(tmp_path, "qualisys")
    text = path.read_text().replace("Miqus Video", "Arqus A12", 1)
    path.write_text(text.replace('left="0" top="0"', 'left="100" top="20"'))
    calibration = read_calibration(path)
    assert calibration.names == NAMES[1:]
    assert calibration.cameras.image_size[0].tolist() == [900, 780]
    assert calibration.cameras.K[0, :2, 2].tolist() == [412, 364]


def test_real_qualisys_agrees_with_pose2sims_conversion_and_checkerboard(data_dir):
    qca, converted, checkerboard = (
        read_calibration(data_dir / "pose2sim" / name).cameras
        for name in ("Calib.qca.txt", "Calib.toml", "Calib_scene.toml")
    )
    for field, scale in {"K": 1, "R": 1, "t": 1000, "image_size": 1}.items():
        torch.testing.assert_close(getattr(qca, field), scale * getattr(converted, field))
    # The conversion divides the distortion by 64; a second calibration shows that it should not.
    k1, expected_k1 = qca.distortion[:, 0].mean(), checkerboard.distortion[:, 0].mean()
    assert 0.5 < k1 / expected_k1 < 2


def test_real_easymocap_agrees_with_opencv(data_dir):
    calibration = read_calibration(data_dir / "formats/easymocap")
    assert len(calibration.names) == 11
    for file, key, field in [
        *(("intri", "K", "K"), ("intri", "dist", "distortion")),
        *(("extri", "Rot", "R"), ("extri", "T", "t")),
    ]:
        storage = cv2.FileStorage(str(data_dir / f"formats/easymocap/{file}.yml"), 0)
        expected = [storage.getNode(f"{key}_{name}").mat().squeeze() for name in calibration.names]
        np.testing.assert_allclose(getattr(calibration.cameras, field), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("file", "format", "unit", "count"),
    [
        ("shelf/calibration_shelf.json", "VoxelPose JSON", "mm", 5),
        ("pose2sim/Calib_scene.toml", "Pose2Sim TOML", "m", 4),
        ("formats/anipose/calibration.toml", "Anipose TOML", None, 4),
        ("panoptic/160906_band1/calibration_160906_band1.json", "Panoptic JSON", "cm", 520),
    ],
)
def test_real_file_formats_are_detected(data_dir, file, format, unit, count):
    calibration = read_calibration(data_dir / file)
    assert (calibration.format, calibration.unit, len(calibration.names)) == (format, unit, count)
