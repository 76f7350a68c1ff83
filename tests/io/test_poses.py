import csv
import stat

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pose_kernels.geometry.skeleton import BODY_25B, COCO17
from pose_kernels.io import InputError, PoseTracks, check_poses_output, read_poses, write_poses
from pose_kernels.io.files import atomic_write
from tests.io.recordings import make_ring_cameras

IDS = np.array([[4, 7], [-1, 7], [-1, -1], [-1, 7]])
POSES = np.random.default_rng(0).normal(size=(4, 2, 17, 3)).astype(np.float32)
POSES[IDS < 0] = POSES[0, 1, 3] = np.nan
OBSERVED = np.isfinite(POSES[..., 0])
REQUIRED = {
    "poses": POSES,
    "confidence": np.float32(0.5) * OBSERVED,
    "track_id": IDS,
    "frames": np.array([10, 11, 12, 14]),
    "joint_names": np.array(COCO17.joint_names),
}
TRACKS = PoseTracks(
    **REQUIRED,
    residual=np.where(OBSERVED, 0.01, np.nan),
    views=3 * OBSERVED,
    up=np.array([0.0, 0, 1]),
    floor=0.0,
    fps=50.0,
    camera_names=["a", "b"],
    cameras=make_ring_cameras(2, distortion=[0.1, 0, 0, 0]),
)


def read_trc(path):
    lines = [line.split("\t") for line in path.read_text().splitlines()]
    header = dict(zip(lines[1], lines[2], strict=True))
    rows = np.array(lines[6:], float)
    names = lines[3][2::3]
    assert lines[0][0] == "PathFileType" and lines[4][-1] == f"Z{len(names)}"
    assert (int(header["NumFrames"]), int(header["NumMarkers"])) == (len(rows), len(names))
    return header, names, rows[:, :2], rows[:, 2:].reshape(len(rows), len(names), 3)


def test_npz_has_plain_arrays_and_round_trips(tmp_path):
    assert write_poses(tmp_path / "poses.NPZ", TRACKS) == list(tmp_path.iterdir())
    with np.load(tmp_path / "poses.NPZ", allow_pickle=False) as file:
        arrays = dict(file)
    assert arrays["format_version"] == 1
    np.testing.assert_equal({name: arrays[name] for name in REQUIRED}, REQUIRED)
    loaded = read_poses(tmp_path / "poses.NPZ")
    np.testing.assert_equal(loaded[:-1], TRACKS[:-1])
    for field in ("K", "R", "t", "image_size", "distortion"):
        assert torch.equal(getattr(loaded.cameras, field), getattr(TRACKS.cameras, field))


def test_file_with_only_required_arrays_is_read(tmp_path):
    np.savez_compressed(tmp_path / "poses.npz", format_version=1, **REQUIRED)
    np.testing.assert_equal(read_poses(tmp_path / "poses.npz"), PoseTracks(**REQUIRED))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": 3}, "newer release"),
        ({"frames": np.arange(3)}, r"poses must have shape \(3, 2, 17, 3\)"),
        ({"residual": np.zeros(3)}, "residual must have shape"),
        ({"up": np.zeros(3)}, "up must be finite and non-zero"),
        ({"K": np.eye(3)[None]}, "'R' is missing"),
        ({"joint_names": np.array([{}, {}])}, "pickle"),
    ],
)
def test_invalid_file_raises(tmp_path, overrides, message):
    np.savez(tmp_path / "poses.npz", **{"format_version": 1, **REQUIRED, **overrides})
    with pytest.raises(InputError, match=rf"poses\.npz.*{message}"):
        read_poses(tmp_path / "poses.npz")


def test_csv_has_a_row_for_each_person_and_frame(tmp_path):
    write_poses(tmp_path / "poses.Csv", TRACKS)
    rows = list(csv.DictReader((tmp_path / "poses.Csv").read_text().splitlines()))
    keys = [(int(row["frame"]), float(row["time"]), int(row["track_id"])) for row in rows]
    assert keys == [(10, 0.2, 4), (10, 0.2, 7), (11, 0.22, 7), (14, 0.28, 7)]
    poses = [
        [[float(row[f"{joint}_{axis}"] or "nan") for axis in "xyz"] for joint in COCO17.joint_names]
        for row in rows
    ]
    np.testing.assert_allclose(poses, POSES[IDS >= 0], atol=1e-5)
    assert [rows[1][f"nose_{name}"] for name in ("residual", "views")] == ["0.010000000", "3"]
    assert rows[1]["left_ear_x"] == ""


