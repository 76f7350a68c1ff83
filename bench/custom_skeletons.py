"""Train the ray GCN on a short labeled recording of each simulated subject, and score later frames.

Run `python -m bench.custom_skeletons`. It calls `train`, `predict` and `evaluate` as a user would.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

from pose_kernels.models.cli import main as run_command

from .custom_recordings import SUBJECTS, write_recording

FRAME_COUNT, BATCH_SIZE = 240, 64


def measure_errors(
    name: str, directory: Path, steps: int, frame_count: int = FRAME_COUNT
) -> tuple[float, float, float]:
    """Train on `frame_count` frames, and score as many later ones.

    Returns:
        The MPJPE in mm of triangulation and of the network, and the training's CPU seconds.
    """
    subject, later_frames = SUBJECTS[name], range(frame_count, 2 * frame_count)
    labeled = write_recording(directory / "labeled", subject, range(frame_count))
    later = write_recording(directory / "later", subject, later_frames, missing_labels=0)

    def run_quietly(*arguments: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            if run_command(list(arguments)):
                raise SystemExit(f"{arguments[0]} failed")

    def score_model(option: str) -> float:
        poses, metrics = directory / "poses.npz", directory / "metrics.json"
        run_quietly("predict", *later.inputs, f"--units={subject.unit}", option, f"--out={poses}")
        run_quietly("evaluate", later.labels, f"--poses={poses}", f"--out={metrics}")
        return float(json.loads(metrics.read_text())["mpjpe"])

    start = time.process_time()
    length = "--epochs=1", f"--steps-per-epoch={steps}", f"--batch-size={BATCH_SIZE}"
    run_quietly(
        "train",
        "--model=hourglass-gcn",
        labeled.labels,
        *labeled.inputs,
        *length,
        f"--out={directory}/run",
    )
    seconds = time.process_time() - start
    weights = f"--weights={directory}/run/hourglass-gcn.safetensors"
    return score_model("--model=triangulate"), score_model(weights), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--steps", type=int, default=800)
    arguments = parser.parse_args()
    print("| Subject | Triangulation | Ray GCN | Ratio | Training |\n|---|---|---|---|---|")
    for name in arguments.subjects:
        with tempfile.TemporaryDirectory() as directory:
            baseline, error, seconds = measure_errors(name, Path(directory), arguments.steps)
        cells = f"{baseline:.2f} mm | {error:.2f} mm | {error / baseline:.2f} | {seconds:.0f} s"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
