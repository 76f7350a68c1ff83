"""Online assignment of track ids."""

from collections import deque
from dataclasses import dataclass
from statistics import median_low

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

DEFAULT_FPS = 30.0
_GATING_DISTANCE = 0.5  # metres from a track's predicted pose
_GATING_SPEED = 1.2  # the gate's growth in metres per second without an observation
_MIN_TIMEOUT_STEPS = 30  # a track otherwise expires after one second
_STEP_HISTORY = 15  # the step is the median of this many differences of frame numbers
_MAX_STEP_SECONDS = 2.0  # bounds the gate if frame numbers are timestamps
_VELOCITY_DAMPING = 0.7  # scales the constant-velocity prediction
_VELOCITY_WINDOW_SECONDS = 0.2
_CONFIRMATION_SECONDS = 0.3
_NEW_TRACK_WEIGHT = 0.3
_BASE_CONFIDENCE = 0.01  # lets inferred joints decide where no joint was observed


@dataclass
class _Track:
    track_id: int
    frame: int
    pose: NDArray
    confidence: NDArray
    velocity: NDArray  # metres per frame
    hit_count: int = 1


class Tracker:
    """Assigns each pose to the best matching track, or to a new one. Track ids start at 0.

    Frame numbers may advance by any step, as with every nth frame or with timestamps.
    """

    def __init__(self, fps: float | None = None) -> None:
        self._fps = fps or DEFAULT_FPS
        self._tracks: list[_Track] = []
        self._track_count = 0
        self._frame: int | None = None
        self._steps: deque[int] = deque(maxlen=_STEP_HISTORY)

    def __call__(self, frame: int, poses: NDArray, confidence: NDArray) -> NDArray:
        """Update the tracks.

        Args:
            frame: the frame number, which must increase and may skip.
            poses: (P, J, 3) in metres, each with at least one joint that is not NaN.
            confidence: (P, J).

        Returns:
            (P,) track ids.
        """
        if self._frame is not None:
            self._steps.append(frame - self._frame)
        self._frame, step = frame, median_low(self._steps or [1])
        timeout = max(self._fps, _MIN_TIMEOUT_STEPS * step)
        self._tracks = [track for track in self._tracks if frame - track.frame - step <= timeout]
        if np.isnan(poses).any():
            poses = np.where(np.isnan(poses), np.nanmean(poses, 1, keepdims=True), poses)
        confidence = confidence + _BASE_CONFIDENCE
        ids = np.full(len(poses), -1)
        if self._tracks and len(poses):
            affinity = self._compute_affinity(frame, step, poses, confidence)
            for row, column in zip(*linear_sum_assignment(affinity, maximize=True), strict=True):
                if affinity[row, column] > 0:
                    ids[row] = self._tracks[column].track_id
                    self._update_track(self._tracks[column], frame, poses[row], confidence[row])
        for row in np.flatnonzero(ids < 0):
            ids[row] = track_id = self._track_count
            self._track_count += 1
            self._tracks.append(_Track(track_id, frame, poses[row], confidence[row], np.zeros(3)))
        return ids

    def _compute_affinity(
        self, frame: int, step: int, poses: NDArray, confidence: NDArray
    ) -> NDArray:
        """Return (P, tracks) affinities, which are 0 outside a track's gate.

        Tracks observed for less than `_CONFIRMATION_SECONDS` are down-weighted: they are often
        false positives or duplicates, and would cause ID switches. The final division by the gate
        favors a recently observed track over a stale one.
        """
        tracks = self._tracks
        elapsed, hit_count = np.array([(frame - t.frame, t.hit_count) for t in tracks], float).T
        # A long step extends the timeout, but neither the extrapolation nor the gate.
        max_missed = max(self._fps, _MIN_TIMEOUT_STEPS)
        elapsed = elapsed.clip(max=min(step, _MAX_STEP_SECONDS * self._fps) + max_missed)
        velocities = np.array([t.velocity for t in tracks])
        motion = _VELOCITY_DAMPING * elapsed[:, None] * velocities
        predicted = np.array([t.pose for t in tracks]) + motion[:, None]
        weights = np.minimum(confidence[:, None], [t.confidence for t in tracks])
        distance = np.linalg.norm(poses[:, None] - predicted, axis=-1)
        distance = (weights * distance).sum(-1) / weights.sum(-1)
        gate = _GATING_DISTANCE + _GATING_SPEED * elapsed / self._fps
        track_weight = _NEW_TRACK_WEIGHT + hit_count * step / (_CONFIRMATION_SECONDS * self._fps)
        return track_weight.clip(max=1) * (1 - distance / gate).clip(0) / gate

    def _update_track(self, track: _Track, frame: int, pose: NDArray, confidence: NDArray) -> None:
        elapsed, weights = frame - track.frame, np.minimum(confidence, track.confidence)
        velocity = weights @ (pose - track.pose) / weights.sum() / elapsed
        gain = min(elapsed / self._fps / _VELOCITY_WINDOW_SECONDS, 1)
        track.velocity += (velocity - track.velocity) * gain
        track.frame, track.pose, track.confidence = frame, pose, confidence
        track.hit_count += 1
