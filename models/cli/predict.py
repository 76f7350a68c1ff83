"""Estimate tracked 3D poses from each camera's 2D keypoints."""

import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from pose_kernels.io import InputError, check_poses_output
from pose_kernels.io.trc_rows import make_row_grid

from ..devices import resolve_device
from ..pipeline import DEFAULT_MODEL, MODELS, Pipeline, smooth
from ..pipeline.networks import NetworkSet
from ..pipeline.records import collect_records, pack_records
from ..pipeline.tracking import DEFAULT_FPS
from ..pipeline.tracks import select_tracks
from . import predict_summary as summary
from .arguments import parse_positive_float
from .inputs import add_input_arguments, read_and_check_inputs
from .outputs import check_output, save_poses

_FIRST_PROGRESS_SECONDS, _MAX_PROGRESS_INTERVAL_SECONDS = 2.0, 60.0


def add_arguments(parser: ArgumentParser) -> None:
    add_input_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the .npz, .csv or .trc file to write")
    add("--model", choices=MODELS, help=f"default: {DEFAULT_MODEL}, or what --weights need")
    help_text = "a file from train that replaces the pretrained weights; at most one per network"
    add("--weights", type=Path, action="append", default=[], help=help_text)
    add("--device", default="cpu", help="runs the networks: cpu (the default), cuda or cuda:INDEX")
    add("--fps", type=parse_positive_float, help="the frame rate, which a TRC file requires")
    add("--all-joints", action="store_true", help="also the joints that COCO lacks, such as feet")
    add("--person", type=_parse_person, metavar="ID", help="only this track: its id, or main")
    help_text = "low-pass filter the poses at this cutoff frequency; 6 if no number follows"
    add("--smooth", type=parse_positive_float, nargs="?", const=6.0, metavar="HZ", help=help_text)
    add("--keep-brief", action="store_true", help="keep brief tracks, which are likely spurious")
    add("--force", action="store_true", help="continue even if the check finds a fault")


def run(arguments: Namespace) -> None:
    device = resolve_device(arguments.device)
    check_poses_output(arguments.out, arguments.fps)
    check_output(arguments.out, [arguments.calibration, arguments.keypoints, *arguments.weights])
    networks = NetworkSet.from_files(arguments.model, arguments.weights)
    keypoints, report = read_and_check_inputs(arguments, networks)
    if report.fault and not arguments.force:
        raise InputError(f"{arguments.calibration}: {report.fault}")
    if report.fault:
        print(f"Warning: {report.fault}. Continuing with {report.world.describe()}")

    pipeline = Pipeline(
        report.cameras,
        report.world,
        model=arguments.model,
        weights=arguments.weights,
        skeleton=keypoints.skeleton,
        all_joints=arguments.all_joints,
        fps=arguments.fps,
        device=device,
        normalize_confidence=False,  # read_keypoints did, from the whole recording
        camera_names=keypoints.views,
    )
    frames, joint_names = keypoints.frames, pipeline.skeleton.joint_names
    people = map(pipeline, _show_progress(keypoints.points), frames.tolist())
    records = collect_records(people, len(frames), len(joint_names))
    selection = select_tracks(
        records,
        frames,
        joint_names,
        person=arguments.person,
        keep_brief=arguments.keep_brief,
        target=pipeline.target,
        body=report.world.body,
    )
    tracks = pack_records(records, selection.output_ids, frames, joint_names)
    fps, step = arguments.fps or DEFAULT_FPS, make_row_grid(frames).period
    if step > 1 and (arguments.fps or arguments.smooth):
        print(
            f"Frame numbers advance by {step:.4g}, which gives {fps / step:.3g} poses per second. "
            "If they are timestamps, pass their rate as --fps, such as 1000 for milliseconds"
        )
    if arguments.smooth:
        cutoff = min(arguments.smooth, fps / step / 2)  # the Nyquist frequency
        print(f"Smoothing at {cutoff:.3g} Hz, for {fps:g} frames per second (--fps)")
        tracks = smooth(tracks, fps / cutoff)
    tracks = tracks._replace(
        up=np.array(report.world.up),
        floor=report.world.floor,
        fps=arguments.fps,
        camera_names=keypoints.views,
        cameras=report.world.to_metres(report.cameras),
    )
    files = save_poses(arguments.out, tracks, keypoints.skeleton)
    print(
        *summary.describe_tracks(files, tracks, records, selection),
        *summary.describe_empty_frames(tracks),
        *summary.describe_unused_input(pipeline, keypoints.views, keypoints.skeleton),
        *summary.describe_inferred_joints(tracks),
        sep="\n",
    )


def _show_progress(frames: NDArray) -> Iterator[NDArray]:
    """Yield `frames`, with a progress bar on a terminal, or else with occasional lines."""
    if sys.stderr.isatty():
        yield from tqdm(frames, unit="frame", leave=False)
        return
    start, deadline = time.monotonic(), _FIRST_PROGRESS_SECONDS
    for index, frame in enumerate(frames):
        if (elapsed := time.monotonic() - start) >= deadline:
            print(f"Processed {index} of {len(frames)} frames in {elapsed:.0f} s", flush=True)
            deadline = elapsed + min(elapsed, _MAX_PROGRESS_INTERVAL_SECONDS)
        yield frame


def _parse_person(text: str) -> int | str:
    if text != "main" and not text.isdecimal():
        raise ArgumentTypeError(f"expected a track id or main, got {text!r}")
    return text if text == "main" else int(text)
