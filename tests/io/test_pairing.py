from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.io import InputError, read_calibration, read_keypoints
from pose_kernels.io.keypoints.detections import KeypointSource
from pose_kernels.io.keypoints.pairing import pair_sources
from tests.io.recordings import make_ring_cameras, simulate_recording
from tests.io.writers import write_keypoints

POINTS = simulate_recording(make_ring_cameras(5)).keypoints


def pair_names(cameras, names, views=None):
    sources = [KeypointSource(name, Path(name), None) for name in sorted(names.split())]
    pairs, notes = pair_sources(Path("take"), cameras.split(), sources, views)
    return " ".join(source.name for source in pairs.values()), " ".join(notes)


@pytest.mark.parametrize(
    ("cameras", "names"),
    [
        ("top side", "TOP Side"),
        ("caméra côté", "came\u0301ra co\u0302te\u0301"),
        ("top side", "mouse3-top mouse3-side"),
        ("left left_back", "take_left take_left_back"),
        ("B A", "vid-camB vid-camA"),
        ("cam_B cam_A", "viewB viewA"),
        ("cam10 cam1 cam2", "cam10_json cam01_json cam02_json"),
        ("int_cam02_img int_cam01_img", "cam02_json cam01_json"),
        ("2 1 0", "S1_c2_trial1 S1_c1_trial1 S1_c0_trial1"),
        ("00_03 03_00 00_00", "hd_00_03 hd_03_00 hd_00_00"),
    ],
)
def test_pairs_by_name_or_number(cameras, names):
    assert pair_names(cameras, names) == (names, "")


@given(st.lists(st.integers(0, 120), min_size=2, max_size=12, unique=True), st.integers(0, 120))
def test_numbers_common_to_all_names_are_ignored(numbers, take):
    names = " ".join(f"take{take}_view{number:03}_1080p" for number in numbers)
    assert pair_names(" ".join(map(str, numbers)), names) == (names, "")


@pytest.mark.parametrize(
    ("cameras", "names"),
    [
        ("0 1 2", "cam1 cam2 cam3"),
        ("cam1 cam2 cam3", "0 1 2"),
        ("21311 21312 21399", "cam1 cam2 cam10"),
        ("top back side", "v0 v1 v2"),
    ],
)
def test_pairs_in_natural_order_with_a_note(cameras, names):
    actual, notes = pair_names(cameras, names)
    assert actual == names and "in order" in notes
    assert pair_names(cameras, names, cameras.split()[:0:-1])[0].split() == names.split()[:0:-1]


def test_skipped_cameras_and_sources_are_reported():
    assert pair_names("1 2 3", "c1 c3") == ("c1 c3", "Skipped cameras without keypoints: 2")
    assert pair_names("1 2", "c1 c2 c3") == ("c1 c2", "Skipped, without a camera: c3")
    assert pair_names("1 2 3", "c1 c3", ["3", "1"]) == ("c3 c1", "")
    assert pair_names("1 2 3", "c1 c3 old")[0] == "c1 c3"


@pytest.mark.parametrize(
    ("cameras", "names", "views", "message"),
    [
        ("1 2 3 4", "c1 c2 c4 c5", None, "no keypoints match camera '3'"),
        ("0 1 2 3", "1 2 4", ["1", "2"], "no keypoints match camera '0'"),
        ("top side", "top front", None, "no keypoints match camera 'side'"),
        ("a b c", "x y", None, "no keypoints match camera 'a'"),
        ("1 2 3", "c1 c3", ["1", "2"], "no keypoints for camera '2'"),
        ("c1 c2", "c1_a c1_b c2_a", None, "camera 'c1' matches several sources: c1_a, c1_b"),
    ],
)
def test_ambiguous_camera_name_raises(cameras, names, views, message):
    with pytest.raises(InputError, match=f"take: .*{message}"):
        pair_names(cameras, names, views)


def test_invalid_views_raise(tmp_path):
    with pytest.raises(InputError, match=r"`views`: .* no camera 'c', only a, b"):
        read_keypoints(tmp_path, ["a", "b"], ["a", "c"])
    with pytest.raises(InputError, match=r"two cameras are needed, got \['a'\]"):
        read_keypoints(tmp_path, ["a", "b"], ["a", "a"])


def test_empty_directory_raises_unless_its_camera_is_unused(tmp_path):
    write_keypoints(tmp_path, "openpose", ["1", "2"], POINTS[:, :2], COCO17)
    (tmp_path / "3_json").mkdir()
    with pytest.raises(InputError, match="3_json: it contains no keypoints"):
        read_keypoints(tmp_path, ["1", "2", "3"])
    assert read_keypoints(tmp_path, ["1", "2", "3"], ["1", "2"]).views == ["1", "2"]


def test_subset_of_panoptic_cameras(tmp_path, data_dir):
    names = read_calibration(*data_dir.glob("panoptic/*/calibration*")).names
    used = ["00_03", "00_06", "00_12", "00_13", "00_23"]
    write_keypoints(tmp_path, "openpose", [f"hd_{name}" for name in used], POINTS, COCO17)
    keypoints = read_keypoints(tmp_path, names)
    assert keypoints.views == used and "and 507 more" in keypoints.notes[0]
    assert np.array_equal(keypoints.points, POINTS)
