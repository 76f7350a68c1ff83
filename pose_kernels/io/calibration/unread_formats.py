"""Calibration formats that are recognized but not read, each with a way to convert it."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..files import decode_text

_HEAD_BYTES = 2**16
_TOML = "as the rotation and translation of an Anipose TOML"
_POSE2SIM = "convert it to TOML with Pose2Sim.calibration(), with convert_from = '{}'"


class _UnreadFormat(NamedTuple):
    name: str
    pattern: str  # is searched in the file's name, a line break, and the start of its text
    conversion: str


_FORMATS = [
    _UnreadFormat("Vicon's XCP", r"\A.*\.xcp\n|<Camera [^>]*?DEVICEID=", _POSE2SIM.format("vicon")),
    _UnreadFormat(
        "MC-Calib's YAML",
        "camera_pose_matrix",
        f"invert each camera_pose_matrix, and write its R and t {_TOML}",
    ),
    _UnreadFormat(
        "Kalibr's camchain YAML",
        "T_cn_cnm1",
        f"multiply the T_cn_cnm1 matrices from cam0 on, and write each R and t {_TOML}",
    ),
    _UnreadFormat(
        "a COLMAP model",
        r"\A(cameras|images)\.bin\n|# (Camera|Image) list with",
        f"load it with pycolmap, and write each image's cam_from_world {_TOML}",
    ),
    _UnreadFormat(
        "a NeRF transforms file",
        '"transform_matrix"',
        f"negate each transform_matrix's y and z columns, invert it, and write R and t {_TOML}",
    ),
    _UnreadFormat(
        "OpenCap's pickle", r"\AcameraIntrinsicsExtrinsics.*\.pickle\n", _POSE2SIM.format("opencap")
    ),
    _UnreadFormat(
        "DeepLabCut's stereo pickle",
        r"\Astereo_params\.pickle\n",
        "save its matrices with cv2.FileStorage as M1, D1, M2, D2, R and T",
    ),
    _UnreadFormat(
        "Qualisys's binary calibration", r"\A.*\.qca\n(?!\s*<)", "export it from QTM as .qca.txt"
    ),
    _UnreadFormat(
        "OptiTrack's calibration",
        r"\A.*\.m?cal\n",
        "read the cameras through Motive's API, as Pose2Sim's README describes, into a TOML",
    ),
    _UnreadFormat(
        "a MATLAB file, as DANNCE and Label3D write",
        r"\A.*\nMATLAB \d",
        "save K, R and t with cv2.FileStorage, with K and R transposed if K(3, 1) is not 0",
    ),
    _UnreadFormat(
        "a table of DLT coefficients",
        r"\A.*(?i:dlt.*\.csv)\n",
        "append 1 to each camera's 11, pass them as (3, 4) to Cameras.from_projection, and save "
        "K, R and t with cv2.FileStorage",
    ),
]


def describe_unread_format(path: Path) -> str | None:
    """Name the format of a file that could not be parsed, and say how to convert it."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                text = f"{path.name}\n{decode_text(file.read(_HEAD_BYTES), 'replace')}"
            for known in _FORMATS:
                if re.search(known.pattern, text):
                    return f"it is {known.name}, which is not read: {known.conversion}"
    return None
