"""Draw a pose file as a PNG, a GIF, or an HTML page that plays it in 3D."""

import math
import statistics
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry.skeleton import COCO17, convert_poses, skeleton_of
from pose_kernels.io import InputError, PoseTracks, read_calibration, read_poses
from pose_kernels.io.files import atomic_write, wrap_read_errors
from pose_kernels.view import Scene, Viewpoint
from pose_kernels.view.page import PHONE_ASPECT, write_page
from pose_kernels.view.scene import ADULT_SIZE, measure_body_size, sample_poses
from pose_kernels.view.viewpoint import DEFAULT_ELEVATION

from ..pipeline.tracking import DEFAULT_FPS
from ..rig import world_from_cameras
from ..rig.vertical import estimate_floor, estimate_vertical
from .arguments import (
    add_world_arguments,
    parse_frame_ranges,
    parse_image_size,
    parse_positive_int,
    select_frame_rows,
)
from .outputs import check_output, check_suffix, choose_default_output

_DEFAULT_SIZES = {".png": (1600, 900), ".gif": (800, 450), ".html": (1600, 800)}
_MIN_SIDE, _MAX_SIDE = 64, 4096
_MAX_GIF_FPS = 30
_MAX_GIF_PIXELS = 600 * 800 * 450  # Pillow keeps all images in memory: 600 at the default size
_MAX_PAGE_JOINTS = 50_000_000  # over frames and slots; the browser stores 7 bytes for each


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("file", nargs="?", type=Path, help="an npz file from predict")
    source.add_argument("--poses", type=Path, metavar="FILE", help="the same, as in evaluate")
    add, within = parser.add_argument, _make_float_parser
    add("--out", type=Path, help="a .html, .gif or .png; default: FILE.html")
    add("--frames", type=parse_frame_ranges, metavar="FIRST-LAST", help="only these frames")
    add("--step", type=parse_positive_int, metavar="N", help="every Nth frame")
    add("--fps", type=within(0.01, 1e5), help=f"default: the file's, or else {DEFAULT_FPS:g}")
    add("--title", help="default: the file's name")
    add("--size", type=_parse_output_size, metavar="WxH", help="of a PNG or GIF, in pixels")
    add("--azimuth", type=within(-360, 360), help="degrees; default: the least occluded side")
    add("--elevation", type=within(0, 90), default=DEFAULT_ELEVATION, help="default: %(default)g°")
    add("--zoom", type=within(0.1, 100), default=1.0, help="default: 1, which shows the cameras")
    add("--calibration", type=Path, help="the cameras, if the file contains none")
    add_world_arguments(parser)


