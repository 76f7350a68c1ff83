"""Detection of mirrored videos.

A mirror image can be nearly consistent with the other views: level cameras have nearly horizontal
epipolar lines. So each flip is judged against the residual that it leaves, not a fixed threshold.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from pose_kernels.geometry import Skeleton

from .bones import compute_bone_error
from .correspondences import MAX_CONSISTENT_LEVEL, compute_levels
from .repairs import Repair, transform_pixels
from .sample import View, format_cameras, nanmean

_MIN_GAIN = np.log(1.3)
_CHANCE_GAIN = 2  # divided by the joint count: a few joints can fit a flip by chance
_AMBIGUOUS_GAIN = 0.08  # a camera with this much less than the best one is named too
_MAX_BONE_ERROR_RATIO = 1.3  # a flip can also undo a pan, but it then deforms the bodies
_DIRECTIONS = ("left to right", "top to bottom")


def find_mirroring(
    views: Sequence[View],
    partners: Sequence[Sequence[int]],
    names: Sequence[str],
    skeleton: Skeleton,
) -> Repair | None:
    """Return the flip of one camera, or of all, that most lowers the residual, if by enough."""
    indices = range(len(views))
    levels = compute_levels(views, partners, indices)
    groups = [*([index] for index in indices if partners[index]), list(indices)]
    results = []
    for (direction, flipped), group in product(_generate_flips(views, skeleton), groups):
        repair = Repair(direction, {index: flipped[index] for index in group})
        after = compute_levels(repair.apply(views), partners, group)
        gain = nanmean((levels[:, group] - after).ravel())
        if gain > 0 and nanmean(after.ravel()) < MAX_CONSISTENT_LEVEL:
            results.append((gain, group, repair))
    if not results:
        return None
    best_gain, group, repair = max(results, key=lambda x: x[0])
    if best_gain < _MIN_GAIN + _CHANCE_GAIN / len(skeleton):
        return None
    bone_errors = [compute_bone_error(x, partners, skeleton) for x in (views, repair.apply(views))]
    if bone_errors[1] > _MAX_BONE_ERROR_RATIO * bone_errors[0]:
        return None
    close = {x[0] for gain, x, _ in results if len(x) == 1 and gain > best_gain - _AMBIGUOUS_GAIN}
    cameras = format_cameras(names, sorted(close), conjunction="or") if close else "every camera"
    return repair._replace(cause=f"the video of {cameras} is mirrored {repair.cause}. Flip it back")


def _generate_flips(views: Sequence[View], skeleton: Skeleton) -> Iterator[tuple[str, list[View]]]:
    """A detector exchanges the sides' labels in a mirror image; flipped coordinates keep them."""
    for axis, direction in enumerate(_DIRECTIONS):
        mask = np.eye(2)[axis]
        flipped = [
            transform_pixels(view, np.diag(1 - 2 * mask), mask * view.camera.image_size[0].numpy())
            for view in views
        ]
        yield direction, flipped
        if (order := skeleton.mirror_indices) != sorted(order):
            yield direction, [View(view.camera, view.points[:, :, order]) for view in flipped]
