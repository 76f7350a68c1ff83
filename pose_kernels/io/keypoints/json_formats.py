"""The JSON of COCO, MMPose, OpenPose and EasyMocap."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..files import wrap_parse_errors, wrap_read_errors
from ..limits import check_limit
from .detections import (
    CameraDetections,
    DetectionCollector,
    Extent,
    ScannedSource,
    check_extent,
    measure_frame_labels,
    parse_frame_label,
)
from .frame_files import FrameFile
from .json_stream import is_json_object, iter_checked_chunks, iter_json

_COCO_CONTENT, _MMPOSE_CONTENT = "a COCO keypoint file", "an MMPose file"
_IMAGE_ID = re.compile(rb'"image_id"\s*:\s*("[^"]*"|[^,}\s]+)')
_MAX_PEEKED_RECORDS = 100  # in which a scan looks for the joint count


def parse_json_frame(data: bytes) -> FrameFile:
    """Parse one image's file from OpenPose, Pose2Sim, EasyMocap or MMPose."""
    with wrap_parse_errors("JSON", json.JSONDecodeError):
        document = json.loads(data)
    if isinstance(document, list):
        return FrameFile("MMPose JSON", [_parse_mmpose_person(x) for x in document])
    if "instance_info" in document:
        people = [_parse_mmpose_person(person) for person in document["instance_info"]]
        names = _parse_mmpose_names(document.get("meta_info", {}).get("keypoint_id2name", {}))
        return FrameFile("MMPose JSON", people, names)
    if "annots" in document:
        people = [flatten_joints(person.get("keypoints", ())) for person in document["annots"]]
        return FrameFile("EasyMocap JSON", people)
    # Pose2Sim's association writes {} for a person whom the camera does not see.
    return FrameFile("OpenPose JSON", [_parse_openpose_person(x) for x in document["people"] if x])


def flatten_joints(joints: Iterable[Any]) -> list[Any]:
    """Return x, y and confidence of each of `joints`, which are [x, y] or [x, y, confidence]."""
    return [value for x, y, *rest in joints for value in (x, y, rest[0] if rest else 1)]


def scan_mmpose(path: Path) -> ScannedSource:
    """Scan a video's results: the inferencer's list of frames, or the demo scripts' object."""
    with wrap_read_errors(path, _MMPOSE_CONTENT):
        prefix = "instance_info.item" if is_json_object(path) else "item"
        people = (x for entry in _peek_records(path, prefix) for x in entry["instances"])
        extent = Extent(0, 0, next((len(person["keypoints"]) for person in people), 0))
        for chunk in iter_checked_chunks(path):
            frames = chunk.split(b'"frame_id"')
            person_count = max(
                extent.person_count, *(x.count(b'"keypoint_scores"') for x in frames)
            )
            extent = Extent(extent.frame_count + len(frames) - 1, person_count, extent.joint_count)
            check_extent(path, extent)
    return ScannedSource(extent, partial(_read_mmpose, path, prefix))


def _read_mmpose(path: Path, prefix: str) -> CameraDetections:
    with wrap_read_errors(path, _MMPOSE_CONTENT):
        joint_names, is_demo = None, prefix != "item"
        if is_demo:
            joint_names = _parse_mmpose_names(
                dict(next(iter_json(path, "meta_info.keypoint_id2name"), {}))
            )
        collector, seen_frames = DetectionCollector(path), set()
        for entry in iter_json(path, prefix):
            if (frame := parse_frame_label(entry["frame_id"])) in seen_frames:
                raise ValueError(f"duplicate frame {frame}")
            seen_frames.add(frame)
            check_limit(path, "people per image", len(entry["instances"]))
            collector.add(frame, map(_parse_mmpose_person, entry["instances"]))
        return collector.build("MMPose JSON", joint_names, counts_from_one=is_demo)


def scan_coco(path: Path) -> ScannedSource:
    """Scan a list of results, as AlphaPose and others write it, or an annotation file."""
    image_count = 0

    def iter_image_ids() -> Iterator[list[bytes]]:
        nonlocal image_count
        for chunk in iter_checked_chunks(path):
            image_count += has_images and chunk.count(b'"file_name"')
            check_limit(path, "frames", image_count)
            yield _IMAGE_ID.findall(chunk)

    with wrap_read_errors(path, _COCO_CONTENT):
        has_images = is_json_object(path)
        frame_count, person_count, _ = measure_frame_labels(
            path, chain.from_iterable(iter_image_ids()), 0
        )
        people = _peek_records(path, "annotations.item" if has_images else "item")
        joint_count = next((len(x["keypoints"]) // 3 for x in people if x.get("keypoints")), 0)
    extent = Extent(max(frame_count, image_count), person_count, joint_count)
    return ScannedSource(
        extent, partial(_read_coco_annotations if has_images else _read_coco_results, path)
    )


def _read_coco_results(path: Path) -> CameraDetections:
    with wrap_read_errors(path, _COCO_CONTENT):
        collector = DetectionCollector(path)
        image_names: dict[int, str] = {}
        for result in iter_json(path, "item"):
            frame = parse_frame_label(label := result["image_id"])
            if isinstance(label, str) and image_names.setdefault(frame, label) != label:
                raise ValueError(
                    f"{image_names[frame]!r} and {label!r} both end in frame number {frame}"
                )
            collector.add(frame, [_parse_coco_person(result)])
        return collector.build("COCO JSON", omits_empty_frames=True)


def _read_coco_annotations(path: Path) -> CameraDetections:
    with wrap_read_errors(path, _COCO_CONTENT):
        collector = DetectionCollector(path)
        # An id is only a key: the frame number is in the image's file name.
        frames = {}
        for image in iter_json(path, "images.item"):
            frames[image["id"]] = parse_frame_label(image.get("file_name", image["id"]))
            check_limit(path, "frames", len(frames))
        if not frames:
            raise ValueError("it is neither a list of results nor an object that lists images")
        if len(set(frames.values())) < len(frames):
            raise ValueError("two images have the same frame number: use one file per camera")
        for frame in frames.values():
            collector.add(frame, [])
        for person in iter_json(path, "annotations.item"):
            collector.add(frames[person["image_id"]], [person.get("keypoints")])
        joint_names = next(iter_json(path, "categories.item.keypoints"), None)
        return collector.build("COCO JSON", joint_names)


def _peek_records(path: Path, prefix: str) -> Iterator[Any]:
    return islice(iter_json(path, prefix), _MAX_PEEKED_RECORDS)


def _parse_openpose_person(person: dict[str, Any]) -> list[float]:
    # The key had no "_2d" in OpenPose's first versions.
    return person["pose_keypoints" if "pose_keypoints" in person else "pose_keypoints_2d"]


def _parse_coco_person(result: dict[str, Any]) -> list[float]:
    keypoints, score = result["keypoints"], result.get("score") or 1
    # COCO recommends a flag of 1 for every joint; then only the score carries the confidence.
    if set(keypoints[2::3]) <= {0, 1} and 0 < score < 1:
        keypoints[2::3] = [flag * score for flag in keypoints[2::3]]
    return keypoints


def _parse_mmpose_person(person: dict[str, Any]) -> list[float]:
    points, scores = person["keypoints"], person["keypoint_scores"]
    if len(points) != len(scores) or (points and len(points[0]) != 2):
        raise ValueError("keypoints must be 2D points, with one entry of keypoint_scores each")
    return [value for (x, y), score in zip(points, scores, strict=True) for value in (x, y, score)]


def _parse_mmpose_names(names: dict[str, str]) -> list[str] | None:
    return [names[str(joint)] for joint in range(len(names))] or None
