"""The rows of a TRC file, which has a constant rate, for frame numbers with any spacing."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A median spacing of this many common divisors indicates timestamps with jitter.
_MIN_JITTERED_SPACING = 4
_MAX_REGULAR_SPACING = 1.5  # in median spacings; longer ones are left out of the mean period
_MAX_DELAY = 0.75  # in periods; a frame that is later than this follows a dropped one
_MAX_FIRST_NUMBER = 2**30  # OpenSim reads Frame# as int32


class RowGrid(NamedTuple):
    frames: NDArray  # (F,) ascending frame numbers
    row_numbers: NDArray  # (F,) each frame's Frame#
    period: float  # in frames per row

    def interpolate_frames(self, row_numbers: NDArray) -> NDArray:
        """Return the frame number of each row, which is exact for the rows of `frames`."""
        return np.interp(row_numbers, self.row_numbers, self.frames)


def make_row_grid(frames: NDArray) -> RowGrid:
    """Give each frame a row, and leave rows free for dropped frames.

    Every nth frame gives a lower rate instead of a gap after each row. So do timestamps, whose
    rows are only nominally periodic.
    """
    frames = np.unique(frames).astype(np.int64)
    spacings = np.diff(frames)
    divisor = int(np.gcd.reduce(spacings)) or 1
    row_counts, period = spacings // divisor, float(divisor)
    if len(spacings) and np.median(row_counts) >= _MIN_JITTERED_SPACING:
        is_regular = spacings < _MAX_REGULAR_SPACING * np.median(spacings)
        row_counts = (spacings / spacings[is_regular].mean() + 1 - _MAX_DELAY).astype(int).clip(1)
        period = float(spacings.sum() / row_counts.sum())
    first_number = int(frames[0] // period) + 1
    first_number = first_number if first_number < _MAX_FIRST_NUMBER else 1
    return RowGrid(frames, np.cumsum([first_number, *row_counts]), period)
