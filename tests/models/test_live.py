import copy
import pickle

import numpy as np
import pytest
import torch

from pose_kernels.geometry.skeleton import BODY_25, COCO17, HUMAN36M, convert_keypoints, skeleton_of
from pose_kernels.io import InputError
from pose_kernels.models.pipeline import MODELS, Pipeline, PoseEstimator, World
from tests.io.recordings import make_ring_cameras, simulate_recording
from tests.models.rig.simulation import RigRecording, euler_to_matrix

CAMERAS, POSES, KEYPOINTS = simulate_recording(make_ring_cameras(3), frame_count=2)
ANIMAL = skeleton_of(f"part{n}" for n in range(17))


def compute_errors(people, truth):
    """Return the (P,) distances from each true pose to the nearest estimate."""
    return (people.poses[:, None] - truth).norm(dim=-1).mean(-1).amin(0)


def test_poses_are_in_the_calibration_axes_with_stable_ids():
    angles, shift = (90, 0, 20), (300, -40, 2)
    cameras = (
        RigRecording.from_arrays(CAMERAS, KEYPOINTS).transform_world(1000, angles, shift).cameras
    )
    pipeline = Pipeline(cameras, World(0.001, tuple(euler_to_matrix(angles)[:, 2])))
    first, second = pipeline(KEYPOINTS[0]), pipeline(KEYPOINTS[1].flip(1).numpy())
    truth = (POSES[1] - torch.tensor(shift)) @ torch.tensor(euler_to_matrix(angles).T).float()
    assert compute_errors(second, truth).max() < 0.03
    assert first.track_id.tolist() == second.track_id.tolist() == [0, 1, 2]
    assert (first.poses - second.poses).norm(dim=-1).max() < 0.15
    assert (second.views == 3).all() and 0 < second.residual.mean() < 0.02
    assert pipeline(KEYPOINTS[0, :, :0]).poses.shape == (0, 17, 3)


def test_mouse_sized_bodies_are_estimated():
    cameras = RigRecording.from_arrays(CAMERAS, KEYPOINTS).transform_world(40).cameras
    pipeline = Pipeline(cameras, World(0.001, body=0.04), model="triangulate", skeleton=ANIMAL)
    people = pipeline(KEYPOINTS[0])
    assert pipeline.skeleton == ANIMAL and len(people.poses) == 3
    assert compute_errors(people, 0.04 * POSES[0]).max() < 0.001 and people.residual.mean() < 0.0005
    with pytest.raises(InputError, match=r"pass `model='triangulate'`"):
        Pipeline(cameras, World(0.001, body=0.04), skeleton=ANIMAL)


def test_extra_joints_are_triangulated_from_two_views():
    points = convert_keypoints(KEYPOINTS[0], COCO17, BODY_25)
    heel, toe, outlier = BODY_25.get_indices(["left_heel", "left_big_toe", "right_heel"])
    heels = POSES[0, :, 15] - torch.tensor([0.03, 0, 0.06])
    for joint, positions in (
        (heel, heels),
        (toe, heels),
        (outlier, heels - torch.tensor([0, 0, 0.9])),
    ):
        points[:, :, joint] = torch.nn.functional.pad(
            CAMERAS.project(positions)[0], (0, 1), value=0.9
        )
    points[1:, :, toe] = 0
    pipeline = Pipeline(CAMERAS, model="hourglass-gcn", skeleton=BODY_25, all_joints=True)
    people = pipeline(points)
    assert pipeline.skeleton.joint_names[:17] == COCO17.joint_names and len(pipeline.skeleton) == 25
    heel, toe, outlier = pipeline.skeleton.get_indices(["left_heel", "left_big_toe", "right_heel"])
    assert torch.cdist(people.poses[:, heel], heels).amin(0).max() < 0.005
    assert people.poses[:, [toe, outlier]].isnan().all() and not people.confidence[:, toe].any()
    assert people.views[0, [heel, toe]].tolist() == [3, 1]


