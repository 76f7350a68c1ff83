"""Train the paper's Hourglass-GCN to lift four cameras' 2D keypoints to 3D, in plain PyTorch.

    python examples/train_hourglass_gcn.py

It needs no files. The default 1,500 steps take about 80 s on one CPU core, and reach a
root-relative MPJPE of about 18 mm on held-out poses. For your own data, replace `make_cameras` and
`sample_batch`, and pass your skeleton to the model.
"""

import argparse
import math

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

import pose_kernels as pk
from pose_kernels.models import HourglassGCN
from pose_kernels.models.data import PoseSource
from pose_kernels.models.data.prior import sample_builtin_bank
from pose_kernels.models.evaluation import mpjpe

VIEWS, BATCH_SIZE, TEST_POSE_COUNT, LEARNING_RATE = 4, 64, 2048, 1e-2
PIXEL_STD, MISSING_RATE = 3.0, 0.05
HIPS = [11, 12]  # in COCO's order; the root is their midpoint

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=1500)
parser.add_argument("--out", default="hourglass_gcn.safetensors", help="the weights file to write")
arguments = parser.parse_args()
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
rng = np.random.default_rng(0)


# Data
def make_cameras() -> pk.Cameras:
    """Return a ring of cameras that are aimed at a standing person, in metres with z up."""
    azimuth = 2 * math.pi * torch.arange(VIEWS) / VIEWS
    centers = torch.stack([5 * azimuth.cos(), 5 * azimuth.sin(), torch.full((VIEWS,), 1.6)], 1)
    forward = torch.tensor([0, 0, 0.9]) - centers
    right = torch.linalg.cross(forward, torch.tensor([[0.0, 0, 1]]))
    R = torch.stack([right, torch.linalg.cross(forward, right), forward], 1)
    R = R / R.norm(dim=-1, keepdim=True)
    K = torch.tensor([[1100.0, 0, 500], [0, 1100, 500], [0, 0, 1]]).expand(VIEWS, 3, 3)
    return pk.Cameras(K.to(device), R, -(R @ centers[..., None])[..., 0], (1000, 1000))


def sample_batch(source: PoseSource, size: int) -> tuple[Tensor, Tensor]:
    """Return (B, V, J, 2) pixels, and (B, V, J, 3) root-relative poses along each camera's axes.

    NaN marks a missing keypoint. It would mark a missing label too.
    """
    positions = rng.uniform([-1, -1, 0], [1, 1, 0], (size, 1, 3))
    poses = torch.from_numpy(source.sample(rng, size) + positions).float().to(device)
    pixels, _ = cameras.project(poses)
    pixels += PIXEL_STD * torch.randn_like(pixels)
    pixels = pixels.masked_fill(torch.rand_like(pixels[..., :1]) < MISSING_RATE, torch.nan)
    in_cameras = cameras.to_camera(poses)
    return pixels, in_cameras - in_cameras[:, :, HIPS].mean(2, keepdim=True)


cameras = make_cameras()
training_poses = sample_builtin_bank()
test_pixels, test_truth = sample_batch(sample_builtin_bank(held_out=True), TEST_POSE_COUNT)

# Model: a quarter of the paper's width. Omit `widths` and `dropout` for the published size.
model = HourglassGCN(training_poses.skeleton, VIEWS, widths=(32, 64, 128), dropout=0).to(device)
optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)

# Loop
progress = trange(arguments.steps, desc=f"Training on {device}", mininterval=1)
for step in progress:
    pixels, truth = sample_batch(training_poses, BATCH_SIZE)
    loss = model.losses(model(pixels, cameras), truth)["loss"]
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    if step % 50 == 0:  # reading the loss synchronizes a GPU
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

# Save
model.save(arguments.out)
print(f"Wrote {arguments.out}")

# Score
model = HourglassGCN.load(arguments.out).to(device)
with torch.inference_mode():
    estimate = torch.cat([model(pixels, cameras) for pixels in test_pixels.split(256)])
error = mpjpe(estimate.cpu().numpy(), test_truth.cpu().numpy())
print(f"MPJPE on {TEST_POSE_COUNT} held-out poses: {1000 * error:.1f} mm")
