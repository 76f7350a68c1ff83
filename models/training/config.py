"""The configuration of a training run: the recipe, the initial weights and the data."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from numpy.random import Generator
from torch import Tensor

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.skeleton import COCO17, HUMAN36M
from pose_kernels.io import InputError

from ..data import CaptureArea, CapturedPoses, PoseBank
from ..data.capture_area import get_studio
from ..data.prior import sample_builtin_bank
from ..hourglass_gcn import HourglassGCN, RayGCN
from ..network import Network
from .paper_ctp import PAPER_CTP
from .paper_gcn import PAPER_GCN, DatasetSplits
from .recipe import Recipe
from .shipped_recipes import FINE_TUNING_RECIPES, SHIPPED_RECIPES

# Returns a batch of the given size.
type BatchSampler[Batch] = Callable[[Generator, int], Batch]

_PAPER_RECIPES: dict[str, Recipe] = {"hourglass-gcn": PAPER_GCN, "ctp": PAPER_CTP}
_CHECKSUM_SCALE = 1e4


@dataclass(frozen=True)
class TrainingConfig[Model: Network, Batch: tuple]:
    recipe: Recipe[Model, Batch]
    sample_training_batch: BatchSampler[Batch]
    sample_held_out_batch: BatchSampler[Batch]
    # Plain values that identify the data and the initial weights. Checkpoints store them.
    fingerprint: dict[str, Any] = field(default_factory=dict)
    is_fine_tuning: bool = False
    seed: int = 0
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] = "32-true"
    workers: int = 0
    compile: bool = False


def make_training_config(
    model: str,
    preset: str | None,
    settings: dict[str, Any],
    weights: Path | None = None,
    poses: Path | None = None,
    cameras: Cameras | None = None,
    splits: DatasetSplits | None = None,
) -> TrainingConfig:
    """Select the recipe and the data, and check that the network is compatible with them.

    Args:
        model: "hourglass-gcn" or "ctp".
        preset: "paper", or None for the shipped design.
        settings: constructor arguments of an untrained network.
        weights: the initial weights. With `cameras` and no `preset`, by default the shipped ones.
        poses: a pose bank's directory; by default the built-in poses.
        cameras: a rig in metres with z up; by default random rigs, or the studio.
        splits: from `read_splits`, to train the paper's Hourglass-GCN without simulation.

    Returns:
        A configuration with the recipe's default length and learning rate.
    """
    is_trained = bool(weights or (cameras and not preset))
    shipped_recipes = FINE_TUNING_RECIPES if is_trained else SHIPPED_RECIPES
    recipe = (_PAPER_RECIPES if preset else shipped_recipes)[model]
    network_class = recipe.make_network
    assert isinstance(network_class, type) and issubclass(network_class, Network)
    views = (
        splits.training.inputs.shape[1] if splits else (cameras or get_studio().cameras).num_views
    )
    if network_class is HourglassGCN and not is_trained:
        # A user's detector reports COCO's joints, and the built-in poses have only those.
        skeleton = HUMAN36M if splits or (poses and not cameras) else COCO17
        settings = {"skeleton": skeleton, "views": views} | settings
    make_network = make_network_factory(network_class, settings, weights, is_trained)
    network = build_checked_network(make_network, network_class)
    recipe = replace(recipe, make_network=make_network)

    bank_class: type[PoseBank | CapturedPoses] = PoseBank
    if isinstance(network, HourglassGCN):
        if network.views > views:
            raise InputError(f"the network has {network.views} views, but only {views} cameras")
        available = [HUMAN36M] if splits else [COCO17, HUMAN36M] if poses else [COCO17]
        if network.skeleton not in available:
            names = " or ".join(skeleton.name for skeleton in available)
            raise InputError(f"the poses have the joints of {names}, not {network.skeleton.name}")
        bank_class = CapturedPoses if network.skeleton == HUMAN36M else PoseBank
    elif isinstance(network, RayGCN) and network.shape_prior is not None:
        raise InputError("a network with another skeleton or a shape prior needs `labels`")
    elif (joints := len(network.skeleton)) != len(COCO17):
        raise InputError(f"the scenes have COCO's 17 joints, but the network has {joints}")
    elif network.skeleton != COCO17:
        raise InputError(
            f"the scenes have COCO's joints, not {network.skeleton.name}'s: pass `labels`"
        )

    if (body_size := network.config.get("body_size", 1)) != 1:
        raise InputError(f"the poses are adults', but body_size is {body_size}: pass `labels`")

    fingerprint = make_fingerprint(cameras, weights)
    if splits:
        training, held_out, _ = splits
        # The standard deviation distinguishes other cameras or detections of the same frames.
        data = f"{len(training.inputs)} frames of spread {training.inputs.double().std():.6f}"
        samplers = training.sample_rows, held_out.sample_rows
        return TrainingConfig(recipe, *samplers, {"data": data} | fingerprint, is_trained)
    min_views = 2
    if cameras and isinstance(network, HourglassGCN):
        cameras, min_views = cameras.select(slice(network.views)), network.views
    area = CaptureArea(cameras, min_views) if cameras else None
    load_bank = partial(bank_class.load, poses) if poses else sample_builtin_bank
    banks = load_bank(), load_bank(held_out=True)
    sample, sample_held_out = (partial(recipe.simulate_batch, bank, area=area) for bank in banks)
    fingerprint |= {"data": len(banks[0]), "poses checksum": poses and compute_bank_checksum(poses)}
    return TrainingConfig(recipe, sample, sample_held_out, fingerprint, is_trained)


def make_network_factory(
    network_class: type[Network], settings: dict[str, Any], weights: Path | None, is_trained: bool
) -> Callable[[], Network]:
    """Return a function that builds a network from `settings`, or loads a trained one."""
    if not is_trained:
        return partial(network_class, **settings)
    if settings:
        raise InputError("`settings` cannot change a network that is already trained")
    return partial(network_class.load, weights) if weights else network_class.pretrained


def make_fingerprint(cameras: Cameras | None, weights: Path | None) -> dict[str, Any]:
    """Return the entries of `TrainingConfig.fingerprint` for the rig and the initial weights."""
    return {
        "rig": cameras and [[round(x, 2) for x in center] for center in cameras.centers.tolist()],
        "start": weights and zlib.crc32(weights.read_bytes()),
        **_compute_camera_checksums(cameras),
    }


def compute_bank_checksum(directory: Path) -> int:
    """Return a checksum of a pose bank's files, which does not depend on its location."""
    checksum = 0
    for path in sorted(directory.glob("*.npz")):
        checksum = zlib.crc32(path.read_bytes(), checksum)
    return checksum


def _compute_camera_checksums(cameras: Cameras | None) -> dict[str, int | None]:
    def compute_checksum(values: Tensor | None) -> int | None:
        if values is None:
            return None
        # Rounded, since R depends on an estimated vertical, whose last bits vary by processor.
        return zlib.crc32(str((values.double() * _CHECKSUM_SCALE).round().long().tolist()).encode())

    names = ("K", "R", "image_size", "distortion", "fisheye")
    return {f"{name} checksum": compute_checksum(getattr(cameras, name, None)) for name in names}


def build_checked_network(make_network: Callable[[], Network], expected: type[Network]) -> Network:
    try:
        network = make_network()
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"`settings`: {error}") from error
    if type(network) is not expected:
        raise InputError(f"`weights` has {network.name}, not {expected.name}: use `preset='paper'`")
    return network
