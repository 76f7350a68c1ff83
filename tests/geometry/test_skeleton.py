import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pose_kernels import Skeleton
from pose_kernels.geometry.skeleton import (
    BODY_25,
    BODY_25B,
    COCO17,
    HALPE26,
    HUMAN36M,
    PANOPTIC19,
    SHELF14,
    SKELETONS,
    convert_keypoints,
    convert_poses,
    find_skeleton,
    skeleton_of,
)

ALL_SKELETONS = list(SKELETONS.values())


def test_coco_joints_in_the_openpose_orders():
    body_25 = [0, 16, 15, 18, 17, 5, 2, 6, 3, 7, 4, 12, 9, 13, 10, 14, 11]
    assert BODY_25.get_indices(COCO17.joint_names) == body_25
    assert BODY_25B.get_indices(COCO17.joint_names) == list(range(17))
    panoptic = [1, 15, 17, 16, 18, 3, 9, 4, 10, 5, 11, 6, 12, 7, 13, 8, 14]
    assert PANOPTIC19.get_indices(COCO17.joint_names) == panoptic
    extra_names = ["head_top", "neck", "pelvis", "right_big_toe", "left_small_toe", "left_heel"]
    assert HALPE26.get_indices(extra_names) == [17, 18, 19, 21, 22, 24]


def test_mirror_indices_swap_sides():
    assert COCO17.mirror_indices == [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]
    assert Skeleton("asymmetric", ("left_hand", "tail")).mirror_indices == [0, 1]


@pytest.mark.parametrize("skeleton", ALL_SKELETONS, ids=lambda skeleton: skeleton.name)
def test_bones_are_symmetric_and_connect_every_joint(skeleton):
    bones = {frozenset(bone) for bone in skeleton.bones}
    assert bones == {frozenset(skeleton.mirror_indices[joint] for joint in bone) for bone in bones}
    connected = {0}
    for _ in bones:
        connected = connected.union(*(bone for bone in bones if bone & connected))
    assert connected == set(range(len(skeleton)))


def test_find_skeleton_ignores_case_and_punctuation():
    assert all(find_skeleton(skeleton.name.swapcase()) is skeleton for skeleton in ALL_SKELETONS)
    assert [*map(find_skeleton, ["body25b", "Halpe_26", "H36M"])] == [BODY_25B, HALPE26, HUMAN36M]


@pytest.mark.parametrize("make_array", [np.array, torch.tensor])
def test_conversion_derives_the_trunk_and_leaves_the_rest_missing(make_array):
    poses = make_array(np.random.default_rng(0).random((2, 17, 3)))
    poses[1, 11] = 0
    pelvis, spine, head = HUMAN36M.get_indices(["pelvis", "spine", "head_top"])
    converted = convert_poses(poses, COCO17, HUMAN36M)
    np.testing.assert_allclose(converted[:, pelvis], poses[:, 11:13].mean(1))
    np.testing.assert_allclose(converted[:, spine], poses[:, [5, 6, 11, 12]].mean(1))
    assert np.isnan(converted[:, head].tolist()).all()
    keypoints = convert_keypoints(poses, COCO17, HUMAN36M)
    assert keypoints[0, pelvis].tolist() == [*converted[0, pelvis, :2], poses[0, 11:13, 2].min()]
    assert not keypoints[1, [pelvis, spine]].any() and not keypoints[:, head].any()


@given(st.sampled_from(ALL_SKELETONS), st.sampled_from(ALL_SKELETONS))
def test_a_round_trip_keeps_the_shared_joints(source, target):
    poses = np.random.default_rng(0).random((len(source), 3))
    shared = source.get_indices(set(source.joint_names) & set(target.joint_names))
    round_trip = convert_poses(convert_poses(poses, source, target), target, source)
    assert len(shared) >= 12 and np.array_equal(round_trip[shared], poses[shared])


@pytest.mark.parametrize("skeleton", ALL_SKELETONS, ids=lambda skeleton: skeleton.name)
def test_skeleton_of_connects_extra_joints_to_coco(skeleton):
    assert skeleton_of(np.array(skeleton.joint_names)) is skeleton
    extended = skeleton_of([*dict.fromkeys(COCO17.joint_names + skeleton.joint_names), "racket"])
    assert {joint for bone in extended.bones for joint in bone} == set(range(len(extended) - 1))
    assert (5, 7) in extended.bones and extended.is_human


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match=r"COCO-17 requires shape \(\.\.\., 17, D\)"):
        convert_poses(np.zeros((25, 3)), COCO17, SHELF14)
    with pytest.raises(ValueError, match="Shelf has no nose"):
        SHELF14.get_indices(["left_hip", "nose"])
    with pytest.raises(ValueError, match="duplicate in joint_names"):
        Skeleton("duplicate", ("a", "a"))
    with pytest.raises(ValueError, match=r"bone index outside range\(2\)"):
        Skeleton("out of range", ("a", "b"), ((0, 2),))
