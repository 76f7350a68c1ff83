"""FreeMoCap's 2D data: one npy file of shape (cameras, frames, points, 2 or 3), in pixels."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ..arrays import read_npy_header, split_rows
from ..files import wrap_read_errors
from .detections import CameraDetections, DetectionCollector, Extent, KeypointSource, ScannedSource

_CONTENT = "FreeMoCap's 2D data"
_FILE_PATTERN = "[!.]*2[dD]Data*.npy"
_DIRECTORIES = (".", "raw_data", "output_data/raw_data")
_MAX_CONFIDENCE = 1.5


def find_freemocap_files(directory: Path) -> list[Path]:
    """List the 2D data of a recording's directory, of its output_data, or of its raw_data."""
    return sorted(file for name in _DIRECTORIES for file in (directory / name).glob(_FILE_PATTERN))


def list_freemocap_cameras(path: Path, camera_names: Sequence[str]) -> list[KeypointSource]:
    """List the cameras. FreeMoCap orders them by video name, both here and in its calibration."""
    with wrap_read_errors(path, _CONTENT), path.open("rb") as file:
        shape, _, dtype = read_npy_header(file)
        view_count = len(camera_names)
        if (
            len(shape) != 4
            or shape[0] != view_count
            or shape[-1] not in (2, 3)
            or dtype.kind not in "fiu"
        ):
            raise ValueError(
                f"expected numbers of shape ({view_count} cameras, frames, points, 2 or 3), got "
                f"{dtype} {shape}. Save other arrays with numpy.savez, as 'keypoints'"
            )

    def scan_view(view: int) -> ScannedSource:
        return ScannedSource(Extent(shape[1], 1, shape[2]), partial(_read_view, path, view))

    return [
        KeypointSource(name, Path(f"{path}[{name}]"), partial(scan_view, view))
        for view, name in enumerate(camera_names)
    ]


def _read_view(path: Path, view: int) -> CameraDetections:
    with wrap_read_errors(path, _CONTENT):
        points, collector = np.load(path, mmap_mode="r")[view], DetectionCollector(path)
        # The third value is OpenPose's confidence, MediaPipe's depth in pixels, or NaN for YOLO.
        low, high = (x.reduce(points[..., 2:], None, initial=0) for x in (np.fmin, np.fmax))
        column_count = 3 if low >= 0 and 0 < high <= _MAX_CONFIDENCE else 2
        for rows in split_rows(len(points), points[:1].nbytes):
            collector.add_block(
                np.arange(rows.start, rows.stop), points[rows, None, :, :column_count]
            )
        return collector.build("FreeMoCap npy")