def test_joint_names_are_escaped(tmp_path):
    names = ["=1+1", "@a", "-b", 'c,"d"', "épaule", "e\tf", *COCO17.joint_names[6:]]
    tracks = PoseTracks(**REQUIRED | {"joint_names": np.array(names)}, fps=30)
    write_poses(tmp_path / "poses.csv", tracks)
    header = next(csv.reader((tmp_path / "poses.csv").read_text("utf-8-sig").splitlines()))
    assert header[3:23:4] == ["'=1+1_x", "'@a_x", "'-b_x", 'c,"d"_x', "épaule_x"]
    write_poses(tmp_path / "poses.trc", tracks)
    assert read_trc(tmp_path / "poses.trc")[1][:6] == ["_1+1", "_a", "_b", 'c,"d"', "épaule", "e_f"]


def test_trc_has_one_file_per_track_with_y_up_and_a_constant_rate(tmp_path):
    paths = write_poses(tmp_path / "take.TRC", TRACKS)
    assert [path.name for path in paths] == ["take.TRC", "take_P4.TRC"]
    header, names, time_columns, markers = read_trc(paths[0])
    assert (header["DataRate"], header["Units"]) == ("50", "m")
    assert names[:2] + names[-3:] == ["Nose", "LEye", "RAnkle", "Neck", "Hip"]
    assert time_columns.tolist() == [[11, 0.2], [12, 0.22], [13, 0.24], [14, 0.26], [15, 0.28]]
    expected = POSES[[0, 1, 2, 2, 3], 1][..., [0, 2, 1]] * [1, 1, -1]
    np.testing.assert_allclose(markers[:, :17], expected, atol=1e-5)
    np.testing.assert_allclose(markers[:, 18], expected[:, 11:13].mean(1), atol=1e-5)
    assert len(read_trc(paths[1])[3]) == 1


@given(st.tuples(*[st.integers(-2, 2)] * 3).filter(any), st.floats(-3, 3))
def test_trc_is_a_rotation_with_the_floor_at_zero(tmp_path, up, floor):
    up = up / np.linalg.norm(up)
    write_poses(tmp_path / "take.trc", TRACKS._replace(up=up, floor=floor))
    markers, poses = read_trc(tmp_path / "take.trc")[3][1, :17], POSES[1, 1]
    np.testing.assert_allclose(markers[:, 1], poses @ up - floor, atol=1e-4)
    rotation = np.linalg.lstsq(poses - poses[0], markers - markers[0], rcond=None)[0]
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(3), atol=1e-4)
    assert np.linalg.det(rotation) > 0


def test_trc_with_a_frame_step_and_extra_joints(tmp_path):
    names, ids = np.array(BODY_25B.joint_names), np.zeros((3, 1), int)
    tracks = PoseTracks(np.ones((3, 1, 25, 3)), np.ones((3, 1, 25)), ids, np.arange(0, 6, 2), names)
    write_poses(tmp_path / "take.trc", tracks._replace(fps=60))
    header, names, _, markers = read_trc(tmp_path / "take.trc")
    assert header["DataRate"] == "30" and np.isfinite(markers).all()
    assert " ".join(names[17:]) == "Neck Head LBigToe LSmallToe LHeel RBigToe RSmallToe RHeel Hip"


def test_a_trc_that_fails_replaces_none_of_its_files(tmp_path):
    (tmp_path / "take.trc").write_text("earlier")
    (tmp_path / "take_P4.trc").mkdir()
    with pytest.raises(InputError, match=r"take_P4\.trc: cannot write"):
        write_poses(tmp_path / "take.trc", TRACKS)
    with pytest.raises(InputError, match="needs at least one track"):
        write_poses(tmp_path / "none.trc", TRACKS._replace(track_id=np.full_like(IDS, -1)))
    assert (tmp_path / "take.trc").read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


def test_an_interrupted_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    path = tmp_path / "poses.npz"
    path.write_bytes(b"earlier")
    check_poses_output(path)
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"earlier"


def test_a_replaced_file_keeps_its_link_and_permissions(tmp_path):
    target, link = tmp_path / "target.npz", tmp_path / "link.npz"
    target.touch(0o600)
    link.symlink_to(target)
    write_poses(link, TRACKS)
    assert link.is_symlink() and read_poses(target).fps == 50
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("directory.npz", "it is a directory"),
        ("absent/poses.csv", "its directory does not exist"),
        ("poses.txt", r"\.npz, \.csv or \.trc"),
        ("poses.trc", "needs the frame rate: pass `fps`"),
        ("a" * 300 + ".npz", "cannot write"),
    ],
    ids=lambda text: text[:16],
)
def test_unwritable_output_raises_in_the_check_and_the_write(tmp_path, name, message):
    (tmp_path / "directory.npz").mkdir()
    for function in (check_poses_output, lambda path: write_poses(path, PoseTracks(**REQUIRED))):
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            function(tmp_path / name)


