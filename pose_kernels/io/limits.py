"""Input size limits. Each is far above real use, and is checked before the work that it bounds."""

from pathlib import Path

from .files import InputError

LIMITS = {
    "bytes per calibration": 4 * 2**20,
    "bytes per frame file": 16 * 2**20,
    "bytes per record": 16 * 2**20,
    "bytes per pickle": 256 * 2**20,
    "bytes per file": 8 * 2**30,
    "bytes of keypoints in memory": 8 * 2**30,
    "cameras in use": 128,
    "frames": 2_000_000,
    "people per image": 256,
    "detections per frame": 2048,
    "joints": 1024,
    "columns": 2**20,
    "levels of JSON nesting": 64,
}


def check_limit(path: Path, quantity: str, count: int) -> None:
    if count > (limit := LIMITS[quantity]):
        raise InputError(f"{path}: too large: {count:,} {quantity}, and the limit is {limit:,}")
