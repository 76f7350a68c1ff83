"""Per-joint errors, and the metrics computed from them.

`predicted` and `truth` are (..., J, 3) in metres. A joint that is NaN in `truth` is not scored, and
one that is NaN in `predicted` has an infinite error. `root` is the index of a joint to subtract
from both poses first.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .thresholds import ADULT_THRESHOLDS

PCK_THRESHOLD = ADULT_THRESHOLDS.pck / 1000
_AUC_THRESHOLD_COUNT = 31


def compute_errors(predicted: ArrayLike, truth: ArrayLike, root: int | None = None) -> NDArray:
    """Return the (..., J) distances from `predicted` to `truth`, relative to `root` if given."""
    predicted, truth = np.asarray(predicted), np.asarray(truth)
    if predicted.shape[-2:] != truth.shape[-2:] or truth.ndim < 2:
        raise ValueError(f"poses of shapes {predicted.shape} and {truth.shape} are incompatible")
    if root is not None:
        predicted, truth = (poses - poses[..., [root], :] for poses in (predicted, truth))
    errors = np.linalg.norm(predicted - truth, axis=-1)
    return np.where(np.isnan(errors) & np.isfinite(truth).all(-1), np.inf, errors)


def mpjpe(predicted: ArrayLike, truth: ArrayLike, root: int | None = None) -> float:
    """Return the mean per-joint position error, in the unit of the poses."""
    errors = compute_errors(predicted, truth, root)
    return float(masked_mean(errors, ~np.isnan(errors)))


def pck(
    predicted: ArrayLike,
    truth: ArrayLike,
    root: int | None = None,
    threshold: float = PCK_THRESHOLD,
) -> float:
    """Return the percentage of joints with an error below `threshold`, in metres."""
    return compute_pck(compute_errors(predicted, truth, root), threshold)


def auc(
    predicted: ArrayLike,
    truth: ArrayLike,
    root: int | None = None,
    threshold: float = PCK_THRESHOLD,
) -> float:
    """Return the mean of `pck` at 31 distances from 0 to `threshold`. Its maximum is 96.8."""
    return compute_auc(compute_errors(predicted, truth, root), threshold)


def compute_pck(errors: NDArray, threshold: float = PCK_THRESHOLD) -> float:
    return 100 * float(masked_mean(errors < threshold, ~np.isnan(errors)))


def compute_auc(errors: NDArray, threshold: float = PCK_THRESHOLD) -> float:
    distances = np.linspace(0, threshold, _AUC_THRESHOLD_COUNT)
    return float(np.mean([compute_pck(errors, distance) for distance in distances]))


def align(predicted: ArrayLike, truth: ArrayLike) -> NDArray:
    """Return `predicted` after a least-squares similarity fit to `truth`, without reflection."""
    predicted, truth = np.asarray(predicted, float), np.asarray(truth, float)
    is_valid = np.isfinite(predicted + truth).all(-1, keepdims=True)
    origin, center = (masked_mean(p, is_valid, -2)[..., None, :] for p in (predicted, truth))
    source = np.where(is_valid, predicted - origin, 0)
    target = np.where(is_valid, truth - center, 0)
    left, singular_values, right = np.linalg.svd(source.swapaxes(-1, -2) @ target)
    handedness = np.sign(np.linalg.det(left @ right))
    left[..., -1] *= handedness[..., None]
    singular_values[..., -1] *= handedness
    scale = singular_values.sum(-1) / np.square(source).sum((-1, -2)).clip(1e-30)
    return scale[..., None, None] * (predicted - origin) @ left @ right + center


def match_nearest(predicted: NDArray, truth: NDArray) -> tuple[NDArray, NDArray]:
    """Match each label of (F, T, J, 3) `truth` to the nearest of (F, P, J, 3) `predicted`.

    Returns:
        The matched poses (F, T, J, 3), and their mean distances (F, T) over the joints that both
        have. A distance is infinite if either pose is absent.
    """
    # Prepend an empty slot, which the labels match in a frame without predictions.
    predicted = np.pad(predicted, [(0, 0), (1, 0), (0, 0), (0, 0)], constant_values=np.nan)
    errors = compute_errors(predicted[:, :, None], truth[:, None])
    distances = np.nan_to_num(masked_mean(errors, np.isfinite(errors), -1), nan=np.inf)
    return np.take_along_axis(predicted, distances.argmin(1)[..., None, None], 1), distances.min(1)


def is_present(poses: NDArray) -> NDArray:
    """Return whether each of the (..., J, 3) `poses` has any finite joint."""
    return np.isfinite(poses).all(-1).any(-1)


def masked_mean(values: NDArray, mask: NDArray, axis: int | None = None) -> NDArray:
    """Return the mean of `values` where `mask` is true; NaN, without a warning, if none is."""
    with np.errstate(invalid="ignore"):
        return np.where(mask, values, 0).sum(axis, dtype=float) / mask.sum(axis)