def read_csv_poses(path):
    return np.genfromtxt(path, delimiter=",", skip_header=1)[:, 3:].reshape(-1, 17, 6)[..., :3]


def make_single_track(poses, frames, **fields):
    shape, names = poses.shape[:2], REQUIRED["joint_names"]
    arrays = poses[:, None], np.ones(shape)[:, None], np.zeros((len(poses), 1), int)
    views = {"views": np.full(shape, 2)[:, None], "residual": np.zeros(shape)[:, None]}
    return PoseTracks(*arrays, np.array(frames), names, **views, up=np.eye(3)[1], **fields)


def test_unobserved_joint_is_a_gap_in_csv_and_trc(tmp_path):
    tracks = make_single_track(np.ones((2, 17, 3)), [0, 1], fps=30)
    tracks.views[1, 0, 11] = 0
    for suffix in ("csv", "trc", "npz"):
        write_poses(tmp_path / f"a.{suffix}", tracks)
    assert np.argwhere(np.isnan(read_csv_poses(tmp_path / "a.csv")).all(-1)).tolist() == [[1, 11]]
    gaps = np.isnan(read_trc(tmp_path / "a.trc")[3]).all(-1)
    assert np.argwhere(gaps).tolist() == [[1, 11], [1, 18]]  # the left hip, and the derived Hip
    assert np.isfinite(read_poses(tmp_path / "a.npz").poses).all()


@pytest.mark.parametrize(("origin", "size"), [(0, 1e-3), (5e6, 1)])
def test_every_format_resolves_small_animals_and_distant_origins(tmp_path, origin, size):
    poses = origin + size * np.random.default_rng(0).normal(size=(2, 17, 3))
    for suffix in ("csv", "trc", "npz"):
        write_poses(tmp_path / f"a.{suffix}", make_single_track(poses, [0, 1], fps=30))
    np.testing.assert_array_equal(read_poses(tmp_path / "a.npz").poses[:, 0], poses)
    for loaded in (read_csv_poses(tmp_path / "a.csv"), read_trc(tmp_path / "a.trc")[3][:, :17]):
        np.testing.assert_allclose(loaded, poses, rtol=0, atol=1e-9)


@pytest.mark.parametrize("start", [0, 1_800_000_000_000])
@given(st.lists(st.integers(-3, 3), min_size=12, max_size=12))
def test_trc_of_timestamps_has_a_row_per_period(tmp_path, start, jitter):
    rows = np.array([0, 1, 2, 3, 5, 6, 7, 8, 9, 12, 13, 14])
    frames = start + 1000 + 40 * rows + np.array(jitter)
    write_poses(tmp_path / "a.trc", make_single_track(np.ones((12, 17, 3)), frames, fps=1000))
    header, _, time_columns, markers = read_trc(tmp_path / "a.trc")
    assert np.flatnonzero(np.isfinite(markers[:, 0, 0])).tolist() == rows.tolist()
    assert float(header["DataRate"]) == pytest.approx(25, rel=0.02)
    np.testing.assert_allclose(time_columns[rows, 1], frames / 1000, rtol=0, atol=1e-6)
    assert (np.diff(time_columns[:, 0]) == 1).all() and time_columns[-1, 0] < 2**31


def test_trc_that_would_be_almost_empty_raises(tmp_path):
    tracks = make_single_track(np.ones((4, 17, 3)), [0, 1, 2, 900_000], fps=30)
    with pytest.raises(InputError, match=r"4 frames from 0 to 900000 need 900,001 rows.*\.csv"):
        write_poses(tmp_path / "a.trc", tracks)
    assert not list(tmp_path.iterdir())


def test_fisheye_cameras_round_trip_in_a_format_that_older_releases_refuse(tmp_path):
    cameras = TRACKS.cameras.replace(fisheye=[True, False])
    write_poses(tmp_path / "a.npz", TRACKS._replace(cameras=cameras))
    assert read_poses(tmp_path / "a.npz").cameras.fisheye.tolist() == [True, False]
    with np.load(tmp_path / "a.npz") as file:
        assert file["format_version"] == 2
