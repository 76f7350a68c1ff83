"""Frame numbers that are sparse, or that differ between cameras."""

import numpy as np
import pytest

from pose_kernels.io import InputError, read_keypoints


def read_frames(directory, *view_frames):
    """Read cameras whose one joint has x = 100 + its row."""
    names = [f"cam{view + 1}" for view in range(len(view_frames))]
    for name, frames in zip(names, view_frames, strict=True):
        keypoints = np.full((len(frames), 1, 2), 100) + np.arange(len(frames))[:, None, None]
        np.savez(directory / name, keypoints=keypoints, frames=frames)
    return read_keypoints(directory, names)


@pytest.mark.parametrize(
    "frames", [15 * np.arange(6), 1_700_000_000_000_000 + 33_333 * np.arange(6)]
)
def test_sparse_frames_are_kept_without_padding(tmp_path, frames):
    keypoints = read_frames(tmp_path, frames, frames)
    assert np.array_equal(keypoints.frames, frames) and len(keypoints.points) == 6
    assert keypoints.notes == ()


def test_timestamps_with_jitter_are_merged(tmp_path):
    times = 1_700_000_000_000 + 40 * np.arange(5)
    keypoints = read_frames(tmp_path, times, times + np.array([0, 2, 1, 0, 3]))
    assert np.array_equal(keypoints.frames, times)
    assert (100 + np.arange(5) == keypoints.points[:, :, 0, 0, 0].T).all()
    assert keypoints.notes == (
        "cam2: Frame numbers at most 3 above another camera's are read as that frame",
    )


def test_close_frames_of_an_uneven_selection_are_not_merged(tmp_path):
    keypoints = read_frames(tmp_path, [0, 90, 400, 700, 990], [0, 95, 400, 700, 990])
    assert keypoints.frames.tolist() == [0, 90, 95, 400, 700, 990]


def test_interleaved_timestamps_raise(tmp_path):
    with pytest.raises(InputError, match=r"cam1\.npz: its 9 frames from 0 to 320 fall between"):
        read_frames(tmp_path, 40 * np.arange(9), 33 * np.arange(11))


def test_different_frame_sets_are_aligned_by_number_and_listed(tmp_path):
    keypoints = read_frames(tmp_path, range(6), range(1, 7), range(0, 7, 2))
    assert keypoints.points[:, :, 0, 0, 0].T.tolist() == [
        [100, 101, 102, 103, 104, 105, 0],
        [0, 100, 101, 102, 103, 104, 105],
        [100, 0, 101, 0, 102, 0, 103],
    ]
    assert keypoints.view_frames[2].tolist() == [0, 2, 4, 6]
    ranges = ["6 frames from 0 to 5", "6 frames from 1 to 6", "4 frames from 0 to 6"]
    assert [note.rpartition("only ")[2] for note in keypoints.notes] == ranges


def test_camera_without_frames_is_named(tmp_path):
    assert read_frames(tmp_path, [0], [0], []).notes == (
        "cam3: No person is detected in any frame",
    )
    with pytest.raises(InputError, match=r"cam2\.npz: it contains no frame"):
        read_frames(tmp_path, [0], [], [])


@pytest.mark.parametrize("frames", [[0, 0.5], [0, np.nan], [0, 1e30]])
def test_non_integral_frames_raise(tmp_path, frames):
    with pytest.raises(InputError, match="frames must be 2 distinct integers"):
        read_frames(tmp_path, [0, 1], frames)


def test_image_names_whose_last_number_is_no_frame_raise(tmp_path):
    for camera in "ab":
        results = [f'{{"image_id": "{x}_v2.jpg", "keypoints": [9, 8, 1]}}' for x in range(2)]
        (tmp_path / f"{camera}.json").write_text(f"[{','.join(results)}]")
    with pytest.raises(InputError, match="both end in frame number 2"):
        read_keypoints(tmp_path, ["a", "b"])
