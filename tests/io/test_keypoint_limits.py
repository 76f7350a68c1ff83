"""Input past a limit is refused before it is parsed or decompressed."""

import json
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.io import InputError, arrays, limits, read_keypoints
from pose_kernels.io.keypoints import json_stream
from pose_kernels.io.keypoints.detections import DetectionCollector
from tests.io.writers import KEYPOINT_FORMATS, write_keypoints

CAMERAS = ["a", "b"]
RESULT_START = '[{"image_id": 0, "keypoints": '


def assert_refused_in_little_memory(path, message):
    import ijson  # noqa: F401, so that its import is not measured

    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read_keypoints(path, CAMERAS)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**21


@pytest.mark.parametrize(
    ("suffix", "text", "quantity"),
    [
        ("json", RESULT_START + "[" * 30_000 + "]" * 30_000 + "}]", "levels of JSON nesting"),
        ("json", RESULT_START + "[" + "1.5," * 10**6 + "1]}]", "bytes per record"),
        ("json", RESULT_START + '"' + "a" * 2**22 + '"}]', "bytes per record"),
        ("csv", "bodyparts,a,a\ncoords,x,y\n0" + "," * 2**22, "bytes per record"),
    ],
    ids=["nesting", "list", "string", "line"],
)
def test_oversized_record_is_not_loaded(tmp_path, monkeypatch, suffix, text, quantity):
    monkeypatch.setitem(limits.LIMITS, "bytes per record", 2**16)
    for camera in CAMERAS:
        (tmp_path / f"{camera}.{suffix}").write_text(text)
    assert_refused_in_little_memory(tmp_path, f"too large: .* {quantity}")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"keypoints": (2_000_001, 2, 1, 2)}, "2,000,001 frames"),
        ({"keypoints": (200, 2, 257, 30, 2)}, "257 people per image"),
        ({"keypoints": (1000, 2, 1025, 2)}, "1,025 joints"),
        ({"keypoints": (500, 2, 100, 30, 2)}, "36,000,000 bytes of keypoints in memory"),
        ({"keypoints": (1, 2, 1, 2), "joint_names": (2**22,)}, "bytes per record"),
        ({"keypoints": (1, 2, 1, 2), "frames": (2**22,)}, "frames must be 1 distinct"),
        ({"keypoints": (1, 2, 1, 2), "confidence": (2**22,)}, "confidence must have shape"),
    ],
)
def test_oversized_npz_is_not_decompressed(tmp_path, monkeypatch, members, message):
    monkeypatch.setitem(limits.LIMITS, "bytes of keypoints in memory", 2**25)
    zeros = {name: np.zeros(shape, np.uint8) for name, shape in members.items()}
    np.savez_compressed(tmp_path / "all.npz", **zeros)
    assert_refused_in_little_memory(tmp_path / "all.npz", message)


def test_wide_table_is_refused_at_its_header(tmp_path, monkeypatch):
    monkeypatch.setitem(limits.LIMITS, "columns", 51)
    write_keypoints(tmp_path, "deeplabcut", CAMERAS, np.ones((1, 2, 1, 17, 3)), COCO17)
    assert_refused_in_little_memory(tmp_path, "52 columns")


def test_crowded_npz_is_refused_at_its_first_block(tmp_path, monkeypatch):
    monkeypatch.setitem(limits.LIMITS, "detections per frame", 100)
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 2**16)
    np.savez_compressed(tmp_path / "all.npz", keypoints=np.ones((500, 2, 60, 17, 2), np.uint8))
    assert_refused_in_little_memory(tmp_path / "all.npz", "120 detections per frame")


def test_npz_header_that_overstates_its_data_raises(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "all.npz", "w") as archive,
        archive.open("keypoints.npy", "w") as file,
    ):
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 2, 17, 3)}
        np.lib.format.write_array_header_1_0(file, header)
    assert_refused_in_little_memory(tmp_path / "all.npz", "fewer values than its shape")


@pytest.mark.parametrize("order", "CF")
def test_npz_is_read_in_blocks_and_its_other_arrays_are_ignored(tmp_path, monkeypatch, order):
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 600)
    points = np.random.default_rng(0).uniform([9, 9, 0.6], [99, 99, 1], (5, 2, 2, 3, 3))
    points = np.asarray(points, np.float32, order)
    members = {"keypoints": points[..., :2], "confidence": points[..., 2], "settings": {"fps": 30}}
    np.savez(tmp_path / "all.npz", **members)
    assert np.array_equal(read_keypoints(tmp_path / "all.npz", CAMERAS).points, points)


@pytest.mark.parametrize("format", [x for x in KEYPOINT_FORMATS if x != "openpose"])
@pytest.mark.parametrize(
    ("quantity", "limit"),
    [
        ("frames", 5),
        ("people per image", 3),
        ("bytes of keypoints in memory", 6 * 2 * 4 * 17 * 12 - 1),
    ],
)
def test_limits_are_exact_and_checked_before_parsing(
    tmp_path, monkeypatch, format, quantity, limit
):
    points = np.full((6, 2, 4, 17, 3), [50, 60, 0.9])
    points[:-1, :, 1:] = points[:, 0, 1:] = 0
    path = write_keypoints(tmp_path, format, CAMERAS, points, COCO17)
    monkeypatch.setitem(limits.LIMITS, quantity, limit + 1)
    assert read_keypoints(path, CAMERAS, skeleton=COCO17).points.shape == points.shape
    monkeypatch.setitem(limits.LIMITS, quantity, limit)
    monkeypatch.delattr(DetectionCollector, "__init__")
    with pytest.raises(InputError, match=f"too large: {limit + 1:,} {quantity}"):
        read_keypoints(path, CAMERAS)


@given(
    records=st.lists(st.lists(st.text('[]{}",\\a é', max_size=9) | st.floats(), max_size=4)),
    chunk_length=st.integers(1, 40),
)
def test_json_stream_agrees_with_json_for_any_chunking(
    tmp_path, monkeypatch, records, chunk_length
):
    monkeypatch.setattr(json_stream, "_CHUNK_LENGTH", chunk_length)
    monkeypatch.setitem(limits.LIMITS, "levels of JSON nesting", 2)
    (path := tmp_path / "records.json").write_text(text := json.dumps(records))
    assert list(json_stream.iter_json(path, "item")) == json.loads(
        text, parse_constant=lambda _: None
    )
