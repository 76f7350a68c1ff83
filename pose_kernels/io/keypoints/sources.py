"""Discovery of each camera's keypoints in a directory, or in one file."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NoReturn

from ..files import InputError, list_visible_entries, wrap_read_errors
from ..limits import LIMITS, check_limit
from .detections import Extent, KeypointSource, ScannedSource, parse_frame_number
from .formats import (
    FORMATS_BY_SUFFIX,
    FRAME_SUFFIXES,
    HDF5_SUFFIXES,
    NPZ,
    SUFFIXES,
    FrameFormat,
    VideoFormat,
    describe_unsupported_format,
    detect_format,
)
from .freemocap import find_freemocap_files, list_freemocap_cameras
from .npz import list_npz_cameras
from .pairing import format_name_list
from .voxelpose_pickle import list_pickled_cameras

_CONTENT = "a directory of keypoints"
_NO_KEYPOINTS = (
    "it contains no keypoints from OpenPose, MMPose, EasyMocap, DeepLabCut, SLEAP, Ultralytics or "
    "FreeMoCap, or as COCO JSON or npz"
)
_LABELS = "labels"  # the subdirectory of an Ultralytics run
_MAX_PATTERN_COUNT = 3  # the most common file name patterns that are tested for frame files
_MAX_INSPECTED_ENTRIES = 50  # per directory, for an error message


def find_sources(path: Path, camera_names: Sequence[str]) -> tuple[list[KeypointSource], list[str]]:
    """Return the per-camera sources in the directory or multi-camera file `path`, and notes."""
    with wrap_read_errors(path, _CONTENT):
        if not path.is_dir():
            return _list_cameras_in_file(path, camera_names), []
        entries = list_visible_entries(path)
        videos = _group_frame_files(path, entries)
        frame_files = set().union(*(names for _, names in videos.values()))
        entries = [entry for entry in entries if entry.name not in frame_files]
        sources = _detect_sources(entries)
        shared = [
            KeypointSource(
                video, path / f"{video}*", partial(_scan_frame_files, path, format, names.copy)
            )
            for video, (format, names) in videos.items()
        ]
        if len(shared) > len(sources):
            return shared, _describe_skipped(sources)
        if [source.path.name for source in sources] == [_LABELS]:
            return find_sources(path / _LABELS, camera_names)
        if len(sources) < 2 and (files := find_freemocap_files(path)):
            if len(files) > 1:
                raise InputError(f"{path}: pass one of {format_name_list(x.name for x in files)}")
            return list_freemocap_cameras(files[0], camera_names), _describe_skipped(sources)
        if not sources:
            _raise_no_keypoints(path)
        sources += map(_make_file_source, _find_unreadable_siblings(entries, sources, camera_names))
    if len(sources) == 1 and sources[0].path.suffix.lower() == ".npz":
        return list_npz_cameras(sources[0].path, camera_names), _describe_skipped(shared)
    return sources, _describe_skipped(shared)


def _list_cameras_in_file(path: Path, camera_names: Sequence[str]) -> list[KeypointSource]:
    suffix = path.suffix.lower()
    if suffix in (".pkl", ".pickle"):
        return list_pickled_cameras(path)
    if suffix == ".npy":
        return list_freemocap_cameras(path, camera_names)
    if (format := detect_format(path)) is NPZ or suffix == ".npz":
        return list_npz_cameras(path, camera_names)
    if format is None:
        _raise_no_keypoints(path)
    raise InputError(f"{path}: it contains only one camera: pass the directory with all cameras")


def _sample_entries(path: Path) -> list[Path]:
    """Return `path`, its first entries, and their first entries."""
    entries = level = [path]
    for _ in range(2):
        directories = filter(Path.is_dir, level)
        level = [x for d in directories for x in list_visible_entries(d)[:_MAX_INSPECTED_ENTRIES]]
        entries = entries + level
    return entries


def _raise_no_keypoints(path: Path) -> NoReturn:
    """Raise an error that names the unsupported or ambiguous files at `path`, if there are any."""
    with wrap_read_errors(path, _CONTENT):
        entries = _sample_entries(path)
        for directory in filter(Path.is_dir, entries):
            if len(files := _list_video_files(list_visible_entries(directory))) > 1:
                listed = format_name_list(file.name for file in files)
                raise InputError(
                    f"{directory}: it has several keypoint files, {listed}: keep one per camera "
                    "directory, or pass this directory if they are different cameras"
                )
            if directory.parent.parent == path and _list_frame_files(directory)[0]:
                raise InputError(f"{path}: pass {directory.parent}, which has the cameras")
        descriptions = map(describe_unsupported_format, filter(Path.is_file, entries))
        raise InputError(f"{path}: {next(filter(None, descriptions), _NO_KEYPOINTS)}")


def _describe_skipped(sources: list[KeypointSource]) -> list[str]:
    names = format_name_list(source.path.name for source in sources)
    return [f"Skipped, in another layout than the cameras' keypoints: {names}"] if sources else []


def _detect_sources(entries: list[Path]) -> list[KeypointSource]:
    sources = {file: _make_file_source(file) for file in _list_video_files(entries)}
    for directory in filter(Path.is_dir, entries):
        if source := _detect_directory_source(directory):
            sources[directory] = source
    return [sources[entry] for entry in entries if entry in sources]


def _list_video_files(entries: list[Path]) -> list[Path]:
    """Return the `entries` that contain all frames of a camera."""
    candidates = (entry for entry in entries if entry.suffix.lower() in SUFFIXES)
    files = [file for file in candidates if isinstance(detect_format(file), VideoFormat)]
    # DeepLabCut and SLEAP write the same table in both formats, and users edit the CSV.
    names = {_extract_source_name(x) for x in files if x.suffix.lower() not in HDF5_SUFFIXES}
    return [
        x
        for x in files
        if x.suffix.lower() not in HDF5_SUFFIXES or _extract_source_name(x) not in names
    ]


def _find_unreadable_siblings(
    entries: list[Path], sources: list[KeypointSource], camera_names: Sequence[str]
) -> Iterator[Path]:
    """Yield the unrecognised entries that are named like `sources`, so that their scan raises."""

    def get_pattern(entry: Path) -> str | None:
        name = _extract_source_name(entry)
        return None if name in camera_names else _mask_numbers(name)

    paths, names = {source.path for source in sources}, {source.name for source in sources}
    suffixes: dict[str | None, set[str]] = defaultdict(set)
    for path in paths:
        suffixes[get_pattern(path)].add(path.suffix.lower())
    for entry in entries:
        if entry not in paths and (expected := suffixes.get(get_pattern(entry))):
            is_new = _extract_source_name(entry) not in names
            if (entry.suffix.lower() in expected and (is_new or not detect_format(entry))) or (
                is_new and describe_unsupported_format(entry)
            ):
                yield entry


def _make_file_source(file: Path) -> KeypointSource:
    return KeypointSource(_extract_source_name(file), file, partial(_scan_video_file, file))


def _scan_video_file(path: Path) -> ScannedSource:
    format = detect_format(path)
    if path.is_file() and not (format is None and describe_unsupported_format(path)):
        check_limit(path, "bytes per file", path.stat().st_size)
        format = format or FORMATS_BY_SUFFIX.get(path.suffix.lower())
    if not isinstance(format, VideoFormat):
        _raise_no_keypoints(path)
    return format.scan(path)


def _detect_directory_source(path: Path) -> KeypointSource | None:
    with wrap_read_errors(path, _CONTENT):
        directory = path / _LABELS if (path / _LABELS).is_dir() else path
        if format := _list_frame_files(directory)[0]:
            # Listed again when read, so that only one camera's file names are in memory at a time.
            scan = partial(
                _scan_frame_files, directory, format, lambda: _list_frame_files(directory)[1]
            )
            return KeypointSource(path.name, path, scan)
        files = _list_video_files(list_visible_entries(path))
    # AlphaPose, SLEAP, and DeepLabCut's labels have a directory per video, with one file.
    if len(files) == 1:
        return KeypointSource(path.name, path, partial(_scan_video_file, *files))
    return None


def _scan_frame_files(
    directory: Path, format: FrameFormat, list_names: Callable[[], list[str]]
) -> ScannedSource:
    """Count the files, and read the middle one for a lower bound on the people and joints."""
    names = list_names()
    middle = next((x for x in names[len(names) // 2 :] if detect_format(directory / x)), None)
    person_count, joint_count, _ = (
        format.read(directory, [middle]).points.shape if middle else (0, 0, 3)
    )
    extent = Extent(len(names), person_count, joint_count)
    return ScannedSource(extent, lambda: format.read(directory, list_names()))


def _list_frame_files(directory: Path) -> tuple[FrameFormat | None, list[str]]:
    """Return the format and the names of the single-frame files in `directory`."""
    with wrap_read_errors(directory, _CONTENT), os.scandir(directory) as entries:
        frame_names = filter(_is_frame_name, (entry.name for entry in entries))
        names = list(islice(frame_names, LIMITS["frames"] + 1))
    check_limit(directory, "frames", len(names))
    patterns = {name: _mask_numbers(name) for name in names}
    for common, _ in Counter(patterns.values()).most_common(_MAX_PATTERN_COUNT):
        matching = sorted(name for name, pattern in patterns.items() if pattern == common)
        if format := _detect_frame_format(directory, matching):
            # A corrupt frame file matches `common` and raises later. Unrelated files are skipped.
            others = (name for name, pattern in patterns.items() if pattern != common)
            return format, matching + sorted(
                x for x in others if detect_format(directory / x) is format
            )
    return None, []


def _group_frame_files(
    directory: Path, entries: list[Path]
) -> dict[str, tuple[FrameFormat, list[str]]]:
    """Group by video the frame files, VIDEO_FRAME..., that are all in one directory."""
    videos = defaultdict(list)
    for name in filter(_is_frame_name, (entry.name for entry in entries)):
        videos[re.sub(r"\d+\D*$", "", name), name.lower().rpartition(".")[2]].append(name)
    return {
        video: (format, names)
        for (video, _), names in videos.items()
        if (format := _detect_frame_format(directory, names))
    }


def _is_frame_name(name: str) -> bool:
    is_candidate = name.lower().endswith(FRAME_SUFFIXES) and not name.startswith(".")
    return is_candidate and parse_frame_number(name) is not None


def _detect_frame_format(directory: Path, names: list[str]) -> FrameFormat | None:
    """Return the format of the first recognised file, if it is a format of single frames."""
    format = next(filter(None, (detect_format(directory / name) for name in names)), None)
    return format if isinstance(format, FrameFormat) else None


def _mask_numbers(name: str) -> str:
    return re.sub(r"\d+", "0", name.lower())


def _extract_source_name(entry: Path) -> str:
    """Return the name without its suffix, and without what DeepLabCut and SLEAP append."""
    return (
        entry.name
        if entry.is_dir()
        else re.sub(r"(?<=.)((DLC|DeepCut)_.*|\.analysis$)", "", entry.stem)
    )
