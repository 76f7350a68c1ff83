"""The XML that Qualisys Track Manager exports as .qca.txt."""

import re
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from ..files import natural_sort_key
from .camera import ParsedCalibration, ParsedCamera, make_camera, parse_cameras, parse_finite_array

_SUBPIXELS_PER_PIXEL = 64
# Qualisys cameras look along -z with y up.
_TO_OPENCV = np.diag([1.0, -1.0, -1.0])
_CLOCKWISE = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])


def parse_qca(root: ElementTree.Element) -> ParsedCalibration:
    if root.tag != "calibration":
        raise ValueError(f"its XML root is <{root.tag}>, not <calibration> or <opencv_storage>")
    usable = [
        camera
        for camera in root.iterfind("cameras/camera")
        if camera.get("active") != "0" and camera.get("calibrated") != "false"
    ]
    # The file also lists marker-only cameras.
    video = [c for c in usable if re.search(r"(?i)video|hybrid|none|\dc$", c.get("model", ""))]
    cameras = sorted(video or usable, key=lambda camera: natural_sort_key(camera.attrib["serial"]))
    entries = [(camera.attrib["serial"], camera) for camera in cameras]
    return ParsedCalibration("Qualisys", "mm", parse_cameras(entries, _parse_camera))


def _parse_camera(camera: ElementTree.Element) -> ParsedCamera:
    def parse(tag: str, *names: str) -> NDArray:
        attributes = {child.tag: child.attrib for child in camera}[tag]
        return np.concatenate([parse_finite_array(name, attributes[name], 1) for name in names])

    left, top, right, bottom = parse("fov_video", "left", "top", "right", "bottom")
    fx, fy = parse("intrinsic", "focalLengthU", "focalLengthV") / _SUBPIXELS_PER_PIXEL
    cx, cy = parse("intrinsic", "centerPointU", "centerPointV") / _SUBPIXELS_PER_PIXEL - (left, top)
    if parse("intrinsic", "skew").any():
        raise ValueError("a skew other than 0 is not supported in this format")
    R = _TO_OPENCV @ parse("transform", *(f"r{i}{j}" for i in "123" for j in "123")).reshape(3, 3)
    t = -R @ parse("transform", "x", "y", "z")
    # The coefficients are dimensionless: unlike the lengths above, they are not in subpixels.
    k1, k2, k3 = parse("intrinsic", "radialDistortion1", "radialDistortion2", "radialDistortion3")
    p1, p2 = parse("intrinsic", "tangentalDistortion1", "tangentalDistortion2")
    image_size = (right - left + 1, bottom - top + 1)
    parsed = make_camera([fx, 0, cx, 0, fy, cy, 0, 0, 1], R, t, [k1, k2, p1, p2, k3], image_size)
    (angle,) = parse_finite_array("viewrotation", camera.get("viewrotation", 0), 1)
    if angle % 90:
        raise ValueError(f"viewrotation must be a multiple of 90, got {angle:g}")
    for _ in range(int(angle % 360) // 90):
        parsed = _rotate_clockwise(parsed)
    return parsed


def _rotate_clockwise(camera: ParsedCamera) -> ParsedCamera:
    """Return the camera whose pixel (height - 1 - v, u) is the pixel (u, v) of `camera`."""
    assert camera.image_size is not None
    (fx, _, cx), (_, fy, cy), _ = camera.K
    (k1, k2, p1, p2, *higher_terms), (width, height) = camera.distortion, camera.image_size
    K = [fy, 0, height - 1 - cy, 0, fx, cx, 0, 0, 1]
    R, t = _CLOCKWISE @ camera.R, _CLOCKWISE @ camera.t
    return make_camera(K, R, t, [k1, k2, p2, -p1, *higher_terms], (height, width))
