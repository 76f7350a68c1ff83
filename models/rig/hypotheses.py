"""Geometric faults as hypotheses about an `Adjustment`'s parameters, ranked by Bayes factor.

Under the null hypothesis every camera has the small errors of a usable calibration. A fault frees
some parameters of one camera, or of all. Evidence is twice the log Bayes factor.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .adjustment import (
    PAN_TILT,
    PARAMETER_COUNT,
    RADIAL,
    ROLL,
    SHIFT,
    TRANSLATION,
    ZOOM,
    Adjustment,
)
from .sample import format_cameras

_MIN_EVIDENCE = 15
_AMBIGUOUS_EVIDENCE = 6  # a camera with this much less than the best one is named too
_MIN_RAY_SHIFT = 0.04  # in body radii; a smaller correction hardly changes the poses
_MAX_NOISE = 0.1  # in body radii; above it the fit has not explained the residual
_GROSS_RAY_SHIFT = 0.6  # in body radii; false matches can mimic a larger correction
_MAX_FAULTS = 3
_GENERIC_DISCOUNT = 0.85  # parameters of all cameras also absorb the errors of the linearization
_DETECTOR_DRIFT = 0.025  # in body radii: a detector's bias changes as people turn
_BASELINE_STD_RATIO = 3  # a calibration's errors before a change may exceed the usual ones

NO_SHARED_FRAME = (
    "the cameras share no world frame: no majority of them agrees on where the people are. "
    "Calibrate the extrinsics of all cameras to one origin"
)
_MOVED = "it has moved since, or its images are cropped"


class Cause(NamedTuple):
    parameters: list[int]
    message: str  # with the fields `cameras`, `degrees` and `zoom`
    is_distinct: bool = False  # another resolution could not be mistaken for it


_ROTATION = Cause(
    PAN_TILT + ROLL,
    "{cameras} points about {degrees:.0f} degrees away from its calibrated direction: " + _MOVED,
    is_distinct=True,
)
_CROP = _ROTATION._replace(parameters=SHIFT)
_DISPLACEMENT = Cause(
    PAN_TILT + ROLL + TRANSLATION,
    "{cameras} is not at its calibrated position: it has moved since, its images are cropped, "
    "or it has another origin",
)
_ZOOM = Cause(
    SHIFT + ZOOM,
    "the images of {cameras} are about {zoom:.2f} times the calibrated scale: they are zoomed, "
    "cropped, or from another resolution",
)
_LENS = Cause(
    RADIAL,
    "the lens distortion of {cameras} is missing from the calibration, or wrong. "
    "Calibrate the distortion coefficients",
    is_distinct=True,
)
_SEPARATE_ORIGINS = Cause(_DISPLACEMENT.parameters, NO_SHARED_FRAME)
_CAMERA_CAUSES = (_ROTATION, _CROP, _DISPLACEMENT, _ZOOM, _LENS)


class Hypothesis(NamedTuple):
    cause: Cause
    views: list[int]
    evidence: float
    values: NDArray  # (len(views), K): the most probable correction
    is_reliable: bool  # false matches could not explain it
    alternatives: tuple[int, ...] = ()  # cameras, these included, that explain the data as well

    @property
    def degrees(self) -> float:
        return float(np.degrees(np.linalg.norm(self.values[0, PAN_TILT + ROLL + SHIFT])))

    def describe(self, names: Sequence[str]) -> str:
        cameras = format_cameras(names, self.views)
        if self.alternatives:
            cameras = format_cameras(names, self.alternatives, conjunction="or")
        zoom = np.exp(-self.values[:, ZOOM].mean())
        return self.cause.message.format(cameras=cameras, degrees=self.degrees, zoom=zoom)


def find_constant_faults(adjustment: Adjustment) -> list[Hypothesis]:
    """Return the faults of a minority of the cameras, or else the one that all cameras share."""
    if adjustment.noise > _MAX_NOISE:
        return []
    view_count, covariance = len(adjustment.stds), np.diag(adjustment.stds.ravel() ** 2)
    null = _Likelihood(adjustment, adjustment.information, adjustment.gradient)
    null = likelihood = null.marginalize(covariance)
    faults: list[Hypothesis] = []
    while len(faults) < _MAX_FAULTS and (fault := likelihood.find_faulty_camera(_CAMERA_CAUSES)):
        if any(fault.views == earlier.views for earlier in faults):
            break
        faults.append(fault)
        freed = np.zeros_like(adjustment.stds)
        freed[np.ix_(fault.views, fault.cause.parameters)] = 1
        likelihood = likelihood.marginalize(np.diag((freed * adjustment.fault_stds).ravel() ** 2))
    views = list(range(view_count))
    candidates = [
        null.test(_LENS, views),
        *(null.test(x, views, is_tied=True) for x in (_LENS, _ZOOM)),
    ]
    if view_count > 2:
        candidates.append(null.test(_SEPARATE_ORIGINS, views))
    shared = max(candidates, key=lambda hypothesis: hypothesis.evidence)
    # Each further camera must add `_MIN_EVIDENCE`, or enough of them would explain any fault.
    evidence = sum(fault.evidence - _MIN_EVIDENCE for fault in faults)
    faults = [shared] if _GENERIC_DISCOUNT * shared.evidence - _MIN_EVIDENCE > evidence else faults
    # False matches distort the whole fit, so one unreliable fault discredits the others.
    if not all(fault.is_reliable for fault in faults):
        return []
    if len(faults) > 1 and all(fault.cause is _LENS and not fault.alternatives for fault in faults):
        return [null.test(_LENS, sorted(fault.views[0] for fault in faults))]
    return faults


def find_change(baseline: Adjustment, changed: Adjustment) -> Hypothesis | None:
    """Return the camera that has moved from the frames of `baseline` to those of `changed`."""
    if changed.noise > _MAX_NOISE:
        return None
    prior = np.diag((_BASELINE_STD_RATIO * baseline.stds.ravel()) ** -2.0)
    covariance = np.linalg.inv(baseline.information + prior)
    gradient = changed.gradient - changed.information @ covariance @ baseline.gradient
    drift = np.zeros_like(changed.stds)
    drift[:, PAN_TILT] = _DETECTOR_DRIFT**2 / changed.effects[:, PAN_TILT, PAN_TILT].clip(1)
    likelihood = _Likelihood(changed, changed.information, gradient)
    return likelihood.marginalize(covariance + np.diag(drift.ravel())).find_faulty_camera(
        [_ROTATION]
    )


class _Likelihood(NamedTuple):
    adjustment: Adjustment
    information: NDArray
    gradient: NDArray

    def marginalize(self, covariance: NDArray) -> "_Likelihood":
        """Integrate out an unknown zero-mean error of the parameters with this `covariance`."""
        system = np.eye(len(covariance)) + self.information @ covariance
        solved = np.linalg.solve(system, np.c_[self.information, self.gradient])
        return _Likelihood(self.adjustment, solved[:, :-1], solved[:, -1])

    def test(self, cause: Cause, views: list[int], is_tied: bool = False) -> Hypothesis:
        """Return the hypothesis that `views` have this fault, with no evidence if it is minor.

        If `is_tied`, they have it to the same degree, as cameras of one model do.
        """
        index = (PARAMETER_COUNT * np.array(views)[:, None] + cause.parameters).ravel()
        basis = np.diag(self.adjustment.fault_stds.ravel()[index])
        if is_tied:
            basis = basis.reshape(len(index), len(views), -1).sum(1)
        precision = (
            np.eye(basis.shape[1]) + basis.T @ self.information[np.ix_(index, index)] @ basis
        )
        solution = basis @ np.linalg.solve(precision, self.gradient[index] @ basis)
        evidence = solution @ self.gradient[index] - np.linalg.slogdet(precision).logabsdet
        values = np.zeros((len(views), PARAMETER_COUNT))
        values[:, cause.parameters] = solution.reshape(len(views), -1)
        shifts = np.einsum("vk,vkl,vl->v", values, self.adjustment.effects[views], values)
        is_gross = shifts > _GROSS_RAY_SHIFT**2
        is_reliable = not (is_gross & ~self.adjustment.allows_gross_fault[views]).any()
        evidence *= shifts.max() > _MIN_RAY_SHIFT**2
        return Hypothesis(cause, views, evidence, values, is_reliable)

    def find_faulty_camera(self, causes: Sequence[Cause]) -> Hypothesis | None:
        by_view = list(self._test_cameras(causes))
        best = max(by_view, key=lambda hypothesis: hypothesis.evidence)
        if best.evidence < _MIN_EVIDENCE:
            return None
        close = [x.views[0] for x in by_view if x.evidence > best.evidence - _AMBIGUOUS_EVIDENCE]
        if len(by_view) == 2 and best.cause is not _LENS:
            close = [
                0,
                1,
            ]  # either camera's motion can explain their relative pose
        return best._replace(alternatives=tuple(close)) if len(close) > 1 else best

    def _test_cameras(self, causes: Sequence[Cause]) -> Iterator[Hypothesis]:
        for view in range(len(self.adjustment.stds)):
            yield max((self.test(cause, [view]) for cause in causes), key=lambda x: x.evidence)
