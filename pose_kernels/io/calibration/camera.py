"""The format-independent form of a parsed calibration, and its validation."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .lens import is_fisheye

_INTRINSICS_TOLERANCE = 1e-6
_ORTHONORMALITY_TOLERANCE = 1e-2


class ParsedCamera(NamedTuple):
    """`x_cam = R X + t`, in the file's own unit."""

    K: NDArray
    R: NDArray
    t: NDArray
    distortion: NDArray  # OpenCV's first eight coefficients
    image_size: NDArray | None
    fisheye: bool = False


class ParsedCalibration(NamedTuple):
    format: str
    unit: str | None
    cameras: dict[str, ParsedCamera]


def parse_cameras(
    entries: Iterable[tuple[Any, Any]], parse: Callable[[Any], ParsedCamera]
) -> dict[str, ParsedCamera]:
    """Parse each (name, entry), and add the camera's name to any error."""
    cameras: dict[str, ParsedCamera] = {}
    for label, entry in entries:
        if (name := unicodedata.normalize("NFC", str(label).strip())) in cameras:
            raise ValueError(f"duplicate camera name {name!r}")
        if not name or re.search(r"[\x00-\x1f]", name):
            raise ValueError(f"camera name {name!r} is empty or has control characters")
        if "\N{REPLACEMENT CHARACTER}" in name:
            raise ValueError(f"camera name {name!r} is not UTF-8: save the file in that encoding")
        try:
            has_fisheye_lens = isinstance(entry, Mapping) and is_fisheye(entry)
            camera = parse(entry)
            cameras[name] = _convert_to_fisheye(camera) if has_fisheye_lens else camera
        except KeyError as error:
            raise ValueError(f"camera {name!r}: {error} is missing") from error
        except (ValueError, TypeError) as error:
            raise ValueError(f"camera {name!r}: {error}") from error
    return cameras


def _convert_to_fisheye(camera: ParsedCamera) -> ParsedCamera:
    if camera.distortion[4:].any():
        count = np.flatnonzero(camera.distortion)[-1] + 1
        raise ValueError(f"a fisheye lens has 4 distortion coefficients, got {count}")
    return camera._replace(fisheye=True)


def parse_finite_array(label: str, value: Any, *counts: int) -> NDArray:
    """Flatten `value` to float64. It must be finite, and its size one of `counts`."""
    try:
        values = np.array(value, np.float64).ravel()
    except (ValueError, TypeError) as error:
        raise ValueError(f"{label} is not an array of numbers: {error}") from error
    if not np.isfinite(values).all():
        raise ValueError(f"{label} contains NaN or infinity")
    if values.size not in counts:
        raise ValueError(f"{label} has {values.size} numbers, not {' or '.join(map(str, counts))}")
    return values


def make_camera(K: Any, R: Any, t: Any, distortion: Any, size: Any = None) -> ParsedCamera:
    """Validate a camera. `R` is a matrix or Rodrigues vector; `distortion` has OpenCV's order."""
    K = parse_finite_array("the camera matrix", K, 9).reshape(3, 3)
    if not np.allclose([K[1, 0], *K[2]], [0, 0, 0, 1], atol=_INTRINSICS_TOLERANCE):
        problem = "is transposed" if not K[:2, 2].any() else "is not [fx s cx; 0 fy cy; 0 0 1]"
        raise ValueError(f"the camera matrix {problem}")
    if min(K[0, 0], K[1, 1]) <= 0:
        raise ValueError(f"focal lengths must be positive, got {K[0, 0]:g} and {K[1, 1]:g}")
    distortion = parse_finite_array("the distortion", distortion, 0, 4, 5, 8, 12, 14)
    if distortion[8:].any():
        raise ValueError("the thin-prism and tilted-sensor lens models are not supported")
    if size is not None and (size := parse_finite_array("the image size", size, 2)).min() < 1:
        raise ValueError(f"the image size must be positive, got {size.tolist()}")
    R, t = parse_rotation(R), parse_finite_array("the translation", t, 3)
    return ParsedCamera(K, R, t, np.pad(distortion, (0, 8))[:8], size)


def parse_rotation(rotation: Any) -> NDArray:
    values = parse_finite_array("the rotation", rotation, 3, 9)
    if values.size == 3:
        return torch.linalg.matrix_exp(torch.from_numpy(np.cross(np.eye(3), values))).numpy()
    R = values.reshape(3, 3)
    if not np.allclose(R @ R.T, np.eye(3), atol=_ORTHONORMALITY_TOLERANCE):
        raise ValueError("R is not a rotation: its rows are not orthonormal")
    if np.linalg.det(R) < 0:
        raise ValueError("R is not a rotation but a reflection")
    return R
