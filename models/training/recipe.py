"""The interface between a network and the training loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from numpy.random import Generator
from torch import Tensor
from torch.optim import Adam, Optimizer

from ..data import CaptureArea, PoseSource
from ..network import Network

_WARMUP_STEPS = 50

# Returns the scalars to log. They include "loss", which is minimized, and "error_mm".
type LossFunction[Model, Batch] = Callable[[Model, Batch], dict[str, Tensor]]


class BatchSimulator[Batch](Protocol):
    def __call__(
        self, bank: PoseSource, rng: Generator, size: int, area: CaptureArea | None = None
    ) -> Batch:
        """Simulate `size` samples in `area`, or among the recipe's default cameras."""


@dataclass(frozen=True)
class Recipe[Model: Network, Batch: tuple]:
    """A network with its batches, losses, optimizer and schedule."""

    make_network: Callable[[], Model]
    simulate_batch: BatchSimulator[Batch]
    compute_losses: LossFunction[Model, Batch]
    batch_size: int
    epochs: int
    steps_per_epoch: int
    learning_rate: float
    make_optimizer: Callable[[Model, float], Optimizer]
    # Maps the recipe and a step index to the multiplier of `learning_rate`.
    compute_lr_factor: Callable[["Recipe", int], float]
    max_gradient_norm: float | None = None
    # The loss function for the first `early_fraction` of the epochs.
    compute_early_losses: LossFunction[Model, Batch] | None = None
    early_fraction: float = 0.0
    # Whether every step has the same tensor shapes, so that one CUDA graph serves them all.
    has_fixed_shapes: bool = False

    def get_loss_function(self, epoch: int) -> LossFunction[Model, Batch]:
        if self.compute_early_losses and epoch < int(self.early_fraction * self.epochs):
            return self.compute_early_losses
        return self.compute_losses

    def compile_losses(self, device: torch.device) -> Self:
        """Return this recipe with its losses, and so the network's forward pass, compiled.

        With fixed shapes on a GPU they run as CUDA graphs, whose outputs the next step overwrites.
        """
        use_cuda_graphs = self.has_fixed_shapes and device.type == "cuda"

        def compile_function(function: LossFunction[Model, Batch]) -> LossFunction[Model, Batch]:
            compiled = torch.compile(function, mode="reduce-overhead" if use_cuda_graphs else None)

            def run_step(network: Model, batch: Batch) -> dict[str, Tensor]:
                torch.compiler.cudagraph_mark_step_begin()
                return compiled(network, batch)

            return run_step if use_cuda_graphs else compiled

        main = compile_function(self.compute_losses)
        early = self.compute_early_losses and compile_function(self.compute_early_losses)
        return replace(self, compute_losses=main, compute_early_losses=early)


def make_adam(network: Network, learning_rate: float) -> Optimizer:
    return Adam(network.parameters(), learning_rate, fused=True)


def compute_trapezoid_factor(recipe: Recipe, step: int, decay_fraction: float) -> float:
    """Warm up linearly, hold 1, and decay linearly to 0 over the last `decay_fraction` of steps."""
    step_count = recipe.epochs * recipe.steps_per_epoch
    return min((step + 1) / _WARMUP_STEPS, 1, (1 - step / step_count) / decay_fraction)
