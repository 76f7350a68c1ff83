"""`evaluate`'s models on multi-person labels, and CTP on any: `predict`'s pipeline runs them."""

from argparse import Namespace

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from pose_kernels.geometry import Cameras, Skeleton
from pose_kernels.geometry.world import World
from pose_kernels.io import Calibration, InputError

from ..data.recording import project_labels
from ..datasets import Take
from ..evaluation.predictions import Prediction, pair_tracks
from ..pipeline import Pipeline, gather
from ..pipeline.networks import NetworkSet
from ..rig import world_from_cameras
from .dataset_inputs import read_selected_calibration, resolve_take_inputs
from .inputs import read_and_check_inputs
from .outputs import check_output


def run_pipeline(arguments: Namespace, take: Take, dataset: str) -> Prediction:
    """Run --model or --weights on the keypoints of `take`, or else on its projected labels."""
    if take.cameras is not None and take.keypoints is not None and take.keypoint_skeleton:
        take = take.select_views(arguments.views or take.views)
        assert take.cameras is not None and take.keypoints is not None and take.keypoint_skeleton
        if len(take.views) < 2:
            raise InputError(f"{take.name}: at least two cameras are needed, got 1")
        calibration = Calibration(list(take.views), take.cameras, dataset, "m", sized=True)
        world = world_from_cameras(calibration, 1.0, take.up)
        inputs = take.frames, take.keypoints[:, :, None], take.keypoint_skeleton
        return _predict_take(arguments, take, take.cameras, world, *inputs)

    if dataset == "poses" and not arguments.keypoints:
        raise InputError(f"{arguments.labels}: a model needs --keypoints and --calibration")
    arguments = resolve_take_inputs(arguments, dataset, take)
    if arguments.out:
        check_output(arguments.out, [arguments.calibration])
    if not arguments.keypoints:
        calibration = read_selected_calibration(arguments)
        world = world_from_cameras(calibration, arguments.units, arguments.up)
        points = project_labels(take.poses, world.to_metres(calibration.cameras))
        take = take._replace(views=tuple(calibration.names))
        return _predict_take(
            arguments, take, calibration.cameras, world, take.frames, points, take.skeleton
        )

    networks = NetworkSet.from_files(arguments.model, filter(None, [arguments.weights]))
    keypoints, report = read_and_check_inputs(arguments, networks)
    if report.fault:
        raise InputError(f"{arguments.calibration}: {report.fault}")
    take = take._replace(views=tuple(keypoints.views))
    inputs = keypoints.frames + arguments.frame_offset, keypoints.points, keypoints.skeleton
    return _predict_take(arguments, take, report.cameras, report.world, *inputs)


def _predict_take(
    arguments: Namespace,
    take: Take,
    cameras: Cameras,
    world: World,
    frames: NDArray,
    points: NDArray,
    skeleton: Skeleton,
) -> Prediction:
    """Estimate those of the labels' `frames` that are scored, from (F, V, N, J, 3) `points`."""
    source = arguments.keypoints or arguments.labels
    if missing := len(np.setdiff1d(take.frames, frames)):
        raise InputError(
            f"{source}: lacks {missing} of {take.name}'s scored frames, {take.frames[0]} to "
            f"{take.frames[-1]}: pass --frame-offset, the labels' number for the keypoints' "
            "frame 0, or select --frames"
        )
    pipeline = Pipeline(
        cameras,
        world,
        model=arguments.model,
        weights=filter(None, [arguments.weights]),
        skeleton=skeleton,
        normalize_confidence=False,
        camera_names=take.views,
    )
    rows = np.flatnonzero(np.isin(frames, take.frames))
    people = (
        pipeline(points[row], frames[row])
        for row in tqdm(rows, unit="frame", leave=False, disable=None)
    )
    # Between sparse frames a track breaks, so its length does not reveal a false positive.
    is_sparse = len(rows) < 2 or bool(np.median(np.diff(rows)) > 1)
    tracks = gather(frames[rows], people, pipeline.skeleton.joint_names, keep_brief=is_sparse)
    return pair_tracks(source, tracks, pipeline.skeleton, take, frame_offset=0)
