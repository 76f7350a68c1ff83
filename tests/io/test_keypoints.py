import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.io import InputError, limits, read_keypoints
from tests.io.recordings import make_ring_cameras, simulate_recording
from tests.io.writers import KEYPOINT_FORMATS, make_mmpose_instances, write_keypoints

CAMERAS = ["cam1", "cam2", "cam10"]
FRAMES = [3, 4, 9, 10]
POINTS = simulate_recording(make_ring_cameras(3), frame_count=4).keypoints.numpy()
# A missing joint, a missing person, and a camera without detections.
POINTS[0, 0, 1, 5] = POINTS[1, 2, 2] = POINTS[2, 1] = 0
TEXT_FORMATS = [format for format in KEYPOINT_FORMATS if format not in ("npz", "voxelpose")]

parametrize_format = pytest.mark.parametrize("format", KEYPOINT_FORMATS)


def write_recording(directory, format, points=POINTS):
    return write_keypoints(directory, format, CAMERAS, points, COCO17, FRAMES)


def get_last_file(path):
    return max(file for file in path.rglob("*.*")) if path.is_dir() else path


def assert_reads(path, expected=POINTS, **options):
    keypoints = read_keypoints(path, CAMERAS, **options)
    assert (keypoints.views, keypoints.frames.tolist(), keypoints.skeleton) == (
        CAMERAS,
        FRAMES,
        COCO17,
    )
    assert keypoints.points.dtype == np.float32
    np.testing.assert_allclose(keypoints.points, expected, rtol=1e-6)
    return keypoints


@parametrize_format
def test_each_format_gives_the_same_keypoints(tmp_path, format):
    path = write_recording(tmp_path / "prise n°1 [é]", format)
    keypoints = assert_reads(path)
    assert format.removesuffix("-demo") in keypoints.format.lower()
    assert keypoints.notes == ()
    selected = read_keypoints(path, CAMERAS, views=["cam10", "cam1"])
    assert np.array_equal(selected.points, POINTS[:, [2, 0]])
    assert selected.pairing.startswith("cam10 = ")


