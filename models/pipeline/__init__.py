"""From each camera's keypoints to tracked 3D poses."""

from pose_kernels.geometry.world import World

from .estimator import MODELS, People, PoseEstimator
from .live import Pipeline, TrackedPeople
from .networks import DEFAULT_MODEL
from .tracks import gather, smooth

__all__ = [
    "DEFAULT_MODEL",
    "MODELS",
    "People",
    "Pipeline",
    "PoseEstimator",
    "TrackedPeople",
    "World",
    "gather",
    "smooth",
]
