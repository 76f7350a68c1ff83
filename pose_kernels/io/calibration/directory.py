"""Calibrations in several files: intrinsics and extrinsics, for a rig or for each camera."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..files import list_visible_entries, natural_sort_key
from ..limits import check_limit
from .camera import ParsedCalibration
from .document import load_document
from .opencv import is_camera, parse_entries

_COMPANIONS = {"intri": "extri", "extri": "intri"}
# By priority. Only one group is read, since a directory of YAML files may contain unrelated JSON.
_SUFFIX_GROUPS = [(".yml", ".yaml"), (".xml",), (".json",)]
_RIG_SUFFIXES = (".toml", ".qca.txt")
_KIND_IN_NAME = re.compile(r"(?i)^(in|ex)tr[a-z]*[_-]|[_-](in|ex)tr[a-z]*$")


def parse_directory(directory: Path) -> ParsedCalibration | Path:
    """Parse the per-camera files in `directory`, or return its file that describes a whole rig."""
    entries = list_visible_entries(directory)
    # WILDTRACK's and MultiviewX's layout.
    subdirectories = [x for x in entries if x.is_dir() and re.match("(?i)intr|extr", x.name)]
    entries += [file for x in subdirectories for file in list_visible_entries(x)]
    rig_files = [file for file in entries if file.name.lower().endswith(_RIG_SUFFIXES)]
    for suffixes in _SUFFIX_GROUPS:
        files = [file for file in entries if file.suffix.lower() in suffixes]
        check_limit(directory, "bytes per calibration", sum(x.stat().st_size for x in files))
        pairs = [file for file in files if "intri" in file.name.lower() and _find_companion(file)]
        if len(pairs) == 1:
            return pairs[0]
        if cameras := _merge_camera_files(files):
            return parse_entries(cameras, load_document(files[0]).syntax)
        if rig_files := pairs or rig_files:
            break
    rig_files = rig_files or [x for x in entries if x.suffix.lower() in sum(_SUFFIX_GROUPS, ())]
    if len(rig_files) > 1:
        raise ValueError(f"it contains both {rig_files[0].name} and {rig_files[1].name}: pass one")
    if not rig_files:
        raise ValueError("it contains no calibration file in TOML, YAML, JSON or XML")
    return rig_files[0]


def merge_companion(path: Path, document: dict[str, Any]) -> dict[str, Any]:
    """Add the keys of the extrinsics file beside an intrinsics file, or the reverse."""
    if not (companion := _find_companion(path)):
        return document
    other = load_document(companion).content
    merged = document | other
    if "names" in document and "names" in other:
        # The intrinsics file may also list cameras that the recording did not use.
        merged["names"] = list({*document["names"]} & {*other["names"]})
    return merged


def check_companion(path: Path) -> None:
    """Raise if the incomplete file `path` is named as one of a pair, and the other is missing."""
    if (kind := re.match("intri|extri", path.name.lower())) and not _find_companion(path):
        raise ValueError(f"the matching {_COMPANIONS[kind[0]]} file is missing from its directory")


def _find_companion(path: Path) -> Path | None:
    name = re.sub("intri|extri", lambda kind: _COMPANIONS[kind[0]], path.stem.lower())
    if name == path.stem.lower():
        return None
    expected = name + path.suffix.lower()
    return next((file for file in path.parent.iterdir() if file.name.lower() == expected), None)


def _merge_camera_files(files: list[Path]) -> list[tuple[str, dict[str, Any]]]:
    """Return each camera's name and keys, from NAME, or from intr_NAME and extr_NAME."""
    documents = {file: load_document(file).content for file in files}
    cameras: dict[str, dict[str, Any]] = defaultdict(dict)
    sources: dict[tuple[str, str], Path] = {}
    for file, document in documents.items():
        if not is_camera(document):
            continue
        name = _KIND_IN_NAME.sub("", file.stem)
        for key, value in document.items():
            first = sources.setdefault((name, key), file)
            if cameras[name].setdefault(key, value) != value and isinstance(value, list):
                raise ValueError(f"{first} and {file} differ in {key}: keep only one")
    return sorted(cameras.items(), key=lambda item: natural_sort_key(item[0]))
