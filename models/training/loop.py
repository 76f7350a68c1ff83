"""The training loop, on Lightning."""

import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import disable_possible_user_warnings
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from pose_kernels.io.files import InputError, atomic_write, wrap_read_errors

from ..network import Network
from .config import BatchSampler, TrainingConfig
from .curves import MetricRow, write_metrics_csv
from .recipe import Recipe
from .run_directory import RunFiles

_CHECKPOINT_VERSION = 2
_VALIDATION_BATCH_COUNT = 24
_MAX_FINE_TUNING_ERROR_RATIO = 1.5  # of the last held-out error to the initial one
# The first entry of each random seed, which separates the streams.
_HELD_OUT_STREAM, _TRAINING_STREAM, _DROPOUT_STREAM = range(3)


def _sample_seeded_batch[Batch](sampler: BatchSampler[Batch], size: int, seed: list[int]) -> Batch:
    """Each batch depends only on `seed`, so a resumed run gets the same data."""
    return sampler(np.random.default_rng(seed), size)


class _TrainingModule[Model: Network, Batch: tuple](lightning.LightningModule):
    def __init__(self, config: TrainingConfig[Model, Batch], directory: Path, ranks: int) -> None:
        super().__init__()
        self.config, self.recipe, self.directory = config, config.recipe, directory
        self.network = config.recipe.make_network().train()
        self.completed_steps = 0  # in the checkpoint that the run resumes from
        self.curves: list[MetricRow] = []
        self.step_metrics: dict[str, list[Tensor]] = defaultdict(list)
        recipe_fields = ("epochs", "steps_per_epoch", "batch_size", "learning_rate")
        self.settings: dict[str, Any] = {"network": self.network.name, "seed": config.seed}
        self.settings |= {name: getattr(config.recipe, name) for name in recipe_fields}
        self.settings |= {"processes": ranks, "precision": config.precision}
        self.settings |= self.network.config | config.fingerprint

    def train_dataloader(self) -> DataLoader[Batch]:
        key = [_TRAINING_STREAM, self.config.seed, self.current_epoch]
        return self.make_loader(self.config.sample_training_batch, key, self.recipe.steps_per_epoch)

    def val_dataloader(self) -> DataLoader[Batch]:
        count = min(_VALIDATION_BATCH_COUNT, self.recipe.steps_per_epoch)
        return self.make_loader(self.config.sample_held_out_batch, [_HELD_OUT_STREAM], count)

    def make_loader(self, sampler: BatchSampler[Batch], key: list[int], count: int) -> DataLoader:
        world_size, workers = self.trainer.world_size, self.config.workers
        seeds: Any = [[*key, step * world_size + self.global_rank] for step in range(count)]
        sample = partial(_sample_seeded_batch, sampler, self.recipe.batch_size)
        # A separate generator keeps the loader from advancing the one that dropout uses.
        return DataLoader(
            seeds, None, num_workers=workers, collate_fn=sample, generator=torch.Generator()
        )

    def configure_optimizers(self) -> Any:
        recipe = self.recipe
        optimizer = recipe.make_optimizer(self.network, recipe.learning_rate)
        scheduler = LambdaLR(optimizer, lambda step: recipe.compute_lr_factor(recipe, step))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def setup(self, stage: str) -> None:
        strategy, steps = self.trainer.strategy, self.completed_steps
        if not strategy.reduce_boolean_decision(strategy.broadcast(steps) == steps):
            raise InputError(
                f"{self.directory}: the machines have different checkpoints: "
                "share the directory, or copy it from the first machine to the others"
            )

    def on_train_start(self) -> None:
        # Functions are compiled, not the module, so the state dict keeps its keys.
        if self.config.compile:
            self.recipe = self.recipe.compile_losses(self.device)

    def on_train_epoch_start(self) -> None:
        key = [_DROPOUT_STREAM, self.config.seed, self.current_epoch, self.global_rank]
        torch.manual_seed(np.random.default_rng(key).integers(2**63))

    def training_step(self, batch: Batch) -> Tensor:
        losses = self.run_step(self.recipe, batch, "train")
        if self.trainer.progress_bar_callback:
            self.log("error_mm", losses["error_mm"], prog_bar=True, batch_size=1)
        return losses["loss"]

    def validation_step(self, batch: Batch) -> None:
        # Use the uncompiled recipe: there are too few batches to amortize a second compilation.
        self.run_step(self.config.recipe, batch, "held_out")

    def run_step(self, recipe: Recipe[Model, Batch], batch: Batch, split: str) -> dict[str, Tensor]:
        losses = recipe.get_loss_function(self.current_epoch)(self.network, batch)
        for name, value in losses.items():
            # Copy, since a CUDA graph overwrites its outputs.
            self.step_metrics[f"{split}/{name}"].append(value.detach().to(torch.float32, copy=True))
        return losses

    def on_validation_epoch_end(self) -> None:
        epoch = self.current_epoch + (not self.trainer.sanity_checking)
        if not all(weight.isfinite().all() for weight in self.parameters()):
            raise InputError(f"training diverged in epoch {epoch}: try a lower `learning_rate`")
        row: MetricRow = {"epoch": epoch, "step": self.global_step}
        for name, values in self.step_metrics.items():
            row[name] = float(self.trainer.strategy.reduce(torch.stack(values).nanmean()))
        self.step_metrics.clear()
        self.curves.append(row)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["pose_kernels"] = {"version": _CHECKPOINT_VERSION, **self.settings}
        checkpoint["curves"] = self.curves

    def restore_progress(self, files: RunFiles) -> None:
        """Check that the checkpoint has this run's settings, and read its step and curves."""
        path = files.checkpoint
        with wrap_read_errors(path, "a pose_kernels checkpoint", Exception):
            checkpoint = torch.load(path, "cpu", weights_only=True)
            # Only stored settings are compared: older releases store fewer.
            stored = {"processes": 1, "rig": None, "start": None} | checkpoint["pose_kernels"]
            if (version := stored.pop("version")) > _CHECKPOINT_VERSION:
                raise InputError(f"{path}: version {version} needs a newer release of pose_kernels")
        changed = [f"{key} {old}" for key, old in stored.items() if self.settings.get(key) != old]
        if changed:
            raise InputError(f"{path}: saved with different settings: {', '.join(changed[:3])}")
        state = checkpoint["state_dict"]
        files.check_resumed_run({key.removeprefix("network."): state[key] for key in state})
        self.completed_steps, self.curves = checkpoint["global_step"], checkpoint.get("curves", [])


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning writes to the system's temporary directory, and moving from there can be a copy."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as file:
            torch.save(checkpoint, file)


