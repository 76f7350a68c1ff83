"""The formats of EasyMocap, SLEAP, Ultralytics, FreeMoCap and DeepLabCut's HDF5."""

import json
import pickle
import shutil
import sys
from functools import partial

import numpy as np
import pytest

from pose_kernels.geometry.skeleton import BLAZEPOSE33, BODY_25, COCO17, convert_keypoints
from pose_kernels.io import InputError, arrays, limits, read_keypoints
from tests.io import keypoint_writers as writers
from tests.io.recordings import make_ring_cameras, simulate_recording
from tests.io.writers import write_keypoints

CAMERAS, SIZE = ["cam1", "cam2", "cam10"], (1024, 768)
POINTS = simulate_recording(make_ring_cameras(3), frame_count=4).keypoints.numpy()
POINTS[0, 0, 1, 5] = POINTS[1, 2, 2] = POINTS[2, 1] = 0
WRITERS = {
    "easymocap": writers.write_easymocap,
    "sleap-csv": writers.write_sleap_csv,
    "sleap-hdf5": writers.write_sleap_hdf5,
    "sleap-reversed": partial(writers.write_sleap_hdf5, axes="frame node xy track"),
    "sleap-dims": partial(writers.write_sleap_hdf5, axes="frame track node xy", dims=True),
    "deeplabcut-fixed": partial(writers.write_deeplabcut_hdf5, layout="fixed"),
    "deeplabcut-table": partial(writers.write_deeplabcut_hdf5, layout="table"),
    "ultralytics": partial(writers.write_ultralytics, size=SIZE),
}
FREEMOCAP_NAME = "mediapipe_2dData_numCams_numFrames_numTrackedPoints_pixelXY.npy"


def write_recording(directory, format, points=POINTS, cameras=CAMERAS, **options):
    writer, names = WRITERS[format], COCO17.joint_names
    return writers.write_views(directory, writer, cameras, points, names, **options)


def assert_reads(path, expected=POINTS, skeleton=COCO17):
    keypoints = read_keypoints(path, CAMERAS, image_sizes=SIZE)
    assert (keypoints.views, keypoints.skeleton) == (CAMERAS, skeleton)
    np.testing.assert_allclose(keypoints.points, expected, rtol=1e-6)
    return keypoints


def set_full_confidence(points):
    return np.concatenate([points[..., :2], points[..., 2:] > 0], -1)


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("block_bytes", [1, 2**24])
def test_each_format_gives_the_same_keypoints(tmp_path, monkeypatch, format, block_bytes):
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", block_bytes)
    keypoints = assert_reads(write_recording(tmp_path, format))
    assert format.partition("-")[0] in keypoints.format.lower()
    first_frame = int(format == "ultralytics")
    assert keypoints.frames.tolist() == list(range(first_frame, first_frame + 4))
    assert len(keypoints.notes) == (format == "ultralytics")


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("quantity", ["frames", "people per image", "joints"])
def test_exceeding_a_limit_raises(tmp_path, monkeypatch, format, quantity):
    monkeypatch.setitem(limits.LIMITS, quantity, 2)
    with pytest.raises(InputError, match=f"too large: .* {quantity}, and the limit is 2"):
        read_keypoints(write_recording(tmp_path, format), CAMERAS, image_sizes=SIZE)


@pytest.mark.parametrize("format", WRITERS)
def test_truncated_file_raises(tmp_path, format):
    file = max(write_recording(tmp_path, format).rglob("*.*"))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match=file.name):
        read_keypoints(tmp_path, CAMERAS, image_sizes=SIZE)


@pytest.mark.parametrize("column_count", [2, 3])
@pytest.mark.parametrize("trailing", [(), (0.93,), (4,), (0.93, 4)])
def test_ultralytics_line_layouts(tmp_path, column_count, trailing):
    write_recording(tmp_path, "ultralytics", column_count=column_count, trailing=trailing)
    assert_reads(tmp_path, POINTS if column_count == 3 else set_full_confidence(POINTS))


def test_ultralytics_run_directories_and_repeated_runs(tmp_path):
    for file in write_recording(tmp_path / "labels", "ultralytics").iterdir():
        file.write_text(2 * file.read_text())
    assert_reads(tmp_path)
    for file in list((tmp_path / "labels").iterdir()):
        (directory := tmp_path / file.name.partition("_")[0] / "labels").mkdir(0o777, True, True)
        file.rename(directory / file.name)
    assert_reads(tmp_path)


def test_ultralytics_boxes_without_keypoints_raise(tmp_path):
    for camera in CAMERAS:
        (tmp_path / f"{camera}_1.txt").write_text("0 0.5 0.5 0.1 0.3 0.9\n")
    with pytest.raises(InputError, match="only boxes: use a pose model"):
        read_keypoints(tmp_path, CAMERAS)


