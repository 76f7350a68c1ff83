"""The formats that have a file per frame, whose name ends in the frame number."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..files import InputError, wrap_read_errors
from ..limits import check_limit
from .detections import CameraDetections, DetectionCollector, parse_frame_number


class FrameFile(NamedTuple):
    format: str
    people: list[list[Any]]  # each a flat list of x, y and confidence per joint
    joint_names: Sequence[str] | None = None


def parse_frame_file[Result](path: Path, parse: Callable[[bytes], Result]) -> Result:
    with wrap_read_errors(path, "a frame of keypoints"), path.open("rb", buffering=0) as file:
        check_limit(path, "bytes per frame file", file.seek(0, 2))
        file.seek(0)
        return parse(file.read())


def read_frame_files(
    directory: Path, names: list[str], parse: Callable[[bytes], FrameFile]
) -> CameraDetections:
    """Read the files `names`, of which there is at least one."""
    file_names: dict[int, str] = {}
    for name in names:
        frame = parse_frame_number(name)
        if frame is not None and file_names.setdefault(frame, name) != name:
            raise InputError(f"{directory / name}: frame {frame} is also in {file_names[frame]}")
    collector, joint_names = DetectionCollector(directory), None
    for frame in sorted(file_names):
        format, people, names_in_file = parse_frame_file(
            path := directory / file_names[frame], parse
        )
        joint_names = names_in_file or joint_names
        check_limit(path, "people per image", len(people))
        with wrap_read_errors(path, format):
            collector.add(frame, people)
    with wrap_read_errors(directory, "a directory of keypoints"):
        return collector.build(format, joint_names)
