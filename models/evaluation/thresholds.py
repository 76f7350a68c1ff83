"""The distance thresholds of the metrics, for bodies of any size."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from ..data import measure_body_size
from ..datasets import Take

# Children, and skeletons without legs, are scored as adults are.
_MIN_HUMAN_BODY_SIZE = 0.4


class Thresholds(NamedTuple):
    """In millimetres. The defaults are the benchmarks', for adults."""

    pck: float = 150  # also the largest of AUC's
    ap: Sequence[float] = (25, 50, 75, 100, 125, 150)
    match: float = 500  # a label is found if a prediction's mean joint error is below this

    @classmethod
    def from_body_size(cls, body_size: float) -> Self:
        """Scale the defaults by `body_size`, which is relative to an adult's."""
        pck, ap, match = cls()
        return cls(
            round_threshold(body_size * pck),
            tuple(round_threshold(body_size * threshold) for threshold in ap),
            round_threshold(body_size * match),
        )


ADULT_THRESHOLDS = Thresholds()


def round_threshold(threshold: float) -> float:
    """Round to six digits, and convert a whole number to `int`: thresholds are printed as keys."""
    rounded = float(f"{threshold:g}")
    return int(rounded) if rounded.is_integer() else rounded


def measure_label_size(take: Take) -> float:
    """Return the body size by which the thresholds for `take` are scaled: 1 for people."""
    body_size = measure_body_size(take.poses)
    return 1.0 if take.skeleton.is_human and body_size >= _MIN_HUMAN_BODY_SIZE else body_size