def test_format_that_counts_from_one_is_aligned_with_the_others(tmp_path):
    write_recording(tmp_path / "cam1", "ultralytics", cameras=CAMERAS[:1])
    keypoints = assert_reads(write_recording(tmp_path, "sleap-csv", POINTS[:, 1:], CAMERAS[1:]))
    assert keypoints.frames.tolist() == [0, 1, 2, 3]
    assert "cam1: Ultralytics text counts frames from 1" in keypoints.notes[-1]


def test_sleap_points_without_a_score_have_confidence_one(tmp_path):
    expected = POINTS.copy()
    expected[0] = set_full_confidence(POINTS[0])
    for file in write_recording(tmp_path, "sleap-csv", expected).iterdir():
        file.write_text(file.read_text().replace(",1.0", ","))
    assert_reads(tmp_path, expected)


def test_sleap_track_count_is_no_count_of_people(tmp_path):
    fragmented = np.zeros((4, 3, 400, 17, 3))
    for frame in range(4):
        fragmented[frame, :, 100 * frame : 100 * frame + 3] = POINTS[frame]
    assert_reads(write_recording(tmp_path, "sleap-hdf5", fragmented))


def test_sleap_csv_with_a_row_per_frame_or_several_videos(tmp_path):
    header = "frame_idx,video_path,inst0.paw.x,inst0.paw.y,inst1.paw.x,inst1.paw.y\n"
    for camera in "ab":
        (tmp_path / f"{camera}.csv").write_text(f"{header}7,a.mp4,10,20,30,40\n")
    points = read_keypoints(tmp_path, ["a", "b"]).points
    assert points[0, 0].tolist() == [[[10, 20, 1]], [[30, 40, 1]]]
    (tmp_path / "a.csv").write_text(f"{header}7,a.mp4,10,20,30,40\n7,b.mp4,10,20,30,40\n")
    with pytest.raises(InputError, match="line 3: a second video"):
        read_keypoints(tmp_path, ["a", "b"])


@pytest.mark.parametrize("format", ["deeplabcut-fixed", "deeplabcut-table"])
def test_deeplabcut_hdf5_index(tmp_path, format):
    names = [f"labeled-data/take2/img{frame:03}.png".encode() for frame in (3, 5, 8, 13)]
    keypoints = assert_reads(write_recording(tmp_path, format, index=names))
    assert keypoints.frames.tolist() == [3, 5, 8, 13]
    with pytest.raises(InputError, match="two rows have the same frame number"):
        read_keypoints(write_recording(tmp_path, format, index=[0, 1, 1, 2]), CAMERAS)


def test_csv_is_preferred_to_its_hdf5_copy_and_needs_no_h5py(tmp_path, monkeypatch):
    write_recording(tmp_path, "deeplabcut-table", 2 * POINTS)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match="need h5py"):
        read_keypoints(tmp_path, CAMERAS)
    assert_reads(write_keypoints(tmp_path, "deeplabcut", CAMERAS, POINTS, COCO17))


