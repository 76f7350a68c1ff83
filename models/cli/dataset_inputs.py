"""The calibration, cameras and keypoints that go with each take of multi-person labels."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from pose_kernels.io import Calibration, InputError, read_calibration

from ..datasets import Take, panoptic, shelf
from ..datasets.take import find_view_indices
from ..network import Network


def add_split_argument(parser: ArgumentParser) -> None:
    help_text = f"Panoptic's sequences; default: that of --weights, or {panoptic.DEFAULT_SPLIT}"
    parser.add_argument("--split", choices=panoptic.SPLITS, help=help_text)


def choose_split(arguments: Namespace, dataset: str | None) -> str | None:
    """Return the Panoptic split, or None for other labels. Weights keep their split."""
    if dataset != "panoptic":
        if arguments.split:
            raise InputError("--split needs the --labels of CMU Panoptic")
        return None
    trained = arguments.weights and Network.load(arguments.weights).split
    if trained and arguments.split not in (None, trained):
        raise InputError(
            f"{arguments.weights}: trained with --split {trained}, which includes test sequences "
            f"of --split {arguments.split}"
        )
    return arguments.split or (trained if trained in panoptic.SPLITS else panoptic.DEFAULT_SPLIT)


def resolve_take_inputs(arguments: Namespace, dataset: str, take: Take) -> Namespace:
    """Return a copy of `arguments` with the dataset's defaults, and with the files of `take`."""
    labels: Path = arguments.labels
    defaults: dict[str, object] = {}
    keypoints, calibration = arguments.keypoints, None
    if dataset == "panoptic":
        sequences = panoptic.find_sequences(labels)
        calibration = sequences[take.name].parent / f"calibration_{take.name}.json"
        is_one_take = len(sequences) == 1 or vars(arguments).get("takes") == [take.name]
        if keypoints and ((keypoints / take.name).exists() or not is_one_take):
            keypoints = keypoints / take.name
    elif dataset in shelf.IMAGE_SIZES:
        directory = labels if labels.is_dir() else labels.parent
        calibration = directory / f"calibration_{dataset}.json"
    path = arguments.calibration or calibration
    if path is None or not (arguments.calibration or path.exists()):
        hint = f", since there is no {calibration}" if calibration else ""
        raise InputError(f"{labels}: these labels need --calibration{hint}")
    if dataset in shelf.IMAGE_SIZES and not read_calibration(path).sized:
        defaults["image_size"] = shelf.IMAGE_SIZES[dataset]
    if dataset == "panoptic" and {*panoptic.VIEWS} <= {*read_calibration(path).names}:
        defaults["views"] = list(panoptic.VIEWS)
    if dataset != "poses":
        defaults["up"] = take.up
    values = vars(arguments) | {"calibration": path, "keypoints": keypoints}
    return Namespace(**values | {name: values[name] or x for name, x in defaults.items()})


def read_selected_calibration(arguments: Namespace) -> Calibration:
    """Read --calibration, and keep the cameras of --views."""
    calibration = read_calibration(arguments.calibration, arguments.image_size)
    views = arguments.views or calibration.names
    indices = find_view_indices(arguments.calibration, calibration.names, views)
    if len(views) < 2:
        raise InputError(f"{arguments.calibration}: expected at least two cameras, got 1")
    return calibration._replace(names=views, cameras=calibration.cameras.select(indices))
