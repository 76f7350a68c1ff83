"""Training data: random bodies among cameras with a noisy 2D detector, and labeled recordings."""

from .bodies import CapturedPoses, PoseBank, PoseSource
from .body_size import measure_body_size
from .capture_area import CaptureArea
from .detector_errors import DetectorErrors
from .labeled_poses import LabeledPoses
from .recording import LabeledRecording
from .scenes import Scenes, sample_scenes

__all__ = [
    "CaptureArea",
    "CapturedPoses",
    "DetectorErrors",
    "LabeledPoses",
    "LabeledRecording",
    "PoseBank",
    "PoseSource",
    "Scenes",
    "measure_body_size",
    "sample_scenes",
]
