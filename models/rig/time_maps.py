"""Maps from one camera's frames to the others', and their descriptions.

Times are in ticks, the recording's usual step between frame numbers: some recordings hold only
every nth frame, or are numbered by timestamps.
"""

from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .intervals import FaultExtent, format_extent

_FRAME_RATES = (30, 60, 25, 50, 24, 120, 100, 15, 20)  # the most common first
_MAX_RATE_RATIO = 4
_RATE_TOLERANCE = 0.1  # relative, in the ratio's logarithm
# Each ratio of two frame rates, with its most common example.
COMMON_RATES = {
    a / b: (a, b)
    for a, b in reversed([*permutations(_FRAME_RATES, 2)])
    if max(a / b, b / a) <= _MAX_RATE_RATIO
}


class TimeMap(NamedTuple):
    """A camera's tick t shows the reference's tick `rate * t + offset`."""

    offset: float
    rate: float = 1


class TimingFault(NamedTuple):
    view: int
    time_map: TimeMap
    extent: FaultExtent

    @property
    def is_constant_lag(self) -> bool:
        return self.time_map.rate == 1 and not (self.extent.has_start or self.extent.has_end)

    def describe(self, names: Sequence[str], frames: NDArray) -> str:
        """Return the message, given the cameras' `names` and the (F,) frame numbers."""
        view, (offset, rate), extent = self
        camera = f"camera {names[view]!r}"
        if rate != 1:
            others = f"camera {names[1 - view]!r}" if len(names) == 2 else "the others"
            ratio, example = 1 / rate, ""
            common = min(COMMON_RATES, key=lambda common: abs(np.log(common * rate)))
            if abs(np.log(common * rate) / np.log(common)) < _RATE_TOLERANCE:
                ratio = common
                example = ", as {} against {} frames per second".format(*COMMON_RATES[common])
            return (
                f"{camera} has another frame rate: about {ratio:.4g} times that of {others}"
                f"{example}. Resample its video or its keypoints"
            )
        lag = round(-offset * np.median(np.diff(frames)))
        count = f"{abs(lag)} frame{'s' * (abs(lag) != 1)}"
        mapping = f"its frame n{lag:+d} shows the others' frame n"
        if extent.has_start and not extent.has_end:
            problem = f"is missing {count}" if lag < 0 else f"repeats {count}"
            first = frames[extent.rows.start]
            return f"{camera} {problem} at about frame {first}: from there, {mapping}"
        return f"{camera} is out of sync by {count}{format_extent(extent, frames)}: {mapping}"


def compute_ticks(frames: NDArray) -> NDArray:
    """Return the (F,) times of ascending frame numbers, from 0."""
    steps = np.diff(frames)
    return np.r_[0, np.rint(steps / np.median(steps)).clip(1).cumsum()].astype(int)
