"""Score poses, or a model, on a benchmark or against custom labels."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pose_kernels.io import InputError
from pose_kernels.io.files import atomic_write, wrap_read_errors

from .. import datasets
from ..ctp import CTP
from ..datasets import Take, human36m, panoptic
from ..datasets.identification import identify_dataset
from ..evaluation import reports, to_campus_joints, to_shelf_joints
from ..evaluation.inference import list_views, predict_take
from ..evaluation.predictions import Prediction, read_labeled_poses, read_predictions
from ..evaluation.thresholds import Thresholds, measure_label_size, round_threshold
from ..hourglass_gcn import HourglassGCN, RayGCN
from ..network import Network
from ..pipeline import MODELS
from .arguments import (
    add_world_arguments,
    parse_camera_names,
    parse_frame_ranges,
    parse_image_size,
    parse_positive_float,
    parse_positive_int,
    select_frame_rows,
)
from .dataset_inputs import add_split_argument, choose_split
from .evaluate_pipeline import run_pipeline
from .outputs import check_output, check_suffix

_BENCHMARKS: dict[
    str, tuple[str, Callable[[Sequence[Prediction], Thresholds], reports.MetricReport]]
] = {
    "shelf": ("Shelf", partial(reports.make_pcp_report, convert=to_shelf_joints)),
    "campus": ("Campus", partial(reports.make_pcp_report, convert=to_campus_joints)),
    "panoptic": ("CMU Panoptic", reports.make_panoptic_report),
    "human36m": ("Human3.6M", reports.make_human36m_report),
    "mpi-inf-3dhp": ("MPI-INF-3DHP", reports.make_mpi_inf_3dhp_report),
    "poses": ("a pose file", reports.make_general_report),
}
_MULTI_PERSON_DATASETS = ("shelf", "campus", "panoptic", "poses")
_RIG_OPTIONS = ("image_size", "skeleton", "units", "up")
# The datasets that support each of these options.
_SUPPORTED_DATASETS = {
    "takes": ("panoptic", "human36m", "mpi-inf-3dhp"),
    "keypoints": ("human36m", *_MULTI_PERSON_DATASETS),
    "calibration": ("human36m", *_MULTI_PERSON_DATASETS),
    **dict.fromkeys(_RIG_OPTIONS, _MULTI_PERSON_DATASETS),
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--labels", type=Path, required=True, help="a dataset's directory or file, or a pose file")
    add("--dataset", choices=_BENCHMARKS, help="default: identified from the labels")
    group = parser.add_argument_group("what to score, one of")
    add_source = group.add_mutually_exclusive_group(required=True).add_argument
    add_source("--poses", type=Path, help="an npz file from predict, or a directory of them")
    add_source("--model", choices=MODELS, help="run it on --keypoints")
    add_source("--weights", type=Path, help="as --model, with a network from train")
    add("--frame-offset", type=int, default=0, help="the benchmark's number for the file's frame 0")
    add_names = partial(add, type=parse_camera_names, metavar="A,B,...")
    add_names("--takes", help="subjects or sequences; default: the test set")
    add_split_argument(parser)
    add("--frames", type=parse_frame_ranges, metavar="FIRST-LAST", help="score only these frames")
    step_help = f"every Nth frame; default: {panoptic.TEST_STEP} on Panoptic, else 1"
    add("--step", type=parse_positive_int, metavar="N", help=step_help)
    add_names("--views", help="the model's cameras")
    add("--keypoints", type=Path, help="the model's input; default: the true 2D joints")
    add("--calibration", type=Path, help="default: the dataset's, beside its labels")
    add("--image-size", type=parse_image_size, metavar="WxH", help="pixels; default: the file's")
    add("--skeleton", help="the keypoints' joints; default: inferred")
    add_world_arguments(parser)
    add("--out", type=Path, metavar="FILE.json", help="also save the metrics")

    add = parser.add_argument_group(
        "the thresholds, by default scaled by the body size"
    ).add_argument
    add("--body-size", type=parse_positive_float, help="relative to an adult; default: the labels'")
    add_distance = partial(add, type=_parse_threshold, metavar="MM")
    add_distance("--pck-threshold", help="of PCK, and the largest of AUC; for adults 150")
    add_distance("--match-distance", help="within which a label is found; for adults 500")
    add(
        "--ap-thresholds",
        type=_parse_thresholds,
        metavar="MM,MM,...",
        help="for adults 25,50,...150",
    )


def run(arguments: Namespace) -> None:
    if arguments.out:
        check_suffix(arguments.out, ".json")
        calibration = arguments.calibration or arguments.labels.parent / human36m.CALIBRATION
        inputs = arguments.labels, arguments.poses, arguments.weights, arguments.keypoints
        check_output(arguments.out, [*inputs, calibration])
    dataset = arguments.dataset or identify_dataset(arguments.labels)
    title, make_report = _BENCHMARKS[dataset]
    _check_options(arguments, dataset, title)
    split = choose_split(arguments, dataset)
    takes = _read_takes(arguments, dataset, split)
    body_size = arguments.body_size or (measure_label_size(takes[0]) if dataset == "poses" else 1)
    given = {
        "pck": arguments.pck_threshold,
        "ap": arguments.ap_thresholds,
        "match": arguments.match_distance,
    }
    thresholds = Thresholds.from_body_size(body_size)._replace(
        **{k: x for k, x in given.items() if x}
    )
    takes = _select_frames(takes, arguments, dataset)
    if arguments.poses:
        predictions = read_predictions(arguments.poses, takes, arguments.frame_offset)
    else:
        predictions = _run_model(arguments, takes, dataset)
    with wrap_read_errors(
        arguments.poses or arguments.labels, "poses with the joints that are scored"
    ):
        report = make_report(predictions, thresholds)

    frame_count = sum(len(take.frames) for take in takes)
    names = ", ".join(dict.fromkeys(take.subject for take in takes))
    print(f"{'labels':<17} {title}{f' ({names})' * (names != title)}; frames scored: {frame_count}")
    if split:
        print(f"{'split':<17} {panoptic.SPLITS[split].describe()}")
    if not arguments.poses:
        source = arguments.keypoints or "the ground-truth 2D joints, not detections"
        print(f"{'keypoints':<17} {source}; cameras {', '.join(predictions[0].take.views)}")
    if body_size != 1:
        print(
            f"{'body size':<17} {body_size:g} of an adult's; found within {thresholds.match:g} mm"
        )
    print(report)
    if arguments.out:
        metrics = {"dataset": dataset, "frames": frame_count, **report.values}
        metrics |= {"body_size": body_size, "thresholds": thresholds._asdict()}
        metrics |= {"split": split} if split else {}
        # JSON has no NaN, so a metric without samples is null.
        metrics = json.loads(json.dumps(metrics), parse_constant=lambda _: None)
        with atomic_write(arguments.out) as file:
            file.write(json.dumps(metrics, indent=2).encode() + b"\n")


def _parse_threshold(text: str) -> float:
    return round_threshold(parse_positive_float(text, "a distance in millimetres"))


def _parse_thresholds(text: str) -> list[float]:
    return sorted({*map(_parse_threshold, text.split(","))})


def _check_options(arguments: Namespace, dataset: str, title: str) -> None:
    for option, allowed in _SUPPORTED_DATASETS.items():
        if getattr(arguments, option) and dataset not in allowed:
            flag = option.replace("_", "-")
            raise InputError(f"{arguments.labels}: --{flag} does not apply to {title}")
    for option in ("views", "keypoints", "calibration", *_RIG_OPTIONS):
        if arguments.poses and getattr(arguments, option):
            flag = option.replace("_", "-")
            raise InputError(f"{arguments.poses}: --{flag} is for --model, not for a pose file")


def _read_takes(arguments: Namespace, dataset: str, split: str | None) -> list[Take]:
    labels, takes = arguments.labels, arguments.takes
    match dataset:
        case "panoptic":
            step = arguments.step or panoptic.TEST_STEP
            return datasets.read_panoptic(labels, takes, step, split or panoptic.DEFAULT_SPLIT)
        case "human36m":
            inputs = arguments.keypoints, arguments.calibration
            return datasets.read_human36m(labels, takes or human36m.TEST_SUBJECTS, *inputs)
        case "mpi-inf-3dhp":
            return datasets.read_mpi_inf_3dhp(labels, takes)
        case "poses":
            return read_labeled_poses(labels)
    read = datasets.read_shelf if dataset == "shelf" else datasets.read_campus
    # --frames may select frames outside the test set.
    return read(labels, None) if arguments.frames else read(labels)


def _select_frames(takes: list[Take], arguments: Namespace, dataset: str) -> list[Take]:
    step = None if dataset == "panoptic" else arguments.step  # its reader skips files instead
    takes = [t.select_frames(select_frame_rows(t.frames, arguments.frames)[::step]) for t in takes]
    if not (takes := [take for take in takes if len(take.frames)]):
        raise InputError(f"{arguments.labels}: no frame to score")
    return takes


def _run_model(arguments: Namespace, takes: list[Take], dataset: str) -> list[Prediction]:
    if dataset in _MULTI_PERSON_DATASETS:
        return [run_pipeline(arguments, take, dataset) for take in takes]
    if any(take.cameras is None or take.keypoints is None for take in takes):
        hint = "its test set has one camera: name studio takes, as in --takes S8"
        if dataset == "human36m":
            hint = f"pass {human36m.CALIBRATION} as --calibration, and --keypoints"
        raise InputError(f"{arguments.labels}: a model needs cameras and keypoints: {hint}")
    network: Any = RayGCN.pretrained() if arguments.model == "hourglass-gcn" else None
    if arguments.weights:
        network = Network.load(arguments.weights)
    if CTP in MODELS.get(arguments.model, ()) or not isinstance(
        network, HourglassGCN | RayGCN | None
    ):
        return [run_pipeline(arguments, take, dataset) for take in takes]
    progress = tqdm(takes, unit="take", leave=False, disable=None)
    selected = (
        take.select_views(arguments.views or list_views(take, network)) for take in progress
    )
    source = arguments.weights or "the network"
    return [prediction for take in selected for prediction in predict_take(take, network, source)]
