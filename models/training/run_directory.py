"""The files of a training run, and the check that a run replaces only its own."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pose_kernels.io import InputError

from ..network import Network

# A run that stops before its first checkpoint leaves a header, and the rows of epochs 0 and 1.
_MAX_UNSAVED_LINE_COUNT = 3


class RunFiles(NamedTuple):
    checkpoint: Path
    metrics: Path
    plot: Path
    weights: Path

    @classmethod
    def from_directory(cls, directory: Path, network_name: str) -> Self:
        return cls(
            checkpoint=directory / "checkpoint" / "last.ckpt",
            metrics=directory / "curves" / "metrics.csv",
            plot=directory / "curves" / "curves.png",
            weights=directory / f"{network_name}.safetensors",
        )

    def check_new_run(self) -> None:
        """Raise `InputError` if a run that starts without a checkpoint would replace a result."""
        for path in (self.weights, self.plot, self.metrics):
            if os.path.lexists(path) and not (path == self.metrics and self._has_unsaved_metrics()):
                raise InputError(
                    f"{path}: it exists without a checkpoint to resume from, and training would "
                    "replace it: move it, or use another `out`"
                )

    def check_resumed_run(self, state: dict[str, Tensor]) -> None:
        """Raise `InputError` if a weights file differs from the checkpoint's `state`."""
        if not os.path.lexists(self.weights):
            return
        with suppress(InputError):
            network = Network.load(self.weights)
            stored, dtype = network.state_dict(), network.stored_dtype
            if stored.keys() == state.keys() and all(
                torch.equal(stored[key].to(dtype), state[key].to(dtype)) for key in stored
            ):
                return
        raise InputError(
            f"{self.weights}: it is not the weights of {self.checkpoint}, and training would "
            "replace it: move it, or use another `out`"
        )

    def _has_unsaved_metrics(self) -> bool:
        lines = self.metrics.read_bytes().splitlines()
        return 0 < len(lines) <= _MAX_UNSAVED_LINE_COUNT and lines[0].startswith(b"epoch,step,held")
