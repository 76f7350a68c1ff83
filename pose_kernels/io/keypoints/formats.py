"""Detection of a file's keypoint format from its content, and advice for the unsupported ones."""

import re
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..files import InputError, decode_text, wrap_read_errors
from ..hdf5 import open_hdf5
from .csv_tables import scan_table
from .deeplabcut import DEEPLABCUT_CSV, is_deeplabcut_hdf5, scan_deeplabcut_hdf5
from .detections import CameraDetections, ScannedSource
from .frame_files import read_frame_files
from .json_formats import parse_json_frame, scan_coco, scan_mmpose
from .npz import scan_camera_npz
from .sleap import SLEAP_CSV, is_sleap_analysis, scan_sleap_csv, scan_sleap_hdf5
from .ultralytics import LABEL_LINE, read_ultralytics


class VideoFormat(NamedTuple):
    """A format that has all frames of a camera in one file."""

    scan: Callable[[Path], ScannedSource]


class FrameFormat(NamedTuple):
    """A format that has a file per frame."""

    read: Callable[[Path, list[str]], CameraDetections]  # given a directory and file names


def _scan_hdf5(path: Path) -> ScannedSource:
    with open_hdf5(path, "a SLEAP or DeepLabCut file") as file:
        scan = scan_sleap_hdf5 if "node_names" in file else scan_deeplabcut_hdf5
    return scan(path)


NPZ, HDF5, _COCO = VideoFormat(scan_camera_npz), VideoFormat(_scan_hdf5), VideoFormat(scan_coco)
_DEEPLABCUT = VideoFormat(partial(scan_table, format=DEEPLABCUT_CSV))
_JSON_FRAMES = FrameFormat(partial(read_frame_files, parse=parse_json_frame))
_ULTRALYTICS = FrameFormat(read_ultralytics)

HDF5_SUFFIXES = (".h5", ".hdf5")
FRAME_SUFFIXES = (".json", ".txt")
SUFFIXES = (*FRAME_SUFFIXES, *HDF5_SUFFIXES, ".csv", ".tsv", ".npz")
# For a file whose content is not recognised: an empty list of results, or a corrupt file.
FORMATS_BY_SUFFIX = {".json": _COCO, ".csv": _DEEPLABCUT, ".npz": NPZ, ".h5": HDF5}

_HEAD_BYTES = 2**18  # enough to read past MMPose's skeleton metadata
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_AS_NPZ = "save each camera's (frames, people, joints, 3) array with numpy.savez, as 'keypoints'"
_AS_ANALYSIS = "export an analysis HDF5 or CSV file per camera, with SLEAP or sleap-convert"
_UNSUPPORTED_SUFFIXES = {
    ".slp": ("SLEAP's project format", _AS_ANALYSIS),
    ".nix": ("SLEAP's NIX format", _AS_ANALYSIS),
    ".nwb": ("an NWB file", "load it with sleap_io.load_nwb, and write it with save_analysis_h5"),
    ".pickle": (
        "a pickle, such as DeepLabCut's raw detections",
        "pass DeepLabCut's .h5 or .csv output",
    ),
    ".pkl": ("a pickle in a directory", f"pass VoxelPose's file itself, or else {_AS_NPZ}"),
    ".npy": ("an npy file in a directory", f"pass FreeMoCap's file itself, or else {_AS_NPZ}"),
    ".mat": ("a MATLAB file", f"load it with scipy.io.loadmat, and {_AS_NPZ}"),
    ".nc": ("a netCDF file", f"load it with xarray, and {_AS_NPZ}"),
    ".parquet": ("a Parquet table", f"load it with pandas, and {_AS_NPZ}"),
    **dict.fromkeys([".xlsx", ".xls", ".ods", ".numbers"], ("a spreadsheet", "save it as CSV")),
    **dict.fromkeys([".trc", ".c3d"], ("a file of 3D markers", "pass 2D keypoints")),
}
# By a pattern in the first bytes of a text file.
_UNSUPPORTED_CONTENTS = {
    r"sync_index.*img_loc_x": ("Caliscope's table of points", _AS_NPZ),
    r"(?m)^entities,.*\s+bodyparts,": ("JARVIS's annotation table", _AS_NPZ),
    r"_error,.*_ncams,": ("Anipose's 3D output", "pass its pose-2d directory"),
    r"(?i)pt\d+_cam\d+_x": ("DLTdv's table of points", _AS_NPZ),
    r"pose_0(: !!opencv| type_id=)": ("OpenPose's YAML or XML", "use OpenPose's write_json option"),
    r'"keypoints3d"\s*:': ("EasyMocap's 3D output", "pass its annots directory"),
    r'"keypoint_annotations"\s*:': ("AI Challenger's annotation JSON", _AS_NPZ),
}
_TEXT_SUFFIXES = (".csv", ".json", ".yml", ".yaml", ".xml")


