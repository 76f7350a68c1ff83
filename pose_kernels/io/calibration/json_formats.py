"""The JSON calibrations of CMU Panoptic, and of VoxelPose for Shelf and Campus."""

from typing import Any

from ..files import natural_sort_key
from . import camera
from .camera import ParsedCalibration, ParsedCamera, make_camera, parse_cameras, parse_finite_array


def parse_dataset_json(document: dict[str, Any]) -> ParsedCalibration | None:
    """Return None if `document` has neither layout."""
    if isinstance(listed := document.get("cameras"), list) and _has_key(listed, "distCoef"):
        entries = [(entry["name"], entry) for entry in listed]
        return ParsedCalibration("Panoptic JSON", "cm", parse_cameras(entries, _parse_panoptic))
    if not _has_key(list(document.values()), "fx"):
        return None
    names = [name for name, entry in document.items() if isinstance(entry, dict)]
    entries = [(name, document[name]) for name in sorted(names, key=natural_sort_key)]
    return ParsedCalibration("VoxelPose JSON", "mm", parse_cameras(entries, _parse_voxelpose))


def _has_key(entries: list[Any], key: str) -> bool:
    return any(isinstance(entry, dict) and key in entry for entry in entries)


def _parse_panoptic(entry: dict[str, Any]) -> ParsedCamera:
    K, R, t, distortion = (entry[key] for key in ("K", "R", "t", "distCoef"))
    return make_camera(K, R, t, distortion, entry.get("resolution"))


def _parse_voxelpose(entry: dict[str, Any]) -> ParsedCamera:
    """Parse `x_cam = R (X - T)`, where T is the camera's centre."""
    fx, fy, cx, cy = (parse_finite_array(k, entry[k], 1).item() for k in ("fx", "fy", "cx", "cy"))
    k, p = parse_finite_array("k", entry["k"], 3), parse_finite_array("p", entry["p"], 2)
    R, center = camera.parse_rotation(entry["R"]), parse_finite_array("T", entry["T"], 3)
    return make_camera([fx, 0, cx, 0, fy, cy, 0, 0, 1], R, -R @ center, [*k[:2], *p, k[2]])