def test_pickled_hdf5_attribute_is_not_executed(tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    path = max(write_recording(tmp_path, "deeplabcut-table").iterdir())
    with pytest.importorskip("h5py").File(path, "r+") as file:
        attribute = np.bytes_(pickle.dumps(CreatesFile(), 0))
        file["df_with_missing/table"].attrs["values_block_0_kind"] = attribute
    with pytest.raises(InputError, match=r"io\.open' is not allowed"):
        read_keypoints(tmp_path, CAMERAS)
    assert not (tmp_path / "created").exists()


def test_hdf5_link_to_another_file_raises(tmp_path):
    h5py = pytest.importorskip("h5py")
    first, *_, last = sorted(write_recording(tmp_path, "sleap-hdf5").iterdir())
    with h5py.File(last, "r+") as file:
        del file["tracks"]
        file["tracks"] = h5py.ExternalLink(first, "tracks")
    with pytest.raises(InputError, match="'tracks' is a link"):
        read_keypoints(tmp_path, CAMERAS)


@pytest.mark.parametrize(
    ("skeleton", "point_count", "third_value"),
    [
        (BLAZEPOSE33, 553, "depth"),
        (BLAZEPOSE33, 543, None),
        (COCO17, 17, "nan"),
        (BODY_25, 137, "confidence"),
    ],
)
def test_freemocap_layouts(tmp_path, skeleton, point_count, third_value):
    expected = convert_keypoints(POINTS[:, :, :1], COCO17, skeleton)
    stored = np.full((3, 4, point_count, 3), 0.5)
    stored[:, :, : len(skeleton)] = writers.mark_missing(expected)[:, :, 0].swapaxes(0, 1)
    if third_value != "confidence":
        stored[..., 2] = np.linspace(-300, 300, point_count) if third_value == "depth" else np.nan
        expected = set_full_confidence(expected)
    (directory := tmp_path / "output_data/raw_data").mkdir(parents=True)
    np.save(directory / FREEMOCAP_NAME, stored if third_value else stored[..., :2])
    np.save(directory / "mediapipe_3dData_numFrames_spatialXYZ.npy", stored[0])
    for path in (tmp_path, directory, directory / FREEMOCAP_NAME):
        assert_reads(path, expected, skeleton)
    with pytest.raises(InputError, match=r"expected numbers of shape \(2 cameras, frames"):
        read_keypoints(tmp_path, CAMERAS[:2])


def test_pose2sim_placeholder_people_are_dropped(tmp_path):
    for file in write_keypoints(tmp_path, "openpose", CAMERAS, POINTS, COCO17).glob("*/*"):
        shorter = {"pose_keypoints_2d": [np.nan] * 3 * 14}
        people = [shorter, {}, *json.loads(file.read_text())["people"], shorter]
        file.write_text(json.dumps({"people": people}))
    assert_reads(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("{}.slp", "", "SLEAP's project format, which is not read: .* sleap-convert"),
        ("{}/labels.slp", "", "SLEAP's project format"),
        ("{}.xlsx", "", "a spreadsheet, which is not read: save it as CSV"),
        ("{}.npy", "", "an npy file .* numpy.savez"),
        ("{}.csv", "sync_index,port,point_id,img_loc_x,img_loc_y\n", "Caliscope's"),
        ("{}/0_pose.yml", "%YAML:1.0\npose_0: !!opencv-nd-matrix\n", "write_json option"),
    ],
)
def test_unsupported_format_is_named_with_a_conversion(tmp_path, name, content, message):
    for camera in CAMERAS:
        (file := tmp_path / name.format(camera)).parent.mkdir(exist_ok=True)
        file.write_text(content)
    with pytest.raises(InputError, match=message):
        read_keypoints(tmp_path, CAMERAS)


def test_unsupported_file_raises_only_if_its_camera_has_no_other(tmp_path):
    (write_recording(tmp_path, "sleap-csv") / "cam2.xlsx").touch()
    assert_reads(tmp_path)
    (tmp_path / "cam2.analysis.csv").unlink()
    with pytest.raises(InputError, match=r"cam2\.xlsx is a spreadsheet"):
        read_keypoints(tmp_path, CAMERAS)


def test_several_files_in_a_camera_directory_raise(tmp_path):
    for camera in CAMERAS:
        write_recording(tmp_path / camera, "sleap-csv", cameras=["take1", "take2"])
    with pytest.raises(InputError, match=r"cam1: it has several keypoint files, take1\.analysis"):
        read_keypoints(tmp_path, CAMERAS)


def test_project_directory_raises_with_the_directory_to_pass(tmp_path):
    write_recording(tmp_path / "annots", "easymocap")
    with pytest.raises(InputError, match=r"pass .*annots, which has the cameras"):
        read_keypoints(tmp_path, CAMERAS)


def test_real_recordings(data_dir):
    pytest.importorskip("h5py")
    mouse = read_keypoints(data_dir / "formats/sleap", ["back", "mid", "side", "top"])
    assert mouse.points.shape == (120, 4, 1, 15, 3) and mouse.skeleton.joint_names[0] == "Nose"
    filtered = read_keypoints(data_dir / "formats/deeplabcut_filtered", list("1234"))
    assert filtered.skeleton == COCO17 and "1: 48 keypoints are treated as" in filtered.notes[0]
    path = data_dir / "formats/pose2sim_associated/pose-associated"
    assert read_keypoints(path, list("1234")).points.shape == (5, 4, 2, 25, 3)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("testDLC_h5_table.h5", (100, 2, 1, 14, 3)),
        ("testDLC_h5_table_madlc.h5", (100, 2, 2, 14, 3)),
        ("CollectedData_Pranav.h5", (116, 2, 1, 4, 3)),
    ],
)
def test_real_deeplabcut_hdf5(tmp_path, data_dir, name, shape):
    pytest.importorskip("h5py")
    for camera in "ab":
        shutil.copy(data_dir / "formats/deeplabcut_h5" / name, tmp_path / f"{camera}.h5")
    assert read_keypoints(tmp_path, ["a", "b"]).points.shape == shape
