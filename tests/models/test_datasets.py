import numpy as np
import pytest
import torch

from pose_kernels.geometry.skeleton import COCO17, HUMAN36M, MPII16, PANOPTIC15
from pose_kernels.io import InputError
from pose_kernels.models import datasets
from pose_kernels.models.datasets.human36m import FINE_TUNED_MPII
from pose_kernels.models.datasets.identification import identify_dataset
from pose_kernels.models.datasets.panoptic import SPLITS
from tests.models import dataset_fixtures
from tests.models.dataset_fixtures import make_poses


def assert_keypoints_match_projection(take, poses):
    pixels, _ = take.cameras.project(torch.from_numpy(poses).float())
    np.testing.assert_allclose(take.keypoints[..., :2], pixels, atol=0.01)
    assert (take.keypoints[..., 2] == 1).all()


def test_shelf_has_510_test_poses(data_dir):
    assert identify_dataset(data_dir / "shelf") == "shelf"
    (take,) = datasets.read_shelf(data_dir / "shelf")
    assert take.frames[[0, -1]].tolist() == [300, 600]
    assert np.isfinite(take.poses).all((2, 3)).sum() == 510


def test_real_panoptic_files_are_in_metres_with_y_down(data_dir):
    assert identify_dataset(data_dir / "panoptic") == "panoptic"
    (take,) = datasets.read_panoptic(data_dir / "panoptic", step=1)
    assert (take.name, take.frames.tolist()) == ("160906_band1", [168, 169])
    neck, ankle = take.poses[0, 0, PANOPTIC15.get_indices(["neck", "left_ankle"])]
    np.testing.assert_allclose(neck, [1.24136, -1.05991, -0.302854])
    assert neck @ take.up > 1
    assert np.isnan(ankle).all()  # it has the confidence -1


def test_panoptic_reads_every_twelfth_file_and_drops_empty_frames(tmp_path):
    people = np.ones((40, 2, 19, 4))
    people[12] = np.nan
    people[24, :, 2, 3] = 0.1  # no mid-hip
    people[36, 0, 2, 3] = people[36, 1, 5, 3] = 0.1
    for name in (*SPLITS["voxelpose"].test, "160906_band1"):
        dataset_fixtures.write_panoptic(tmp_path / name, people)
    takes = datasets.read_panoptic(tmp_path)
    assert [take.name for take in takes] == list(SPLITS["voxelpose"].test)
    assert takes[0].frames.tolist() == [100, 136]
    assert np.isfinite(takes[0].poses).all(-1).sum(-1).tolist() == [[15, 15], [14, 0]]
    assert len(datasets.read_panoptic(tmp_path / "160906_band1", step=1)[0].frames) == 38


@pytest.mark.parametrize(
    "skeleton", [HUMAN36M, COCO17, MPII16, FINE_TUNED_MPII], ids=lambda s: s.name
)
def test_human36m_joins_poses_cameras_and_keypoints(tmp_path, skeleton):
    takes = datasets.read_human36m(dataset_fixtures.write_human36m(tmp_path, 6, skeleton))
    assert [take.name for take in takes[2:4]] == ["S9/Walking 1", "S11/Photo"]
    for take in takes:
        assert take.keypoint_skeleton == skeleton
        np.testing.assert_allclose(
            take.poses[:, 0], make_poses(HUMAN36M.joint_names, len(take.frames))
        )
        assert_keypoints_match_projection(take, make_poses(skeleton.joint_names, len(take.frames)))


def test_human36m_selects_takes_by_whole_name_components(tmp_path):
    dataset_fixtures.write_human36m(tmp_path)
    takes = datasets.read_human36m(tmp_path, ["s1", "S9/Walking"])
    assert [t.name for t in takes] == ["S1/Photo", "S1/Walking", "S1/Walking 1", "S9/Walking"]
    with pytest.raises(InputError, match="no take 'S5', only S1, S9, S11"):
        datasets.read_human36m(tmp_path, ["S5"])


def test_human36m_with_too_few_keypoint_frames_raises(tmp_path):
    (tmp_path / "short").mkdir()
    short = dataset_fixtures.write_human36m(tmp_path / "short", frames=2) / "data_2d_h36m_gt.npz"
    with pytest.raises(InputError, match=r"short.data_2d_h36m_gt.npz: S9/Photo needs 3 frames"):
        datasets.read_human36m(dataset_fixtures.write_human36m(tmp_path), keypoints=short)


def test_3dhp_defaults_to_the_test_set(tmp_path):
    dataset_fixtures.write_3dhp_studio(tmp_path / "S8/Seq1")
    dataset_fixtures.write_3dhp_test(tmp_path / "mpi_inf_3dhp_test_set/TS1", [0, 1, 0, 1, 1])
    poses = make_poses(HUMAN36M.joint_names, 5)
    assert identify_dataset(tmp_path) == "mpi-inf-3dhp"

    (take,) = datasets.read_mpi_inf_3dhp(tmp_path)
    assert (take.name, take.frames.tolist()) == ("TS1", [1, 3, 4])
    np.testing.assert_allclose(take.poses[:, 0], poses[[1, 3, 4]], atol=1e-6)

    (take,) = datasets.read_mpi_inf_3dhp(tmp_path, ["S8"])
    assert (take.name, len(take.views), take.up) == ("S8/Seq1", 14, (0, 1, 0))
    np.testing.assert_allclose(take.poses[:, 0], poses @ dataset_fixtures.Y_UP.T, atol=1e-5)
    assert_keypoints_match_projection(take.select_views(["8", "2"]), take.poses[:, 0])


@pytest.mark.parametrize("kept_fraction", [0, 0.4])
@pytest.mark.parametrize(
    "name",
    [
        "actorsGT.mat",
        "data_3d_h36m.npz",
        "data_2d_h36m_gt.npz",
        "camera-parameters.json",
        "annot.mat",
        "camera.calibration",
        "annot_data.mat",
        "body3DScene_00000100.json",
    ],
)
def test_truncated_file_raises_with_its_path(tmp_path, name, kept_fraction):
    dataset_fixtures.write_actors(tmp_path, np.ones((2, 4, 14, 3)))
    dataset_fixtures.write_human36m(tmp_path)
    dataset_fixtures.write_3dhp_studio(tmp_path / "S8/Seq1", views=3)
    dataset_fixtures.write_3dhp_test(tmp_path / "TS1", [1, 1])
    dataset_fixtures.write_panoptic(tmp_path / "dance", np.ones((1, 1, 19, 4)))
    (file,) = tmp_path.rglob(name)
    file.write_bytes(file.read_bytes()[: int(kept_fraction * file.stat().st_size)])
    with pytest.raises(InputError, match=rf"^\S*{name}: [^\n]+$"):
        datasets.read_shelf(tmp_path, None)
        datasets.read_human36m(tmp_path)
        datasets.read_mpi_inf_3dhp(tmp_path, ["S8", "TS1"])
        datasets.read_panoptic(tmp_path)