def detect_format(file: Path) -> VideoFormat | FrameFormat | None:
    """Return the format of `file`, or None if its first `_HEAD_BYTES` show no supported one."""
    head = _read_head(file)
    if head.startswith(b"PK"):
        with wrap_read_errors(file, "keypoints"):
            if zipfile.is_zipfile(file):
                with zipfile.ZipFile(file) as archive:
                    return NPZ if "keypoints.npy" in archive.namelist() else None
    if head.startswith(_HDF5_SIGNATURE):
        return (
            HDF5
            if file.suffix.lower() not in _UNSUPPORTED_SUFFIXES and _may_have_keypoints(file)
            else None
        )
    text = decode_text(head, "ignore")
    if not text.lstrip().startswith(("{", "[")):
        if _describe_unsupported_text(text):
            return None
        # A wide table's first header row can be longer than `head`.
        is_wide = len(head) == _HEAD_BYTES and text.startswith(("scorer", "bodyparts"))
        if is_wide or DEEPLABCUT_CSV.find_marker(text):
            return _DEEPLABCUT
        if SLEAP_CSV.find_marker(text) and re.search(r"(?i)\.x\b", text):
            return VideoFormat(scan_sleap_csv)
        return _ULTRALYTICS if file.suffix.lower() == ".txt" and LABEL_LINE.match(text) else None
    keys = set(re.findall(r'"(\w+)"\s*:', text))
    if {"frame_id", "instances"} <= keys:
        return VideoFormat(scan_mmpose)
    if {"image_id", "keypoints"} <= keys or {"images", "file_name"} <= keys:
        return _COCO
    return _JSON_FRAMES if keys & {"people", "annots", "keypoint_scores", "instance_info"} else None


def describe_unsupported_format(file: Path) -> str | None:
    """Return the name of the known but unsupported format of `file` and a conversion, or None."""
    suffix = file.suffix.lower()
    known = _UNSUPPORTED_SUFFIXES.get(suffix)
    if suffix in _TEXT_SUFFIXES:
        known = _describe_unsupported_text(decode_text(_read_head(file), "ignore"))
    elif suffix in HDF5_SUFFIXES and not detect_format(file):
        known = "HDF5 without SLEAP's tracks or DeepLabCut's numeric table", "export it as CSV"
    return known and f"{file.name} is {known[0]}, which is not read: {known[1]}"


def _describe_unsupported_text(text: str) -> tuple[str, str] | None:
    head = text[:4096]  # the patterns backtrack, so their time is quadratic in this length
    return next(
        (x for pattern, x in _UNSUPPORTED_CONTENTS.items() if re.search(pattern, head)), None
    )


def _read_head(file: Path) -> bytes:
    with wrap_read_errors(file, "keypoints"):
        if file.exists() and not file.is_file():
            return b""
        with file.open("rb") as stream:
            return stream.read(_HEAD_BYTES)


def _may_have_keypoints(file: Path) -> bool:
    """Whether the HDF5 `file` has keypoints. If it is unreadable, scanning it reports why."""
    try:
        with open_hdf5(file, "keypoints") as root:
            return is_sleap_analysis(root) or is_deeplabcut_hdf5(root)
    except InputError:
        return True