@pytest.mark.parametrize("format", TEXT_FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_read(tmp_path, format, encoding):
    for file in list(write_recording(tmp_path, format).rglob("*.*")):
        text = file.read_text()
        file.unlink()
        file.with_suffix(file.suffix.upper()).write_text(text + "\n", encoding, newline="\r\n")
    assert_reads(tmp_path)


@pytest.mark.parametrize("format", TEXT_FORMATS)
def test_unrelated_files_are_ignored(tmp_path, format):
    write_recording(tmp_path, format)
    (tmp_path / "videos").mkdir()
    (tmp_path / "cam1").mkdir()
    unrelated_names = [
        "notes.txt",
        "._cam1.json",
        "cam1.mp4",
        "Thumbs.db",
        "settings.json",
        "take_7.json",
    ]
    for directory in [tmp_path, *filter(lambda entry: entry.is_dir(), tmp_path.iterdir())]:
        for name in unrelated_names:
            (directory / name).write_text('{"fps": 60}')
        (directory / "subjects.csv").write_bytes(b"name,height\nRen\xe9,1.8\n")
    np.savez(tmp_path / "poses.npz", poses=np.zeros(2**16))
    assert assert_reads(tmp_path).notes == ()


@parametrize_format
@given(fraction=st.floats(0, 0.995))
def test_truncated_file_raises(tmp_path, format, fraction):
    path = write_recording(tmp_path, format)
    file = get_last_file(path)
    data = file.read_bytes()
    truncated = data[: int(fraction * len(data))]
    # A table truncated in a row's last cell is a valid, shorter recording.
    assume(format != "deeplabcut" or b"," in data[len(truncated) :].partition(b"\n")[0])
    assume(format != "deeplabcut" or not truncated.endswith(b"\n"))
    file.write_bytes(truncated)
    with pytest.raises(InputError, match=file.name) as error:
        read_keypoints(path, CAMERAS)
    assert "\n" not in str(error.value)


@parametrize_format
@pytest.mark.parametrize(("column", "value"), [(0, np.nan), (1, np.inf), (2, np.nan), (0, -4e9)])
def test_corrupt_keypoint_is_missing_and_counted(tmp_path, format, column, value):
    points, expected = POINTS.copy(), POINTS.copy()
    points[3, 1, 0, 7, column], expected[3, 1, 0, 7] = value, 0
    (note,) = assert_reads(write_recording(tmp_path, format, points), expected).notes
    assert re.fullmatch("cam2: 1 keypoint is treated as missing for .*, first in frame 10", note)


@pytest.mark.parametrize("format", ["openpose", "deeplabcut", "npz"])
def test_joints_and_people_that_are_all_nan_are_missing(tmp_path, format):
    assert_reads(write_recording(tmp_path, format, np.where(POINTS[..., 2:] > 0, POINTS, np.nan)))


@parametrize_format
def test_single_camera_raises(tmp_path, format):
    path = write_keypoints(tmp_path, format, CAMERAS[:1], POINTS[:, :1], COCO17)
    for entry in [path, *(path.iterdir() if path.is_dir() else [])]:
        with pytest.raises(InputError, match=rf"{entry.name}: .*one camera"):
            read_keypoints(entry, CAMERAS)


@pytest.mark.parametrize("format", ["openpose", "mmpose", "deeplabcut", "npz"])
def test_recording_without_detections_is_all_zeros(tmp_path, format):
    assert_reads(write_recording(tmp_path, format, 0 * POINTS), 0 * POINTS[:, :, :1])


def test_empty_coco_results_mean_no_detections(tmp_path):
    points = POINTS * np.float32([1, 0, 1])[:, None, None, None]
    assert_reads(write_recording(tmp_path, "coco", points), points)
    (tmp_path / "cam2.json").write_text('{"error": "out of memory"}')
    with pytest.raises(InputError, match=r"cam2\.json: not a COCO"):
        read_keypoints(tmp_path, CAMERAS)


def test_missing_files_keep_frames_aligned(tmp_path):
    write_recording(tmp_path, "openpose")
    for file in [*tmp_path.glob("*/*004_keypoints.json"), *tmp_path.glob("cam1_*/*003_*.json")]:
        file.unlink()
    keypoints, expected = read_keypoints(tmp_path, CAMERAS), POINTS[[0, 2, 3]]
    expected[0, 0] = 0
    assert keypoints.frames.tolist() == [3, 9, 10]
    assert np.array_equal(keypoints.points, expected)


def test_disjoint_or_duplicate_frame_numbers_raise(tmp_path):
    directory = write_recording(tmp_path, "openpose") / "cam2_json"
    for frame, file in enumerate(sorted(directory.iterdir())):
        file.rename(file.with_name(f"{500 + frame}.json"))
    with pytest.raises(InputError, match="cam2_json: it shares no frame number"):
        read_keypoints(tmp_path, CAMERAS)
    shutil.copy(directory / "501.json", directory / "501 - Copy.json")
    with pytest.raises(InputError, match="frame 501 is also in"):
        read_keypoints(tmp_path, CAMERAS)


def test_frame_files_of_all_cameras_may_share_a_directory(tmp_path):
    for file in list(write_recording(tmp_path, "openpose").glob("*/*")):
        file.rename(tmp_path / file.name)
    assert "cam2 = cam2_*" in assert_reads(tmp_path).pairing


def test_mmpose_single_image_files(tmp_path):
    for view, camera in enumerate(CAMERAS):
        (tmp_path / camera).mkdir()
        for frame, people in zip(FRAMES, POINTS[:, view], strict=True):
            instances = make_mmpose_instances(person for person in people if person.any())
            (tmp_path / camera / f"img{frame}.json").write_text(json.dumps(instances))
    assert assert_reads(tmp_path).format == "MMPose JSON"


def test_alphapose_directories_and_image_names(tmp_path):
    for file in list(write_recording(tmp_path, "coco").iterdir()):
        results = json.loads(file.read_text())
        for result in results:
            result["image_id"] = f"{file.stem}_{result['image_id']}.jp2"
        file.with_suffix("").mkdir()
        (file.with_suffix("") / "alphapose-results.json").write_text(json.dumps(results))
        file.unlink()
    assert_reads(tmp_path)


def test_coco_score_replaces_binary_joint_flags(tmp_path):
    for file in write_recording(tmp_path, "coco", POINTS / np.float32([1, 1, 0.8])).iterdir():
        file.write_text(file.read_text().replace('"score": 1.0', '"score": 0.8'))
    assert_reads(tmp_path)


def test_coco_annotations_and_visibility_flags(tmp_path):
    flags = POINTS.copy()
    flags[..., 2] = (POINTS[..., 2] > 0) * (1 + np.arange(17) % 2)
    for file in write_recording(tmp_path, "coco", flags).iterdir():
        people = [p | {"image_id": 70 - p["image_id"]} for p in json.loads(file.read_text())]
        images = [{"id": 70 - frame, "file_name": f"{frame:06}.png"} for frame in FRAMES]
        categories = [{"id": 1, "keypoints": COCO17.joint_names}]
        document = {"images": images, "annotations": people, "categories": categories}
        file.write_text(json.dumps(document))
    assert "visibility" in assert_reads(tmp_path, flags / [1, 1, 2]).notes[0]


@pytest.mark.parametrize(("factor", "expected"), [(1.4, 1), (100, 0.8), (7, 1), (0.05, 1)])
def test_confidence_is_normalized_per_camera(tmp_path, factor, expected):
    points, normalized = POINTS.copy(), POINTS.copy()
    points[:, 1, ..., 2] *= factor
    normalized[:, 1, ..., 2] *= expected / 0.8
    points[0, 0, 0, 0, 2] = normalized[0, 0, 0, 0, 2] = 0.01
    notes = assert_reads(write_recording(tmp_path, "npz", points), normalized).notes
    assert [note.partition(":")[0] for note in notes] == ["cam2"] * (factor != 1.4)


def test_normalized_coordinates_may_have_invisible_joints_far_outside(tmp_path):
    points = POINTS / [1024, 768, 1]
    points[..., 11:, :] = (points[..., 11:, 2:] > 0) * [-0.6, 3.5, 0.004]
    path = write_recording(tmp_path, "npz", points)
    assert_reads(path, points * [1024, 768, 1], image_sizes=(1024, 768))


def test_normalized_coordinates_require_image_sizes(tmp_path):
    sizes = np.array([[1024, 768], [1000, 800], [900, 1024]])
    points = POINTS.copy()
    points[..., :2] /= sizes[:, None, None]
    path = write_recording(tmp_path, "openpose", points)
    assert "scaled" in assert_reads(path, image_sizes=sizes).notes[0]
    with pytest.raises(InputError, match="from 0 to 1 require `image_sizes`"):
        read_keypoints(path, CAMERAS)
    with pytest.raises(InputError, match="from -1 to 1"):
        read_keypoints(
            write_recording(tmp_path, "openpose", points - [1, 1, 0]), CAMERAS, None, None, sizes
        )


@pytest.mark.parametrize(
    ("delimiter", "decimal_mark"), [(";", ","), (";", "."), ("\t", ","), (", ", ".")]
)
def test_deeplabcut_delimiters_and_decimal_marks(tmp_path, delimiter, decimal_mark):
    for file in write_recording(tmp_path, "deeplabcut").iterdir():
        text = file.read_text().replace(",", delimiter).replace(".", decimal_mark)
        file.write_text(f"Session 3\n\n{text}{delimiter * 5}\n\n")
    assert_reads(tmp_path)


def test_deeplabcut_animal_labels(tmp_path):
    for camera, parts in [("top", "snout,snout,Paw L,Paw L"), ("side", "Paw L,Paw L,snout,snout")]:
        (tmp_path / f"mouse-{camera}").mkdir()
        (tmp_path / f"mouse-{camera}" / "CollectedData_me.csv").write_text(
            f"scorer,,,me,me,me,me,me,me\nindividuals,,,a,a,a,a,single,single\n"
            f"bodyparts,,,{parts},box,box\ncoords,,,x,y,x,y,x,y\n"
            "labeled-data,mouse1,img007.png,10,20,,,5,5\n"
        )
    keypoints = read_keypoints(tmp_path, ["top", "side"])
    assert keypoints.skeleton.joint_names == ("snout", "Paw L") and not keypoints.skeleton.is_human
    assert keypoints.frames.tolist() == [7]
    assert keypoints.notes == ("top, side: Skipped the landmarks that belong to no animal (box)",)
    assert keypoints.points[0, :, 0].tolist() == [
        [[10, 20, 1], [0, 0, 0]],
        [[0, 0, 0], [10, 20, 1]],
    ]


def test_real_deeplabcut_labels(tmp_path, data_dir):
    for camera in "ab":
        shutil.copy(*(data_dir / "formats/deeplabcut").iterdir(), tmp_path / f"{camera}.csv")
    keypoints = read_keypoints(tmp_path, ["a", "b"])
    assert keypoints.skeleton.joint_names == ("Hand", "Finger1", "Tongue", "Joystick1", "Joystick2")
    assert keypoints.frames[:3].tolist() == [5, 20, 23]
    assert keypoints.points[0, 0, 0, :, 2].tolist() == [1, 1, 0, 1, 1]


def test_npz_layouts(tmp_path):
    path = tmp_path / "all.npz"
    np.savez(path, keypoints=POINTS[..., :2], confidence=POINTS[..., 2], frames=FRAMES)
    assert_reads(path)
    assert_reads(tmp_path)
    with pytest.raises(InputError, match="3 cameras, and the calibration has 2"):
        read_keypoints(path, CAMERAS[:2])
    np.savez(path, keypoints=POINTS[::-1, :, 0], frames=FRAMES[::-1])
    assert_reads(path, POINTS[:, :, :1])
    path.unlink()
    for view, camera in enumerate(CAMERAS):
        np.savez_compressed(tmp_path / camera, frames=FRAMES, keypoints=POINTS[:, view])
    assert_reads(tmp_path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"points": POINTS}, "'keypoints' is missing"),
        ({"keypoints": POINTS[0, 0]}, r"keypoints must be .* got float32 \(3, 17, 3\)"),
        ({"keypoints": np.array([{}])}, "pickle"),
        ({"keypoints": POINTS, "frames": [1, 1, 2, 3]}, "frames must be 4 distinct integers"),
        ({"keypoints": POINTS, "joint_names": ["nose"]}, "1 joint names for 17 joints"),
        ({"keypoints": POINTS, "camera_names": ["cam1"] * 3}, "cam1"),
    ],
)
def test_invalid_npz_raises(tmp_path, arrays, message):
    np.savez(tmp_path / "all.npz", **arrays)
    with pytest.raises(InputError, match=rf"all\.npz.*{message}"):
        read_keypoints(tmp_path / "all.npz", CAMERAS)


@parametrize_format
@pytest.mark.parametrize(
    "quantity",
    [
        "frames",
        "people per image",
        "detections per frame",
        "joints",
        "cameras in use",
        "bytes of keypoints in memory",
    ],
)
def test_exceeding_a_limit_raises(tmp_path, monkeypatch, format, quantity):
    monkeypatch.setitem(limits.LIMITS, quantity, 2)
    with pytest.raises(InputError, match=f"too large: .* {quantity}, and the limit is 2"):
        read_keypoints(write_recording(tmp_path, format), CAMERAS)


@pytest.mark.parametrize("format", ["coco", "mmpose", "deeplabcut"])
def test_long_file_is_streamed(tmp_path, format):
    points = np.tile(POINTS, (100, 1, 1, 1, 1))
    path = write_keypoints(tmp_path, format, CAMERAS, points, COCO17)
    tracemalloc.start()
    try:
        read_keypoints(path, CAMERAS)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2.5 * points.nbytes + 2**20
