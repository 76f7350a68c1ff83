"""The size of labeled bodies, relative to an adult's."""

import numpy as np
from numpy.typing import NDArray

ADULT_RADIUS = 0.5  # the joints' root-mean-square distance from their centroid, in metres
_ADULT_SIZES = (0.7, 1.4)


def measure_body_size(poses: NDArray) -> float:
    """Measure the size of bodies of any skeleton.

    Args:
        poses: (..., J, 3) in metres, NaN where absent.

    Returns:
        The median radius divided by `ADULT_RADIUS`, to two digits: about 0.1 for a hand. It is
        exactly 1 for bodies of about adult size, and if no pose has two distinct joints.
    """
    poses = np.asarray(poses, float).reshape(-1, *np.shape(poses)[-2:])
    is_labeled = np.isfinite(poses).all(-1, keepdims=True)
    counts = is_labeled.sum((1, 2))
    # The radius of a fragment would underestimate the body's.
    poses = np.where(is_labeled, poses, np.nan)[counts >= max(counts.max(initial=0) / 2, 2)]
    if not len(poses):
        return 1.0
    size = np.median(np.sqrt(np.nanvar(poses, 1).sum(-1))) / ADULT_RADIUS
    return (
        1.0 if size == 0 or min(_ADULT_SIZES) <= size <= max(_ADULT_SIZES) else float(f"{size:.2g}")
    )