def run(arguments: Namespace) -> None:
    source = arguments.file or arguments.poses
    tracks = _read_tracks(source, arguments)
    output = arguments.out or choose_default_output(source.with_suffix(".html"), "view")
    check_suffix(output, ".html", ".gif", ".png")
    check_output(output, [source, arguments.calibration])
    suffix = output.suffix.lower()
    rows = select_frame_rows(tracks.frames, arguments.frames)[:: arguments.step]
    if not len(rows):
        span = f", only {min(tracks.frames)} to {max(tracks.frames)}" if len(tracks.frames) else ""
        raise InputError(f"{source}: no frame to draw{span}")
    if suffix == ".html" and len(rows) * math.prod(tracks.poses.shape[1:3]) > _MAX_PAGE_JOINTS:
        raise InputError(f"{source}: too long for one page: pass --frames or --step")

    width, height = size = arguments.size or _DEFAULT_SIZES[suffix]
    fps = arguments.fps or tracks.fps or DEFAULT_FPS
    title = source.name if arguments.title is None else arguments.title
    title = title.encode(errors="replace").decode()  # a file's name need not be valid Unicode
    rate = fps / max(np.median(np.diff(tracks.frames[rows])) if len(rows) > 1 else 1, 1)
    summary = f"{len(rows)} frames at {rate:.3g} fps"
    if suffix == ".png":
        rows = _select_still_row(tracks, rows)
        summary = f"frame {tracks.frames[rows[0]]}"
    elif suffix == ".gif":
        rows, rate, summary = _subsample_gif(rows, rate, _MAX_GIF_PIXELS // (width * height))
    with wrap_read_errors(source, "a pose_kernels pose file"):
        scene = make_scene(tracks, rows)
    framing = arguments.azimuth, arguments.elevation, arguments.zoom
    viewpoint = Viewpoint.from_scene(scene, width / height, *framing)

    with atomic_write(output) as file:
        if suffix == ".html":
            narrow = Viewpoint.from_scene(scene, PHONE_ASPECT, *framing, include_cameras=False)
            write_page(file, scene, viewpoint, narrow, title, fps)
        else:
            from pose_kernels.view import export  # matplotlib is slow to import

            if suffix == ".png":
                export.write_png(file, scene, viewpoint, size, title)
            else:
                export.write_gif(file, scene, viewpoint, size, title, rate)
    track_count = len(np.unique(scene.track_id[scene.track_id >= 0]))
    print(f"Wrote {output}: {summary}, with {track_count} track{'s' * (track_count != 1)}")


def make_scene(tracks: PoseTracks, rows: NDArray | slice = slice(None)) -> Scene:
    """Build the scene of `rows`. A missing vertical or floor is estimated from all the poses."""
    poses, up, floor = sample_poses(tracks.poses), tracks.up, tracks.floor
    if up is None:
        coco_poses = convert_poses(poses, skeleton_of(tracks.joint_names), COCO17)
        up = np.array(estimate_vertical(None, coco_poses).snap_to_axis())
    if floor is None:  # at adult size, for which the estimator's tolerances are set
        scale = measure_body_size(poses, up) / ADULT_SIZE
        floor = scale * (estimate_floor(poses / scale, up / np.linalg.norm(up)) or 0)
    return Scene.from_tracks(tracks, up, floor, rows)


def _read_tracks(path: Path, arguments: Namespace) -> PoseTracks:
    tracks = read_poses(path)
    if arguments.up:
        tracks = tracks._replace(up=np.array(arguments.up), floor=None)
    if arguments.calibration:
        calibration = read_calibration(arguments.calibration)
        world = world_from_cameras(calibration, arguments.units, arguments.up)
        cameras = world.to_metres(calibration.cameras)
        if not calibration.sized:  # only the frustums use the size, so an estimate suffices
            cameras = cameras.replace(image_size=2 * cameras.K[:, :2, 2])
        tracks = tracks._replace(cameras=cameras, camera_names=calibration.names)
    return tracks


def _select_still_row(tracks: PoseTracks, rows: NDArray) -> NDArray:
    """Return as (1,) the middle one of the `rows` with at least the median person count."""
    counts = np.isfinite(tracks.poses[rows, :, :, 0]).any(-1).sum(-1)
    # Not np.median, whose overloads take mypy two minutes to resolve here.
    nonzero_counts: list[int] = counts[counts > 0].tolist()
    min_count = statistics.median(nonzero_counts) if nonzero_counts else 0
    candidates = rows[counts >= min_count]
    return candidates[[len(candidates) // 2]]


def _subsample_gif(rows: NDArray, rate: float, max_count: int) -> tuple[NDArray, float, str]:
    """Return the rows, rate and summary within `_MAX_GIF_FPS`: a time-lapse above `max_count`."""
    real_time_step = math.ceil(rate / _MAX_GIF_FPS)
    step = max(real_time_step, math.ceil(len(rows) / max_count))
    summary = f"{len(rows[::step])} frames at {rate / real_time_step:.3g} fps"
    if step > real_time_step:
        summary += f", {step / real_time_step:.3g} times as fast (select fewer with --frames)"
    return rows[::step], rate / real_time_step, summary


def _make_float_parser(low: float, high: float) -> Callable[[str], float]:
    def parse_float(text: str) -> float:
        if not low <= float(text) <= high:
            raise ArgumentTypeError(f"expected a number from {low:g} to {high:g}, got {text}")
        return float(text)

    return parse_float


def _parse_output_size(text: str) -> tuple[int, int]:
    if not _MIN_SIDE <= min(size := parse_image_size(text)) <= max(size) <= _MAX_SIDE:
        raise ArgumentTypeError(f"expected sides of {_MIN_SIDE} to {_MAX_SIDE}, got {text!r}")
    return size
