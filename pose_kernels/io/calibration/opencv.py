"""Rigs in OpenCV's FileStorage, including EasyMocap's and JARVIS's.

OpenCV defines the syntax but no layout for a rig, so all common layouts and key names are read.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..files import natural_sort_key
from .camera import ParsedCalibration, ParsedCamera, make_camera, parse_cameras, parse_finite_array
from .lens import select_lens_keys

# Lower-case key patterns for each field, by priority. Underscores are optional.
_KEYS = {
    "K": "k m camera_matrix intrinsic_matrix intrinsics intrinsic mtx",
    "dist": r"dist d dist(?!ance|.*(model|type))\w+ lens_distortion",
    "R": "r rvec rot rotation rotation_matrix rotation_vector",
    "T": "t tvec translation translation_vector",
    "width": "w width image_width img_width",
    "height": "h height image_height img_height",
    "size": "image_size size resolution",
}
_SIZE_FIELDS = ("width", "height", "size")
_PATTERNS = {field: keys.replace("_", "_?").split() for field, keys in _KEYS.items()}
# Distortion under these keys would otherwise be skipped.
_UNREAD_DISTORTION_KEY = re.compile(r"(?i)[kp]_?[1-6]|kc|.*(radial|tangential|coeff).*")

_Entry = dict[str, Any]
_Entries = list[tuple[str, _Entry]]  # with each camera's name


def parse_storage(document: _Entry, syntax: str) -> ParsedCalibration:
    """Parse a whole rig. `syntax` only names the format."""
    if "names" in document:
        names = sorted((str(x) for x in document["names"] if x != "none"), key=natural_sort_key)
        parsed = parse_entries(_group_by_camera(document, names), syntax)
        return parsed._replace(format=f"EasyMocap {syntax}", unit="m")
    return parse_entries(_list_nested_cameras(document) or _list_flat_cameras(document), syntax)


def is_camera(entry: Any) -> bool:
    """Whether `entry` has one camera's intrinsics or extrinsics, and not a stereo pair's."""
    if not isinstance(entry, dict):
        return False
    has_pose = _has_field(entry, "R") and _has_field(entry, "T")
    return _has_field(entry, "K") or (has_pose and not _list_key_suffixes(entry, "K"))


def is_complete(document: _Entry) -> bool:
    """Whether `document` has both intrinsics and extrinsics, at the top level or per camera."""
    entries = [document, *(entry for _, entry in _list_nested_cameras(document))]
    return any(all(_list_key_suffixes(entry, field) for field in "KT") for entry in entries)


def _find_field(entry: _Entry, field: str) -> Any:
    matches = (
        key for p in _PATTERNS[field] for key in entry if re.fullmatch(p, key, re.IGNORECASE)
    )
    return next((entry[key] for key in matches), None)


def _has_field(entry: Any, field: str) -> bool:
    return isinstance(entry, dict) and _find_field(entry, field) is not None


def _list_key_suffixes(keys: Iterable[str], field: str) -> set[str]:
    """Return the text after `field` in each matching key: "left" in K_left, "1" in M1, "" in K."""
    longest_first = "|".join(sorted(_PATTERNS[field], key=len, reverse=True))
    pattern = re.compile(rf"(?:{longest_first})(?:_(.+)|(\d*))", re.IGNORECASE)
    return {match[1] or match[2] for match in map(pattern.fullmatch, keys) if match}


def _list_nested_cameras(document: _Entry) -> _Entries:
    group = document.get("cameras", document)
    children = group.items() if isinstance(group, dict) else enumerate(group)
    entries = [(x.get("name", str(key)), x) for key, x in children if is_camera(x)]
    # An entry with only a pose may be another sensor's, unless it is listed under "cameras".
    entries = [(name, x) for name, x in entries if group is not document or _has_field(x, "K")]
    shared = _select_shared_keys(document)
    return [(name, _add_shared_keys(entry, shared)) for name, entry in entries]


def _list_flat_cameras(document: _Entry) -> _Entries:
    suffixes = _list_key_suffixes((k for k in document if isinstance(document[k], list)), "K")
    if suffixes == {""}:
        raise ValueError("it contains only one camera: pass a directory with a file per camera")
    entries = _group_by_camera(document, sorted(suffixes - {""}, key=natural_sort_key))
    if len(entries) == 2 and _has_field(document, "T"):
        # stereoCalibrate: the world is the first camera's frame. R1 and R2 only rectify.
        poses = [(np.eye(3), np.zeros(3)), (_find_field(document, "R"), _find_field(document, "T"))]
        for (_, entry), (R, T) in zip(entries, poses, strict=True):
            entry["R"], entry["T"] = R, T
    return entries


def _group_by_camera(document: _Entry, names: list[str]) -> _Entries:
    """Assign to each camera the keys that end in its name, and the shared keys."""
    entries: dict[str, _Entry] = {name: {} for name in names}
    for key, value in document.items():
        for split in re.finditer(r"_|(?<=[a-zA-Z])(?=\d)", key):
            if (name := key[split.end() :]) in entries:
                entries[name][key[: split.start()]] = value
    shared = _select_shared_keys(document)
    return [(name, _add_shared_keys(entries[name], shared)) for name in names]


def _select_shared_keys(document: _Entry) -> _Entry:
    """Return the image size and the lens model, which are defaults for all cameras."""
    sizes = {field: _find_field(document, field) for field in _SIZE_FIELDS}
    return {field: value for field, value in sizes.items() if value} | select_lens_keys(document)


def _add_shared_keys(entry: _Entry, shared: _Entry) -> _Entry:
    has_size = any(_has_field(entry, field) for field in _SIZE_FIELDS)
    return (select_lens_keys(shared) if has_size else shared) | entry


def _is_jarvis(entry: _Entry) -> bool:
    """JARVIS multiplies row vectors, so both its K and its R are transposed."""
    K = np.array(entry.get("intrinsicMatrix", ()), object).ravel()
    return K.size == 9 and any(parse_finite_array("the camera matrix", K, 9)[6:8])


def parse_entries(entries: _Entries, syntax: str) -> ParsedCalibration:
    # Distortion may be absent for all cameras. If it is absent for some, the file is truncated.
    has_distortion = any(_has_field(entry, "dist") for _, entry in entries)

    def parse_entry(entry: _Entry) -> ParsedCamera:
        fields = {field: _find_field(entry, field) for field in _KEYS}
        if not has_distortion:
            if unread := next(filter(_UNREAD_DISTORTION_KEY.fullmatch, entry), None):
                raise ValueError(f"{unread} is not read: list the coefficients under dist")
            fields["dist"] = []
        for field in ("K", "dist", "R", "T"):
            if fields[field] is None:
                raise KeyError(field)
        size = fields["size"]
        if fields["width"] and fields["height"]:
            size = parse_finite_array("the image size", [fields["width"], fields["height"]], 2)
            # EasyMocap writes -1 for an unknown size.
            size = size if size.max() > 0 else None
        if _is_jarvis(entry):
            for field in "KR":
                fields[field] = parse_finite_array(field, fields[field], 9).reshape(3, 3).T
        return make_camera(fields["K"], fields["R"], fields["T"], fields["dist"], size)

    cameras = parse_cameras(entries, parse_entry)
    if any(_is_jarvis(entry) for _, entry in entries):
        return ParsedCalibration(f"JARVIS {syntax}", "mm", cameras)
    return ParsedCalibration(f"OpenCV {syntax}", None, cameras)
