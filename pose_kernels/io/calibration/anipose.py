"""Anipose's TOML, also written by Pose2Sim, FreeMoCap and Caliscope: one table per camera."""

from typing import Any

from ..files import natural_sort_key
from .camera import ParsedCalibration, ParsedCamera, make_camera, parse_cameras
from .lens import select_lens_keys

_CAMERA_KEYS = {"name", "size", "matrix", "distortions", "rotation", "translation"}


def parse_toml(document: dict[str, Any]) -> ParsedCalibration:
    group, metadata = document.get("cameras"), document.get("metadata", {})
    if isinstance(group, list):
        group = {str(index): table for index, table in enumerate(group)}
    tables = _select_camera_tables(group if isinstance(group, dict) else {})
    tables = tables or _select_camera_tables(document)
    keys = set().union(metadata, *tables.values())
    # Anipose's unit is the one in which the calibration board was measured.
    format, unit = "Anipose TOML", None
    if keys & {"rotation_count", "cam_id"}:
        format, unit = "Caliscope TOML", "m"
        tables = {key: table for key, table in tables.items() if _is_in_use(table)}
    elif keys & {"world_position", "charuco_square_size"}:
        format, unit = "FreeMoCap TOML", "mm"
    elif any(table.get("fisheye") is False for table in tables.values()):  # Anipose omits false
        format, unit = "Pose2Sim TOML", "m"
    defaults = select_lens_keys(document | metadata)
    entries = ((table.get("name", key), defaults | table) for key, table in tables.items())
    return ParsedCalibration(format, unit, parse_cameras(entries, _parse_camera))


def _select_camera_tables(group: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        key: table
        for key in sorted(group.keys() - {"metadata"}, key=natural_sort_key)
        if isinstance(table := group[key], dict) and (_CAMERA_KEYS & table.keys() or not table)
    }


def _is_in_use(table: dict[str, Any]) -> bool:
    """Caliscope also lists ignored cameras, and those without extrinsics."""
    has_pose = any(table.get(key, "null") != "null" for key in ("rotation", "translation"))
    return has_pose and table.get("ignore") is not True


def _parse_camera(table: dict[str, Any]) -> ParsedCamera:
    K, R, t, distortion = (table[k] for k in ("matrix", "rotation", "translation", "distortions"))
    return make_camera(K, R, t, distortion, table.get("size"))