@pytest.mark.parametrize(
    ("model", "expected"), [("hourglass-gcn", COCO17), ("triangulate", HUMAN36M)]
)
def test_skeleton_without_face_joints(model, expected):
    pipeline = Pipeline(CAMERAS, model=model, skeleton=HUMAN36M)
    people = pipeline(convert_keypoints(KEYPOINTS[0], COCO17, HUMAN36M))
    limbs = people._replace(poses=people.poses[:, expected.get_indices(COCO17.joint_names[5:])])
    assert pipeline.skeleton == expected and compute_errors(limbs, POSES[0, :, 5:]).max() < 0.03


def test_invalid_arguments_raise():
    pipeline = Pipeline(CAMERAS, model="triangulate")
    pipeline(KEYPOINTS[0], 5)
    with pytest.raises(ValueError, match="frame must increase, got 5 after 5"):
        pipeline(KEYPOINTS[0], 5)
    with pytest.raises(ValueError, match=r"COCO-17 keypoints must be \(V, N, 17, 3\)"):
        pipeline(np.zeros((3, 1, 25, 3)))
    with pytest.raises(ValueError, match=r"model must be one of ctp.*, got 'best'"):
        Pipeline(CAMERAS, model="best")
    with pytest.raises(InputError, match="device must be cpu, cuda or cuda:INDEX, got 'meta'"):
        Pipeline(CAMERAS, device="meta")


@pytest.mark.parametrize("scale", [100, 1000])
@pytest.mark.parametrize("world", [None, World(up=(0, -1, 0))])
def test_rig_that_is_not_in_metres_raises(scale, world):
    stereo = CAMERAS.select([0, 0])
    stereo = stereo.replace(t=stereo.t + torch.tensor([[0, 0, 0], [0.4, 0, 0]]))
    for cameras in (CAMERAS, stereo):
        with pytest.raises(InputError, match=r"unit is not metres.*World\(unit=0.001\)"):
            Pipeline(cameras.replace(t=scale * cameras.t), world, model="triangulate")


def test_copies_continue_independently():
    pipeline = Pipeline(CAMERAS)
    pipeline(KEYPOINTS[0, :, 1:])
    copies = [pickle.loads(pickle.dumps(pipeline)), copy.deepcopy(pipeline)]
    expected = pipeline(KEYPOINTS[1], 1)
    for duplicate in copies:
        torch.testing.assert_close(duplicate(KEYPOINTS[1], 1), expected)


def test_results_can_be_edited_without_affecting_tracks_or_input():
    pipeline, keypoints = Pipeline(CAMERAS, model="hourglass-gcn"), KEYPOINTS[0] * 1
    keypoints[..., 2] *= 100
    for field in (*pipeline(keypoints), *PoseEstimator(CAMERAS)(KEYPOINTS[0])):
        field += 50
    assert (keypoints[..., 2] == 80).all() and pipeline(keypoints).track_id.tolist() == [0, 1, 2]


@pytest.mark.parametrize("model", MODELS)
def test_default_dtype_does_not_affect_the_result(model):
    keypoints = KEYPOINTS[0, :, :1]
    expected = Pipeline(CAMERAS, model=model)(keypoints)
    torch.set_default_dtype(torch.float64)
    try:
        actual = Pipeline(CAMERAS, model=model)(keypoints.double())
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_confidences_are_normalized_per_camera():
    pipeline, keypoints = Pipeline(CAMERAS, model="triangulate"), KEYPOINTS.clone()
    keypoints[1, :, :, 9, 2] = 0.01
    keypoints[..., 2] *= torch.tensor([0.03, 1, 100]).view(3, 1, 1)
    first, second = map(pipeline, keypoints)
    assert compute_errors(first, POSES[0]).max() < 0.015 and first.confidence.min() > 0.7
    assert second.poses[:, 9].isnan().all() and not second.views[:, 9].any()


def test_person_without_confident_keypoints_is_left_out():
    pipeline, keypoints = Pipeline(CAMERAS, model="hourglass-gcn"), KEYPOINTS[0].clone()
    keypoints[:, 0, :, 2] = 0.02
    people = pipeline(keypoints)
    assert len(people.poses) == 2 and compute_errors(people, POSES[0, 1:]).max() < 0.03
