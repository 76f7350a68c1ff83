"""The configuration of a run on a labeled recording."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.io import InputError

from ..ctp import CTP, PaperCTP
from ..data import LabeledRecording
from ..hourglass_gcn import HourglassGCN, RayGCN
from .config import TrainingConfig, build_checked_network, make_fingerprint, make_network_factory
from .labeled_ctp import CTPSampler, infer_settings
from .labeled_gcn import LABELED_GCN, LABELED_WIDTHS, AugmentedSampler, RecordedSampler
from .paper_ctp import PAPER_CTP
from .paper_gcn import PAPER_GCN
from .recipe import Recipe
from .shipped_recipes import FINE_TUNING_RECIPES, SHIPPED_RECIPES

_PRIOR_POSE_COUNT = 8192


def make_labeled_config(
    model: str,
    preset: str | None,
    settings: dict[str, Any],
    weights: Path | None,
    recordings: Sequence[LabeledRecording],
) -> TrainingConfig:
    """Configure a run on `recordings`, of one skeleton, whose last frames are held out.

    The other arguments and the result are those of `make_training_config`.
    """
    if fixed := settings.keys() & {"skeleton", "body_size"}:
        raise InputError(f"`settings` cannot change {min(fixed)}, which the labels determine")
    if model == "ctp":
        config = _make_ctp_config(preset, settings, weights, recordings)
    elif len(recordings) == 1:
        config = _make_gcn_config(preset, settings, weights, recordings[0])
    else:
        raise InputError(
            f"`model={model!r}` trains on one sequence: pass its directory as `labels`"
        )
    checksum = sum(recording.checksum for recording in recordings)
    fingerprint = {"data": checksum} | make_fingerprint(recordings[0].cameras, weights)
    return replace(config, fingerprint=fingerprint)


def _starts_trained(
    preset: str | None, settings: dict[str, Any], weights: Path | None, recording: LabeledRecording
) -> bool:
    # The shipped weights have learned more human poses than a recording contains.
    skeleton = recording.skeleton
    is_coco = skeleton.is_human and {*skeleton.joint_names} == {*COCO17.joint_names}
    return bool(weights or (is_coco and recording.body_size == 1 and not (preset or settings)))


def _make_ctp_config(
    preset: str | None,
    settings: dict[str, Any],
    weights: Path | None,
    recordings: Sequence[LabeledRecording],
) -> TrainingConfig:
    is_trained = _starts_trained(preset, settings, weights, recordings[0])
    if not is_trained:
        training = [recording.split_by_time()[0] for recording in recordings]
        settings = infer_settings(training, is_paper=bool(preset)) | settings
    network_class = PaperCTP if preset else CTP
    make_network = make_network_factory(network_class, settings, weights, is_trained)
    network = build_checked_network(make_network, network_class)
    assert isinstance(network, CTP)
    splits = [x.reorder_joints(network.skeleton).split_by_time() for x in recordings]
    sample = CTPSampler(network, [training for training, _ in splits], is_augmented=True)
    sample_held_out = CTPSampler(network, [held_out for _, held_out in splits], is_augmented=False)
    shipped_recipes = FINE_TUNING_RECIPES if is_trained else SHIPPED_RECIPES
    recipe: Recipe = PAPER_CTP if preset else shipped_recipes["ctp"]
    recipe = replace(recipe, make_network=make_network)
    return TrainingConfig(recipe, sample, sample_held_out, is_fine_tuning=is_trained)


def _make_gcn_config(
    preset: str | None, settings: dict[str, Any], weights: Path | None, recording: LabeledRecording
) -> TrainingConfig:
    view_count = len(recording.rig.names)
    is_trained = _starts_trained(preset, settings, weights, recording)
    network_class = HourglassGCN if preset else RayGCN
    make_network: Any
    if is_trained:
        make_network = make_network_factory(network_class, settings, weights, is_trained)
        recording = recording.reorder_joints(
            build_checked_network(make_network, network_class).skeleton
        )
    training, held_out = recording.split_by_time()
    samplers = AugmentedSampler(training), RecordedSampler(held_out)
    if not is_trained:
        defaults: dict[str, Any] = {
            "skeleton": samplers[0].source.skeleton,
            "body_size": recording.body_size,
        }
        defaults |= (
            {"views": view_count} if preset else {"widths": LABELED_WIDTHS, "shape_prior": True}
        )
        make_network = partial(network_class, **defaults | settings)
    network = build_checked_network(make_network, network_class)

    recipe: Recipe
    if isinstance(network, HourglassGCN):
        if network.views > view_count:
            raise InputError(
                f"the network has {network.views} views, but only {view_count} cameras"
            )
        recipe = replace(PAPER_GCN, make_network=make_network)
        sample, sample_held_out = (partial(x.sample_pixels, views=network.views) for x in samplers)
        return TrainingConfig(recipe, sample, sample_held_out, is_fine_tuning=is_trained)
    if is_trained:
        recipe = replace(FINE_TUNING_RECIPES["hourglass-gcn"], make_network=make_network)
    else:
        recipe = replace(
            LABELED_GCN, make_network=partial(_make_ray_gcn, make_network, samplers[0])
        )
    sample_rays, sample_held_out_rays = (x.sample_rays for x in samplers)
    return TrainingConfig(recipe, sample_rays, sample_held_out_rays, is_fine_tuning=is_trained)


def _make_ray_gcn(make_network: Any, sampler: AugmentedSampler) -> RayGCN:
    network: RayGCN = make_network()
    if network.shape_prior is not None:
        poses = sampler.source.sample(np.random.default_rng(0), _PRIOR_POSE_COUNT, novel_fraction=0)
        network.fit_shape_prior(torch.from_numpy(poses), sampler.errors.std)
    return network
