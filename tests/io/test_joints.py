import numpy as np
import pytest

from pose_kernels.geometry.skeleton import (
    BODY_25,
    BODY_25B,
    COCO17,
    HALPE26,
    HUMAN36M,
    SKELETONS,
    WHOLEBODY23,
    Skeleton,
    convert_keypoints,
)
from pose_kernels.io import InputError, read_keypoints
from tests.io.recordings import make_ring_cameras, simulate_recording
from tests.io.writers import write_keypoints

CAMERAS = ["0", "1", "2"]
POINTS = simulate_recording(make_ring_cameras(3), frame_count=2).keypoints.numpy()


def read_points(directory, points, names=None, **options):
    named = {} if names is None else {"joint_names": names}
    np.savez(directory / "all.npz", keypoints=points, **named)
    return read_keypoints(directory / "all.npz", CAMERAS[: points.shape[1]], **options)


def detect_skeleton(directory, points):
    try:
        return read_points(directory, points).skeleton
    except InputError as error:
        assert "pass `skeleton=NAME`, or `skeleton='other'`" in str(error)
        return None


@pytest.mark.parametrize("skeleton", SKELETONS.values(), ids=SKELETONS)
def test_each_skeleton_is_detected_and_an_upper_body_is_not_misclassified(tmp_path, skeleton):
    assert detect_skeleton(tmp_path, convert_keypoints(POINTS, COCO17, skeleton)) == skeleton
    upper = convert_keypoints(POINTS * (np.arange(17) < 13)[:, None], COCO17, skeleton)
    is_unambiguous = skeleton in (COCO17, BODY_25, BODY_25B)
    assert detect_skeleton(tmp_path, upper) in ([skeleton] if is_unambiguous else [skeleton, None])


@pytest.mark.parametrize(
    ("directory", "cameras", "source"),
    [("shelf/openpose_body25", "024", BODY_25), ("pose2sim/pose", "124", BODY_25B)],
)
def test_real_detections_are_identified_in_every_joint_order(
    tmp_path, data_dir, directory, cameras, source
):
    real = read_keypoints(data_dir / directory, list(cameras))
    assert real.skeleton == source
    for skeleton in SKELETONS.values():
        assert (
            detect_skeleton(tmp_path, convert_keypoints(real.points, source, skeleton)) == skeleton
        )


@pytest.mark.parametrize("count", [14, 17, 25, 26])
def test_ambiguous_skeleton_raises(tmp_path, count):
    points = np.random.default_rng(0).random((9, 3, 2, count, 3)) * [900, 700, 1]
    assert detect_skeleton(tmp_path, points) is None
    assert (
        read_points(tmp_path, points, skeleton="other").skeleton.joint_names[-1]
        == f"joint_{count - 1}"
    )


def test_requested_skeleton_is_validated(tmp_path):
    assert read_points(tmp_path, POINTS, skeleton="coco_17").notes == ()
    mismatched = read_points(tmp_path, POINTS, skeleton="h36m")
    assert mismatched.skeleton == HUMAN36M and "match COCO-17" in mismatched.notes[0]
    with pytest.raises(InputError, match="17 joints, and BODY_25 has 25"):
        read_points(tmp_path, POINTS, skeleton=BODY_25)
    with pytest.raises(InputError, match=r"`skeleton`: unknown skeleton 'squid': .* of COCO-17"):
        read_points(tmp_path, POINTS, skeleton="squid")


@pytest.mark.parametrize(
    ("other", "message"),
    [(BODY_25B, "BODY_25B in 0_json and BODY_25 in 2"), (COCO17, "17 joints in 0_json and 25")],
)
def test_mixed_skeletons_raise(tmp_path, other, message):
    for skeleton, view_count in [(BODY_25, 3), (other, 1)]:
        points = convert_keypoints(POINTS[:, :view_count], COCO17, skeleton)
        write_keypoints(tmp_path, "openpose", CAMERAS[:view_count], points, skeleton)
    with pytest.raises(InputError, match=message):
        read_keypoints(tmp_path, CAMERAS)


