"""Train a network, or fine-tune one for a rig. The same command resumes an interrupted run."""

import json
import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pose_kernels.io import InputError

from ..datasets.identification import identify_dataset
from ..hourglass_gcn import HourglassGCN
from ..rig import world_from_cameras
from ..trained_rig import TrainedRig
from .arguments import add_world_arguments, parse_camera_names, parse_image_size
from .dataset_inputs import add_split_argument, choose_split, read_selected_calibration
from .labels import find_common_rig, read_recordings

_LIFTING_DATASETS = ("human36m", "mpi-inf-3dhp")
_SIZE_OPTIONS = ("epochs", "steps_per_epoch", "batch_size")
_RECIPE_OPTIONS = {*_SIZE_OPTIONS, "learning_rate"}
_RUN_OPTIONS = ("seed", "precision", "workers", "compile")
# Each option requires at least one of the listed options.
_DEPENDENCIES = {
    "units": ["calibration", "labels"],
    "up": ["calibration", "labels"],
    "image_size": ["calibration", "labels"],
    "views": ["calibration", "labels"],
    "keypoints": ["labels"],
    "skeleton": ["keypoints"],
    "frame_offset": ["keypoints"],
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    add = parser.add_argument_group("the network").add_argument
    add("--model", choices=("hourglass-gcn", "ctp"), required=True)
    add("--preset", choices=["paper"], help="the published network, not the shipped design")
    add(
        "--set",
        type=_parse_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a setting of the network, such as views=3 or widths=[64,128,256]",
    )
    add("--weights", type=Path, help="initial weights; with --calibration, the shipped ones")

    add = parser.add_argument_group("the data").add_argument
    add("--poses", type=Path, help="a pose bank's directory; default: built-in poses")
    add("--calibration", type=Path, help="train for this rig; default: for any")
    add("--image-size", type=parse_image_size, metavar="WxH", help="in pixels; default: the file's")
    add_world_arguments(parser)
    add("--labels", type=Path, help="an npz pose file, or a dataset's directory or file")
    add_split_argument(parser)
    add("--keypoints", type=Path, help="the labeled frames' 2D detections")
    add("--skeleton", help="the keypoints' joints; default: inferred")
    add("--frame-offset", type=int, help="the labels' number for the keypoints' frame 0")
    add(
        "--views",
        type=parse_camera_names,
        metavar="A,B,...",
        help="the cameras to use; default: all",
    )

    add = parser.add_argument_group("the run").add_argument
    add("--seed", type=_make_int_parser(0), default=0)
    for name in _SIZE_OPTIONS:
        add(f"--{name.replace('_', '-')}", type=_make_int_parser(1), help="default: the recipe's")
    add("--learning-rate", type=_parse_learning_rate, help="the peak value; default: the recipe's")
    add("--precision", choices=["32-true", "bf16-mixed", "16-mixed"], default="32-true")
    add("--workers", type=_make_int_parser(0), default=0, help="data loader processes")
    add("--compile", action="store_true", help="compile the training step with torch.compile")


def run(arguments: Namespace) -> None:
    _check_options(arguments)
    if find_spec("lightning") is None:
        raise InputError("training needs Lightning: install pose-kernels[train]")
    from ..training.config import make_training_config
    from ..training.curves import plot_curves
    from ..training.labeled_config import make_labeled_config
    from ..training.loop import is_rank_zero, train_network
    from ..training.paper_gcn import read_splits, select_rig_views
    from ..training.run_directory import RunFiles

    log = print if is_rank_zero() else lambda _: None
    model = arguments.model, arguments.preset, dict(arguments.set), arguments.weights
    labels, splits = arguments.labels, None
    dataset = labels and identify_dataset(labels)
    split = choose_split(arguments, dataset)
    if dataset and dataset not in _LIFTING_DATASETS:
        recordings = read_recordings(arguments, dataset, split, log)
        rig, config = find_common_rig(recordings), make_labeled_config(*model, recordings)
    else:
        if dataset:
            _check_lifting_options(arguments)
            splits = read_splits(labels, arguments.keypoints, arguments.views)
        elif not arguments.poses:
            log("Training on the built-in poses")
        rig = arguments.calibration and _read_rig(arguments, log)
        config = make_training_config(
            *model, arguments.poses, rig and rig.make_network_cameras(), splits
        )
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    recipe = replace(config.recipe, **{name: given[name] for name in _RECIPE_OPTIONS & {*given}})
    network, curves = train_network(
        replace(config, recipe=recipe, **{name: given[name] for name in _RUN_OPTIONS}),
        arguments.out,
        on_resume=lambda epoch: print(f"Resuming after epoch {epoch}"),
        on_epoch_end=lambda row: _print_epoch(row, recipe.epochs),
        show_progress=sys.stdout.isatty(),
    )
    if is_rank_zero():
        files = RunFiles.from_directory(arguments.out, network.name)
        if isinstance(network, HourglassGCN):
            rig = splits.make_rig(network.views) if splits else select_rig_views(rig, network.views)
        network.rig, network.split = rig, split or network.split
        network.save(files.weights)
        if curves:
            plot_curves(files.plot, curves)
        print(f"Wrote {files.weights}")


def _print_epoch(row: dict[str, float], epoch_count: int) -> None:
    labels = {"train/error_mm": "in training", "held_out/error_mm": "held out"}
    errors = ", ".join(f"{row[key]:.1f} mm {label}" for key, label in labels.items() if key in row)
    # Unlike print, this does not corrupt the progress bar.
    tqdm.write(f"Epoch {row['epoch']}/{epoch_count}: error {errors}")
    sys.stdout.flush()


def _check_options(arguments: Namespace) -> None:
    if arguments.weights and arguments.weights.resolve().parent == arguments.out.resolve():
        raise InputError(f"{arguments.weights}: the output could overwrite it: use another --out")
    for option, required in _DEPENDENCIES.items():
        if getattr(arguments, option) and not any(getattr(arguments, name) for name in required):
            raise InputError(f"--{option.replace('_', '-')} needs --{' or --'.join(required)}")
    if arguments.labels and arguments.poses:
        raise InputError("--labels cannot be combined with --poses")


def _check_lifting_options(arguments: Namespace) -> None:
    if (arguments.model, arguments.preset) != ("hourglass-gcn", "paper"):
        raise InputError(
            f"{arguments.labels}: this dataset needs --model hourglass-gcn --preset paper"
        )
    for option in ("calibration", "skeleton", "frame_offset", "units", "up", "image_size"):
        if getattr(arguments, option):
            raise InputError(
                f"{arguments.labels}: --{option.replace('_', '-')} does not apply to this dataset"
            )


def _read_rig(arguments: Namespace, log: Callable[[str], None]) -> TrainedRig:
    calibration = read_selected_calibration(arguments)
    world = world_from_cameras(calibration, arguments.units, arguments.up)
    log(f"{calibration.format}: {len(calibration.names)} cameras, {world.describe()}")
    return TrainedRig.from_calibration(calibration.names, calibration.cameras, world)


def _parse_setting(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not separator:
        raise ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name.replace("-", "_"), _parse_value(value)


def _parse_value(text: str) -> Any:
    """Parse JSON in which strings need no quotes."""
    if text.startswith("[") and text.endswith("]"):
        return [_parse_value(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text


def _parse_learning_rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError("must be positive")
    return float(text)


def _make_int_parser(minimum: int) -> Callable[[str], int]:
    # argparse quotes this function's name in its error message.
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return integer