def is_rank_zero() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def train_network[Model: Network](
    config: TrainingConfig[Model, Any],
    output_directory: Path,
    on_resume: Callable[[int], None] = lambda epoch: None,
    on_epoch_end: Callable[[MetricRow], None] = lambda row: None,
    show_progress: bool = False,
) -> tuple[Model, list[MetricRow]]:
    """Train, or resume from a checkpoint. Under torchrun, all processes train one network.

    Args:
        config: the recipe, the data and the options.
        output_directory: receives checkpoint/last.ckpt and curves/metrics.csv after each epoch.
        on_resume: called on rank 0 with the number of completed epochs.
        on_epoch_end: called on rank 0 with each new row of the curves.
        show_progress: whether to enable Lightning's progress bar.

    Returns:
        The network in evaluation mode, and the curves.
    """
    process_count = int(os.environ.get("WORLD_SIZE", 1))
    local_process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    torch.manual_seed(config.seed)
    module = _TrainingModule(config, output_directory, process_count)
    files = RunFiles.from_directory(output_directory, module.network.name)
    checkpoint = files.checkpoint
    if is_resuming := checkpoint.exists():
        module.restore_progress(files)
    if is_rank_zero():
        with wrap_read_errors(output_directory, "a directory"):
            if not is_resuming:
                files.check_new_run()
            for path in (checkpoint, files.metrics):
                path.parent.mkdir(parents=True, exist_ok=True)
            # A process that is killed during a write leaves a temporary file.
            for path in checkpoint.parent.glob(".*.partial"):
                path.unlink()
        if is_resuming:
            on_resume(module.completed_steps // config.recipe.steps_per_epoch)

    def report_epoch(trainer: lightning.Trainer, _: object) -> None:
        if trainer.is_global_zero:
            write_metrics_csv(files.metrics, module.curves)
            on_epoch_end(module.curves[-1])

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", "Checkpoint directory|The dirpath has changed|.*LeafSpec")
    trainer = lightning.Trainer(
        # The ops have no kernels for Apple's GPUs.
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        strategy="ddp" if process_count > 1 else "auto",
        devices=local_process_count,
        num_nodes=process_count // local_process_count,
        use_distributed_sampler=False,
        precision=config.precision,
        max_epochs=config.recipe.epochs,
        gradient_clip_val=config.recipe.max_gradient_norm,
        reload_dataloaders_every_n_epochs=1,
        # Validate the initial weights too, so that the curves show the gain of fine-tuning.
        num_sanity_val_steps=0 if is_resuming else -1,
        enable_model_summary=False,
        enable_progress_bar=show_progress,
        logger=False,
        plugins=[_AtomicCheckpointIO()],
        callbacks=[
            LambdaCallback(on_validation_end=report_epoch),
            ModelCheckpoint(checkpoint.parent, checkpoint.stem, enable_version_counter=False),
        ],
    )
    trainer.fit(module, ckpt_path=checkpoint if is_resuming else None, weights_only=True)
    if config.is_fine_tuning:
        _check_fine_tuning(output_directory, module.curves)
    return module.network.eval(), module.curves


def _check_fine_tuning(directory: Path, curves: list[MetricRow]) -> None:
    if not curves or curves[0]["epoch"]:  # a version 1 checkpoint lacks the initial error
        return
    initial, final = (curves[index]["held_out/error_mm"] for index in (0, -1))
    if np.nan_to_num(final, nan=np.inf) > _MAX_FINE_TUNING_ERROR_RATIO * initial:
        raise InputError(
            f"{directory}: fine-tuning raised the held-out error from {initial:.1f} to {final:.1f} "
            "mm, so no weights are written: try a lower `learning_rate`, with another `out`"
        )
