"""The pickle of detections that VoxelPose ships for Shelf and Campus."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from ..files import wrap_read_errors
from ..limits import check_limit
from ..pickles import read_pickle
from .detections import CameraDetections, DetectionCollector, Extent, KeypointSource, ScannedSource
from .json_formats import flatten_joints

_CONTENT = "VoxelPose's detections"


def list_pickled_cameras(path: Path) -> list[KeypointSource]:
    """List the cameras of a pickled dict that maps CAMERA_FRAME to a list of people."""
    cameras: dict[str, dict[int, Any]] = defaultdict(dict)
    with wrap_read_errors(path, _CONTENT):
        check_limit(path, "bytes per pickle", path.stat().st_size)
        for key, people in read_pickle(path).items():
            camera, _, frame = key.rpartition("_")
            cameras[camera][int(frame)] = people
    return [
        KeypointSource(name, Path(f"{path}[{name}]"), partial(_scan_camera, path, frames))
        for name, frames in cameras.items()
    ]


def _scan_camera(path: Path, frames: dict[int, Any]) -> ScannedSource:
    with wrap_read_errors(path, _CONTENT):
        people = max(frames.values(), key=len)
        extent = Extent(len(frames), len(people), len(people[0]["pred"]) if len(people) else 0)
    return ScannedSource(extent, partial(_read_camera, path, frames))


def _read_camera(path: Path, frames: dict[int, Any]) -> CameraDetections:
    with wrap_read_errors(path, _CONTENT):
        collector = DetectionCollector(path)
        for frame, people in frames.items():
            collector.add(frame, (_parse_person(path, person["pred"]) for person in people))
        return collector.build("VoxelPose pickle")


def _parse_person(path: Path, joints: Any) -> list[float]:
    check_limit(path, "joints", len(joints))
    return list(map(float, flatten_joints(joints)))
