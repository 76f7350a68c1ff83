"""A self-contained HTML page that plays a scene."""

import base64
import gzip
import hashlib
import json
from pathlib import Path
from string import Template
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from . import style
from .scene import ADULT_SIZE, Scene
from .viewpoint import Viewpoint

PHONE_ASPECT = 0.7  # of the scene on an upright phone
_MISSING = np.iinfo(np.int16).min


def write_page(
    file: BinaryIO,
    scene: Scene,
    viewpoint: Viewpoint,
    narrow_viewpoint: Viewpoint,
    title: str,
    fps: float,
) -> None:
    """Write the page. `fps` is the recording's frame rate, even if `scene` skips frames.

    A narrow window, such as a phone's, starts at `narrow_viewpoint`.

    Joints are quantized to int16, in millimetres for adults unless the scene is too large for that.
    They are delta-encoded over frames, with wraparound, since small differences compress well.
    """
    extent = float(np.abs(scene.bounding_points).max())
    unit = max(scene.body_size / (1000 * ADULT_SIZE), 1.5 * extent / -_MISSING)
    joints = np.round(scene.poses / np.float32(unit))
    joints[~(np.abs(joints) < -_MISSING).all(-1)] = _MISSING
    joints = joints.astype("<i2")
    joints[1:] = np.diff(joints, axis=0)
    widths = scene.segments.widths * style.LIMB_WIDTH * scene.body_size
    data = {
        "title": title,
        "fps": fps,
        "slotCount": scene.poses.shape[1],
        "jointCount": scene.poses.shape[2],
        "unit": unit,
        "missing": _MISSING,
        "frames": _encode_array(scene.frames.astype("<f8")),
        "ids": _encode_array(scene.track_id.astype("<f8")),
        "joints": _encode_array(joints),
        "observed": _encode_array(scene.observed.astype("u1")),
        "segments": {"ends": scene.segments.ends, "widths": widths, "tints": scene.segments.tints},
        "labelOffset": style.LABEL_OFFSET * scene.body_size,
        "inferredTint": style.INFERRED_TINT,
        "colors": style.COLORS,
        "trackColors": style.TRACK_COLORS,
        "tiles": scene.tiles,
        "tileSize": scene.tile_size,
        "poles": scene.poles,
        "frustums": scene.frustums,
        "frustumEdges": scene.frustum_edges,
        "cameraNames": scene.camera_names,
        "viewpoint": viewpoint._asdict(),
        "narrowViewpoint": narrow_viewpoint._asdict(),
    }
    text = json.dumps(data, default=lambda array: np.round(array, 6).tolist(), allow_nan=False)
    text = text.replace("<", "\\u003c")  # so that no name can close the script element
    script = Path(__file__).with_name("player.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = Template(Path(__file__).with_name("page.html").read_text("utf-8"))
    file.write(page.substitute(data=text, script=script, digest=digest).encode())


def _encode_array(array: NDArray) -> str:
    return base64.b64encode(gzip.compress(array.tobytes(), 4, mtime=0)).decode()
