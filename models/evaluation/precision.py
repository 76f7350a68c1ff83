"""Average precision of 3D poses, as it is reported on CMU Panoptic."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .joint_metrics import compute_errors, is_present, masked_mean
from .thresholds import ADULT_THRESHOLDS, Thresholds


class APScore(NamedTuple):
    ap: dict[float, float]  # in percent, by the threshold in millimetres
    recall: dict[float, float]  # likewise, and at `Thresholds.match` too
    mpjpe: float  # in metres, over each label's first match within `Thresholds.match`


def score_ap(
    predicted: NDArray, scores: NDArray, truth: NDArray, thresholds: Thresholds = ADULT_THRESHOLDS
) -> APScore:
    """Compute average precision and recall.

    A pose is a true positive if its mean error over the labeled joints of its nearest label is
    below the threshold, and no higher-scoring pose has matched that label. A pose that lacks one
    of those joints is a false positive.

    Args:
        predicted: (F, P, J, 3) in metres, NaN where absent.
        scores: (F, P), which rank the predictions.
        truth: (F, T, J, 3) in metres, NaN where absent.
        thresholds: `ap` and `match` are used.

    Returns:
        AP and recall in percent, and the MPJPE in metres.
    """
    frame, slot = np.nonzero(is_present(predicted))
    order = np.argsort(-scores[frame, slot], kind="stable")
    frame, slot = frame[order], slot[order]
    errors = compute_errors(predicted[frame, slot, None], truth[frame])
    distances = np.nan_to_num(masked_mean(errors, ~np.isnan(errors), -1), nan=np.inf)
    distances = np.pad(distances, [(0, 0), (0, 1)], constant_values=np.inf)  # T may be 0
    label, error = frame * distances.shape[1] + distances.argmin(1), distances.min(1)
    label_count = int(is_present(truth).sum()) or np.nan

    def find_true_positives(threshold: float) -> NDArray:
        """Return the rank of the first pose that matches each label."""
        candidates = np.flatnonzero(error < threshold)
        return np.sort(candidates[np.unique(label[candidates], return_index=True)[1]])

    def compute_area(ranks: NDArray) -> float:
        precision = np.arange(1, len(ranks) + 1) / (ranks + 1)
        return 100 * float(np.maximum.accumulate(precision[::-1]).sum()) / label_count

    ranks = {mm: find_true_positives(mm / 1000) for mm in (*thresholds.ap, thresholds.match)}
    matched = error[ranks[thresholds.match]]
    return APScore(
        ap={mm: compute_area(ranks[mm]) for mm in thresholds.ap},
        recall={mm: 100 * len(found) / label_count for mm, found in ranks.items()},
        mpjpe=float(matched.mean()) if len(matched) else np.nan,
    )
