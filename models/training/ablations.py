"""Hourglass-GCN's ablations at reduced size. Run this module to print their table."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pose_kernels.geometry.cameras import apply_matrix

from ..data import CapturedPoses
from ..data.capture_area import get_studio
from ..hourglass_gcn.paper import HourglassGCN, make_root_relative
from .config import TrainingConfig, compute_bank_checksum
from .loop import train_network
from .paper_gcn import PAPER_GCN, simulate_batch

_BASE_SETTINGS: dict[str, Any] = {"views": 3, "widths": (32, 64, 128), "dropout": 0.0}
_TEST_POSE_COUNT = 8192
LEARNING_RATE = 5e-3


class Ablation(NamedTuple):
    settings: dict[str, Any]  # overrides of `_BASE_SETTINGS`
    paper_mpjpe: float | None = None  # on Human3.6M in mm, if the paper reports it


ABLATIONS = {
    "full": Ablation({}, 30.55),
    "1-view": Ablation({"views": 1}, 51.55),
    "2-views": Ablation({"views": 2}),
    "4-views": Ablation({"views": 4}, 29.4),
    "no-edges": Ablation({"edges": []}, 38.22),
    "skeleton-edges": Ablation({"edges": ["skeleton"]}, 33.96),
    "skeleton-and-symmetry-edges": Ablation({"edges": ["skeleton", "symmetry"]}, 33.15),
    "1-weight": Ablation({"diversity": "shared"}),
    "3-weights": Ablation({"diversity": "edge"}),
    "6-weights": Ablation({"diversity": "category"}),
    "4-blocks": Ablation({"blocks": 4}, 32.38),
    "8-blocks": Ablation({"blocks": 8}, 30.75),
    "half-width": Ablation({"widths": (16, 32, 64)}, 32.08),
    "resgcn": Ablation({"structure": "resgcn"}),
    "msgcn": Ablation({"structure": "msgcn"}, 31.92),
    "no-skips": Ablation({"skips": False}, 31.76),
    "no-per-node-layer": Ablation({"per_node": False}, 32.08),
}


class AblationStudy:
    """The data and the schedule that all ablations share. `poses` is a pose bank's directory."""

    def __init__(
        self, poses: Path, epochs: int, steps_per_epoch: int, learning_rate: float = LEARNING_RATE
    ) -> None:
        training, held_out = CapturedPoses.load(poses), CapturedPoses.load(poses, held_out=True)
        self.fingerprint = {"poses checksum": compute_bank_checksum(poses)}
        self.samplers = partial(simulate_batch, training), partial(simulate_batch, held_out)
        self.test_batch = simulate_batch(held_out, np.random.default_rng(3), _TEST_POSE_COUNT)
        recipe = replace(PAPER_GCN, epochs=epochs, steps_per_epoch=steps_per_epoch)
        self.recipe = replace(recipe, batch_size=64, learning_rate=learning_rate)

    def run_ablation(self, name: str, seed: int, output_directory: Path) -> tuple[float, float]:
        """Train or resume a run. Return the MPJPE in mm of each view, and of the views' mean."""
        make_network = partial(HourglassGCN, **_BASE_SETTINGS | ABLATIONS[name].settings)
        recipe = replace(self.recipe, make_network=make_network)
        config = TrainingConfig(recipe, *self.samplers, self.fingerprint, seed=seed)
        network, _ = train_network(config, output_directory / f"{name}-{seed}")
        inputs, truth = (field[:, : network.views] for field in self.test_batch)
        with torch.no_grad():
            estimates = torch.cat([network(chunk) for chunk in inputs.split(512)])
        errors = make_root_relative(estimates, network.skeleton) - truth
        averaged = apply_matrix(get_studio().cameras.R[: network.views].mT, errors).mean(1)
        return 1000 * float(errors.norm(dim=-1).mean()), 1000 * float(averaged.norm(dim=-1).mean())


if __name__ == "__main__":
    from ..cli.ablation_table import main

    main()
