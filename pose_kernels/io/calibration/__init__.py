"""Calibrations in any supported format, which is detected from the content."""

from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from ...geometry import Cameras
from .anipose import parse_toml
from .camera import ParsedCalibration
from .directory import check_companion, merge_companion, parse_directory
from .document import explain_errors, load_document
from .json_formats import parse_dataset_json
from .opencv import is_complete, parse_storage
from .qualisys import parse_qca


class Calibration(NamedTuple):
    names: list[str]
    cameras: Cameras  # float64, in the file's own length unit and axes
    format: str
    unit: str | None  # "mm", "cm" or "m" if the format has a customary unit; only a hint
    sized: bool  # False if an image size is only estimated, as twice the principal point


def read_calibration(path: str | Path, image_size: Any = None) -> Calibration:
    """Read the cameras of a rig.

    Args:
        path: a calibration file, or a directory with one or with each camera's.
        image_size: (width, height) in pixels, one pair or one per camera. Overrides the file's.

    Returns:
        The V camera names, and float64 cameras in the file's length unit and axes.
    """
    parsed = _parse_any_format(Path(path))
    K, R, t, coefficients, sizes, fisheye = zip(*parsed.cameras.values(), strict=True)
    sized = image_size is not None or all(size is not None for size in sizes)
    if image_size is None:
        estimates = (2 * np.stack(K)[:, :2, 2]).round().clip(1)
        image_size = [x if size is None else size for size, x in zip(sizes, estimates, strict=True)]
    distortion = np.stack(coefficients)
    distortion = distortion if distortion[:, 5:].any() else distortion[:, :5]
    cameras = Cameras(K, R, t, image_size, distortion if distortion.any() else None, fisheye)
    return Calibration(list(parsed.cameras), cameras, parsed.format, parsed.unit, sized)


def _parse_any_format(path: Path) -> ParsedCalibration:
    with explain_errors(path):
        parsed = parse_directory(path) if path.is_dir() else _parse_file(path)
        if isinstance(parsed, Path):
            return _parse_any_format(parsed)
        if not parsed.cameras:
            raise ValueError("it contains no camera")
        return parsed


def _parse_file(path: Path) -> ParsedCalibration:
    syntax, content = load_document(path)
    if isinstance(content, Element):
        return parse_qca(content)
    if syntax == "TOML":
        return parse_toml(content)
    if syntax == "JSON" and (parsed := parse_dataset_json(content)):
        return parsed
    if not is_complete(content):
        check_companion(path)
    return parse_storage(merge_companion(path, content), syntax)
