import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import procrustes
from scipy.spatial.transform import Rotation

from pose_kernels.geometry.skeleton import COCO17, SHELF14
from pose_kernels.models.datasets import Take
from pose_kernels.models.evaluation import (
    align,
    auc,
    mpjpe,
    pck,
    score_ap,
    score_pcp,
    to_campus_joints,
    to_shelf_joints,
)
from pose_kernels.models.evaluation.inference import predict_take
from tests.io.recordings import make_ring_cameras, simulate_recording

# All joints on a line, 1 m apart, so that each limb bone is 1 m long.
POSE = np.arange(14.0)[:, None] * [1, 0, 0]
UP = np.array([0, 0, 1.0])
seeds = st.integers(0, 2**32)


@pytest.mark.parametrize(("ankle_error", "pcp"), [(0.99, 100), (1.01, 90), (np.nan, 90)])
def test_pcp_threshold_is_half_the_part_length(ankle_error, pcp):
    predicted = np.stack([POSE + 50, POSE])
    predicted[1, 0, 2] = ankle_error
    score = score_pcp(predicted[None], POSE[None, None])
    assert score.pcp.tolist() == [pcp]
    assert {name for name, values in score.parts.items() if values < 100} <= {"lower legs"}
    assert score.limb_error == pytest.approx(np.nan_to_num(ankle_error) / 12)
    assert score.limb_pck == pytest.approx(100 * 11 / 12)
    assert score.people_per_frame == 2


def test_pcp_counts_false_negatives_and_ignores_false_positives():
    absent = POSE * np.nan
    predicted, truth = np.array([[POSE], [absent], [POSE]]), np.array([[POSE], [POSE], [absent]])
    score = score_pcp(predicted, truth)
    assert (score.pcp.tolist(), score.labelled, score.found) == ([50], 2, 1)
    assert score_pcp(predicted[:, :0], truth).pcp.tolist() == [0]


def test_head_joints_are_derived_from_the_face():
    pose = np.zeros((17, 3))
    pose[0], pose[3:5] = [0.16, 0, 0.16], [0, 0, 0.16]
    np.testing.assert_allclose(
        to_shelf_joints(pose, COCO17)[12:], [[0.06, 0, 0.08], [0.09, 0, 0.24]]
    )
    np.testing.assert_allclose(to_campus_joints(pose, COCO17)[12:], [[0, 0, 0.08], [0, 0, 0.24]])
    assert (to_shelf_joints(POSE, SHELF14) == POSE).all()


def test_mpjpe_pck_and_auc_of_known_errors():
    truth = POSE[:4]
    predicted = truth + np.outer([0.001, 0.052, 0.149, 0.151], UP)
    assert mpjpe(predicted, truth) == pytest.approx(0.08825)
    assert mpjpe(predicted + 7, truth, root=0) == pytest.approx(0.08725)
    assert (pck(predicted, truth), pck(predicted, truth, threshold=0.05)) == (75, 25)
    assert auc(predicted, truth) == pytest.approx(100 * (30 + 20 + 1 + 0) / (4 * 31))


def test_missing_prediction_is_wrong_and_missing_label_is_ignored():
    incomplete = POSE[:4].copy()
    incomplete[1] = np.nan
    assert (mpjpe(incomplete, POSE[:4]), pck(incomplete, POSE[:4])) == (np.inf, 75)
    assert (mpjpe(POSE[:4], incomplete), pck(POSE[:4], incomplete)) == (0, 100)
    with pytest.raises(ValueError, match="shapes"):
        mpjpe(POSE[:1], POSE)


@given(seeds)
def test_align_matches_scipy_procrustes_without_reflection(seed):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(17, 3))
    transformed = (
        3 * Rotation.random(random_state=rng).apply(truth + 0.1 * rng.normal(size=(17, 3))) + 5
    )
    spread = np.square(truth - truth.mean(0)).sum()
    residual = np.square(align(transformed, truth) - truth).sum() / spread
    assert residual == pytest.approx(procrustes(truth, transformed)[2])
    assert mpjpe(align(-truth, truth), truth) > 0.3
    incomplete = 2 * truth + 1
    incomplete[3] = np.nan
    np.testing.assert_allclose(
        align(incomplete, truth), np.where(np.isnan(incomplete), np.nan, truth)
    )


def test_ap_is_the_area_under_the_precision_envelope():
    truth = np.stack([POSE, POSE + 9, POSE + 20, POSE + 40])[None]
    # By descending score: a match, its duplicate, a match at 50 mm, a match, a match at 500 mm.
    predicted = (
        truth[:, [0, 0, 1, 2, 3]] + np.array([10, 0, 40, 10, 300])[:, None, None] * UP / 1000
    )
    score = score_ap(predicted, np.array([[0.9, 0.8, 0.7, 0.6, 0.5]]), truth)
    assert score.ap[25] == pytest.approx(100 * (1 + 2 / 4) / 4)
    assert score.ap[50] == score.ap[150] == pytest.approx(100 * (1 + 3 / 4 + 3 / 4) / 4)
    assert (score.recall[25], score.recall[50], score.recall[500]) == (50, 75, 100)
    assert score.mpjpe == pytest.approx(0.09)
    assert score_ap(predicted[:, :0], np.zeros((1, 0)), truth).ap[150] == 0


@given(seeds)
def test_ap_matches_a_sequential_reference(seed):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(6, 3, 1, 3)) + POSE
    predicted = truth[:, rng.integers(0, 3, 5)] + 0.05 * rng.normal(size=(6, 5, 1, 3))
    truth[:, 1:][rng.random((6, 2)) < 0.3] = truth[rng.random((6, 3, 14)) < 0.1] = np.nan
    predicted[rng.random((6, 5)) < 0.3] = np.nan
    scores = rng.random((6, 5))
    matched, precision, is_true_positive = set(), [], []
    for frame, slot in zip(*np.unravel_index(np.argsort(-scores, None), (6, 5)), strict=True):
        if np.isfinite(pose := predicted[frame, slot]).all():
            labels = [n for n in range(3) if np.isfinite(truth[frame, n]).any()]
            error, label = min((mpjpe(pose, truth[frame, n]), n) for n in labels)
            is_true_positive.append(error < 0.075 and (frame, label) not in matched)
            matched |= {(frame, label)} if is_true_positive[-1] else set()
            precision.append(len(matched) / len(is_true_positive))
    area = sum(max(precision[rank:]) for rank in np.flatnonzero(is_true_positive))
    expected = 100 * area / np.isfinite(truth).any((2, 3)).sum()
    assert score_ap(predicted, scores, truth).ap[75] == pytest.approx(expected)


def test_inference_normalizes_confidences_and_invents_no_joint():
    cameras, poses, keypoints = simulate_recording(make_ring_cameras(2), 2, [(0, 0, 0)])
    keypoints = keypoints[:, :, 0].numpy()
    keypoints[:, 0, :, 2] *= 0.03
    keypoints[:, 1, 9] = 0
    take = Take("take", np.arange(2), poses.numpy(), COCO17, views=("a", "b"), cameras=cameras)
    (prediction,) = predict_take(take._replace(keypoints=keypoints, keypoint_skeleton=COCO17))
    errors = np.linalg.norm(prediction.poses - take.poses, axis=-1)
    assert np.isnan(errors[..., 9]).all() and np.delete(errors, 9, -1).max() < 0.04
