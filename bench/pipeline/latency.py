"""End-to-end times, in ms and relative to a Conv3d: python -m bench.pipeline --data DIRECTORY"""

import contextlib
import io
import itertools
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

import pose_kernels as pk
from bench import measure
from bench.tables import Cells, print_table
from pose_kernels.io import read_calibration, read_keypoints
from pose_kernels.models import cli
from pose_kernels.models.data import PoseBank, sample_scenes
from pose_kernels.models.pipeline import DEFAULT_MODEL, MODELS, Pipeline
from pose_kernels.models.rig import check_rig
from pose_kernels.models.training.recipe import Recipe
from pose_kernels.models.training.shipped_recipes import SHIPPED_RECIPES

RECORDINGS = {
    "Shelf": ("shelf/calibration_shelf.json", "shelf/openpose_body25"),
    "beam": ("pose2sim/Calib_scene.toml", "pose2sim/pose"),
}
SYNTHETIC_SIZES = ((2, 1), (8, 5), (16, 10))  # views and people
_TRAINING_PHASES = ("Scenes", "Forward", "Backward", "Optimizer")
_WARMUP_STEPS = 2
_CLI_SCRIPT = "import sys; from pose_kernels.models.cli import main; sys.exit(main())"


@torch.inference_mode()
def time_reference_conv3d() -> float:
    """Return the minimum of 20 times: page faults would inflate it, and so deflate the ratios."""
    layout = torch.channels_last_3d
    convolution = torch.nn.Conv3d(32, 32, 3, padding=1)
    convolution.weight.data = convolution.weight.contiguous(memory_format=layout)
    volumes = torch.randn(2, 32, 32, 32, 32).contiguous(memory_format=layout)
    return min(measure.sample_times(partial(convolution, volumes), 20))


def _time_frames(pipeline: Pipeline, frames: Iterable) -> list[float]:
    return [measure.time_call(partial(pipeline, frame)) for frame in frames]


def _format_time(time: float, reference_time: float) -> str:
    return f"{1000 * time:.1f} ms, {time / reference_time:.2f}"


def time_recordings(data: Path, repeats: int, reference_time: float) -> Iterator[Cells]:
    yield "Recording", "`--model`", "`predict`, per frame", "Live, mean", "Live, p99", "Process"
    for name, model in [*(("Shelf", model) for model in MODELS), ("beam", DEFAULT_MODEL)]:
        calibration_file, keypoints_directory = (data / path for path in RECORDINGS[name])
        calibration = read_calibration(calibration_file)
        keypoints = read_keypoints(keypoints_directory, calibration.names)
        report = check_rig(calibration, keypoints)
        pipeline = Pipeline(report.cameras, report.world, model=model, skeleton=keypoints.skeleton)
        with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
            files = ["--calibration", calibration_file, "--keypoints", keypoints_directory]
            command = ["predict", *map(str, files), "--model", model, "--out", f"{output}/out.npz"]
            argv = [sys.executable, "-c", _CLI_SCRIPT, *command]
            run_process = partial(subprocess.run, argv, check=True, capture_output=True)
            total = measure.time_call(run_process)
            # The command without its imports: it reads, checks the rig, loads weights and writes.
            command_time = np.median(measure.sample_times(partial(cli.main, command), repeats))
        live = _time_frames(pipeline, keypoints.points)
        times = command_time / len(keypoints.frames), np.mean(live), np.percentile(live, 99)
        cells = [_format_time(float(time), reference_time) for time in times]
        yield name, f"`{model}`", *cells, f"{total:.1f} s"


def time_synthetic_scenes(repeats: int, reference_time: float) -> Iterator[Cells]:
    yield "Views", "People", "Live, mean"
    for views, people in SYNTHETIC_SIZES:
        times = []
        for seed in range(3 * repeats):
            rng = np.random.default_rng(seed)
            rig, _, keypoints = sample_scenes(PoseBank.make_walk_cycle(), rng, 1, views, people)
            pipeline = Pipeline(pk.Cameras(rig.K[0], rig.R[0], rig.t[0], rig.image_size[0]))
            times += _time_frames(pipeline, [keypoints[0]] * 4)[1:]
        yield views, people, _format_time(float(np.mean(times)), reference_time)


def _run_training_phases(recipe: Recipe) -> Iterator[None]:
    """Train indefinitely, and yield after each of `_TRAINING_PHASES`."""
    bank, network = PoseBank.make_walk_cycle(), recipe.make_network()
    optimizer = recipe.make_optimizer(network, recipe.learning_rate)
    for seed in itertools.count():
        batch = recipe.simulate_batch(bank, np.random.default_rng(seed), recipe.batch_size)
        yield
        loss = recipe.compute_losses(network, batch)["loss"]
        yield
        loss.backward()
        yield
        optimizer.step()
        optimizer.zero_grad()
        yield


def time_training_steps(repeats: int) -> Iterator[Cells]:
    yield "Network", "Batch", *_TRAINING_PHASES
    for name, recipe in SHIPPED_RECIPES.items():
        run_phase = partial(next, _run_training_phases(recipe))
        step_count = _WARMUP_STEPS + 5 * repeats
        times = [measure.sample_times(run_phase, len(_TRAINING_PHASES)) for _ in range(step_count)]
        means = np.mean(times[_WARMUP_STEPS:], 0)
        yield f"`{name}`", recipe.batch_size, *(f"{1000 * mean:.0f} ms" for mean in means)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory with shelf/ and pose2sim/")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    repeats, reference_time = options.repeats, time_reference_conv3d()
    print(f"Reference Conv3d: {1000 * reference_time:.1f} ms on {torch.get_num_threads()} threads.")
    if options.data:
        print_table("Recordings", time_recordings(options.data, repeats, reference_time))
    print_table("Synthetic scenes", time_synthetic_scenes(repeats, reference_time))
    print_table("Training step", time_training_steps(repeats))
