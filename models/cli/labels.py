"""`train`'s labeled recordings: labels with their keypoints and calibration."""

from argparse import Namespace
from collections.abc import Callable

import numpy as np

from pose_kernels.io import InputError, read_calibration, read_keypoints, read_poses

from ..data.recording import LabeledRecording, LabelPairing
from ..datasets import Take, panoptic, shelf
from ..evaluation.predictions import read_labeled_poses
from ..rig import check_rig, world_from_cameras
from ..trained_rig import TrainedRig
from .dataset_inputs import read_selected_calibration, resolve_take_inputs
from .flags import insert_flags


def read_recordings(
    arguments: Namespace, dataset: str, split: str | None, log: Callable[[str], None]
) -> list[LabeledRecording]:
    """Read the training frames of --labels, with their --keypoints and --calibration."""
    labels = arguments.labels
    if dataset == "poses" and not (arguments.keypoints and arguments.calibration):
        raise InputError(f"{labels}: training on these labels needs --keypoints and --calibration")
    if arguments.model != "ctp" and not arguments.keypoints:
        raise InputError(f"{labels}: training a GCN on these labels needs --keypoints")
    if dataset == "poses":
        takes, up = read_labeled_poses(labels), read_poses(labels).up
        if arguments.up is None and up is not None:
            arguments = Namespace(**vars(arguments) | {"up": tuple(up / np.linalg.norm(up))})
    elif split:
        takes, names = panoptic.read_training_takes(labels, split), panoptic.SPLITS[split].training
        log(f"Split: {panoptic.SPLITS[split].describe()}")
        if missing := [name for name in names if name not in {take.name for take in takes}]:
            log(f"Warning: its training sequences {', '.join(missing)} are missing")
    else:
        takes = [shelf.read_training_take(labels, dataset)]
    if not arguments.keypoints:
        log("Simulating the labels' detections, since there are no --keypoints")
    read = _match_keypoints if arguments.keypoints else _project_labels
    recordings = []
    for take in takes:
        recording = read(resolve_take_inputs(arguments, dataset, take), take, log)
        try:
            _, held_out = recording.split_by_time()
        except InputError as error:
            raise InputError(f"{labels}: {error}") from error
        log(
            f"{take.name if split else 'Labels'}: {recording.locatable.sum()} poses of "
            f"{len(recording.skeleton)} joints in {len(recording.frames)} frames, body size "
            f"{recording.body_size:g} of an adult's; "
            f"frames {held_out.frames[0]} to {held_out.frames[-1]} are held out"
        )
        if dropped := [
            x for x in take.skeleton.joint_names if x not in recording.skeleton.joint_names
        ]:
            log(f"Skipped joints without labels: {', '.join(dropped)}")
        recordings.append(recording)
    return recordings


def find_common_rig(recordings: list[LabeledRecording]) -> TrainedRig | None:
    """Return the recordings' rig, or None if their calibrations differ, as Panoptic's do."""
    first, *others = (recording.rig for recording in recordings)
    try:
        for rig in others:
            first.match_cameras(rig.cameras)
    except InputError:
        return None
    return first


def _project_labels(
    arguments: Namespace, take: Take, log: Callable[[str], None]
) -> LabeledRecording:
    calibration = read_selected_calibration(arguments)
    world = world_from_cameras(calibration, arguments.units, arguments.up)
    log(f"{calibration.format}: {len(calibration.names)} cameras, {world.describe()}")
    rig = TrainedRig.from_calibration(calibration.names, calibration.cameras, world)
    return LabeledRecording.from_labels(
        take.select_frames(np.isfinite(take.poses).any((1, 2, 3))), rig
    )


def _match_keypoints(
    arguments: Namespace, take: Take, log: Callable[[str], None]
) -> LabeledRecording:
    calibration = read_calibration(arguments.calibration, arguments.image_size)
    names, sizes = calibration.names, calibration.cameras.image_size if calibration.sized else None
    keypoints = read_keypoints(
        arguments.keypoints, names, arguments.views, arguments.skeleton, sizes
    )
    for note in keypoints.notes:
        log(insert_flags(note, arguments))
    cameras = calibration.cameras.select([names.index(view) for view in keypoints.views])
    try:
        pairing = LabelPairing.from_take(take, keypoints, arguments.frame_offset or 0)
        unit = pairing.infer_unit(cameras, arguments.units)
        report = check_rig(calibration, keypoints, unit, arguments.up)
        recording = pairing.make_recording(report.cameras, report.world)
    except InputError as error:
        raise InputError(f"{arguments.labels}: {error}") from error
    if report.fault:
        raise InputError(f"{arguments.calibration}: {report.fault}")

    log(f"{calibration.format}: {len(keypoints.views)} cameras, {report.world.describe()}")
    return recording