@pytest.mark.parametrize(("count", "body"), [(133, WHOLEBODY23), (135, BODY_25B), (136, HALPE26)])
def test_whole_body_models_are_reduced_to_body_joints(tmp_path, count, body):
    points = convert_keypoints(POINTS, COCO17, body)
    whole_body = np.concatenate([points, np.ones((2, 3, 3, count - len(body), 3))], -2)
    for names in (None, [*body.joint_names, *(f"face-{j}" for j in range(len(body), count))]):
        keypoints = read_points(tmp_path, whole_body, names)
        assert keypoints.skeleton == body and np.array_equal(keypoints.points, points)
        assert f"Skipped hands and face, {count - len(body)} joints" in keypoints.notes[0]


@pytest.mark.parametrize("template", ["{S}{Part}", "{Side} {Part}", "{part}_{s}", "{Part}{Side}"])
def test_common_spellings_are_canonicalized(tmp_path, template):
    def format_name(name):
        side, _, part = name.partition("_")
        words = {"s": side[0], "S": side[0].upper(), "Side": side.title(), "Part": part.title()}
        return template.format(part=part, **words) if part else name.upper()

    assert (
        read_points(tmp_path, POINTS, list(map(format_name, COCO17.joint_names))).skeleton == COCO17
    )


def test_mmpose_names_map_to_human36m(tmp_path):
    mmpose_names = {"pelvis": "root", "upper_neck": "neck_base", "head_top": "head"}
    names = [mmpose_names.get(name, name).replace("ankle", "foot") for name in HUMAN36M.joint_names]
    assert read_points(tmp_path, POINTS, names).skeleton == HUMAN36M


def test_custom_joint_order_keeps_its_bones(tmp_path):
    names = (*COCO17.joint_names[:0:-1], "racket")
    skeleton = read_points(tmp_path, POINTS, names).skeleton
    assert skeleton.joint_names == names and skeleton.is_human
    assert tuple(skeleton.get_indices(["left_knee", "left_ankle"])) in skeleton.bones


def test_different_joint_names_across_cameras_raise(tmp_path):
    for camera, last in [("0", "tail"), ("1", "paw")]:
        skeleton = Skeleton("mouse", ("snout", last))
        write_keypoints(tmp_path, "deeplabcut", [camera], POINTS[:, :1, :, :2], skeleton)
    with pytest.raises(InputError, match=r"1DLC.*0DLC.*'paw'"):
        read_keypoints(tmp_path, CAMERAS)


@pytest.mark.parametrize("count", [68, 133])
def test_other_skeleton_keeps_all_joints_and_is_not_human(tmp_path, count):
    points = np.random.default_rng(0).uniform([9, 9, 0.6], [900, 700, 1], (2, 3, 1, count, 3))
    human_names = [*WHOLEBODY23.joint_names, *map(str, range(len(WHOLEBODY23), count))]
    for names in (None, human_names):
        keypoints = read_points(tmp_path, points, names, skeleton="other")
        assert np.array_equal(keypoints.points, points.astype(np.float32))
        assert not keypoints.skeleton.is_human


@pytest.mark.parametrize(
    ("extra", "is_human"),
    [
        ("TailBase", False),
        ("snout", False),
        ("L_hindpaw", False),
        ("tailbone", True),
        ("swing", True),
    ],
)
def test_animal_parts_rule_out_a_human_and_keep_the_names(tmp_path, extra, is_human):
    names = (extra, *(name.title() for name in COCO17.joint_names[1:]))
    skeleton = read_points(tmp_path, POINTS, names).skeleton
    assert skeleton.is_human == is_human and (skeleton.joint_names == names) != is_human


def test_named_joints_are_reordered_to_the_requested_skeleton(tmp_path):
    keypoints = read_points(
        tmp_path, POINTS[..., ::-1, :], COCO17.joint_names[::-1], skeleton="coco"
    )
    assert keypoints.skeleton == COCO17 and np.array_equal(keypoints.points, POINTS)


def test_unidentified_joints_offer_every_skeleton_of_their_count(tmp_path):
    with pytest.raises(InputError, match="Shelf or CrowdPose or AI-Challenger"):
        read_points(tmp_path, np.full((1, 2, 14, 2), 50))
