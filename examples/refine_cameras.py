"""Recover cameras that have moved, from 2D heatmaps alone, through unproject's gradients.

    python examples/refine_cameras.py

This is bundle adjustment on heatmaps: the joints and the cameras move until every view reads a
peak at every joint. Three of five cameras start 2° and 10 cm off. The default 400 steps bring them
to 0.15° and 10 mm, in a few seconds on a CPU.
"""

import argparse
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from tqdm import trange

import pose_kernels as pk

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--out", default="cameras.pt")
arguments = parser.parse_args()
torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")

VIEWS, FRAMES, JOINTS = 5, 24, 8
IMAGE_SIZE, HEATMAP_SIZE, STRIDE = (640, 480), (120, 160), 4
# Two cameras stay fixed: images alone determine neither the world's frame nor its scale.
MOVABLE = (torch.arange(VIEWS) >= 2)[:, None]


def move_cameras(cameras: pk.Cameras, rotation: Tensor, shift: Tensor) -> pk.Cameras:
    """Turn the movable cameras by (V, 3) rotation vectors, and shift them by (V, 3) metres."""
    generators = torch.linalg.cross(torch.eye(3)[None], (MOVABLE * rotation)[:, None])
    R = torch.linalg.matrix_exp(generators) @ cameras.R
    centers = cameras.centers + MOVABLE * shift
    return cameras.replace(R=R, t=-(R @ centers[..., None])[..., 0])


# Data: a ring of cameras, and the heatmaps that a 2D network would give for points among them.
angles = torch.arange(VIEWS) * 2 * math.pi / VIEWS
centers = torch.stack([4 * angles.cos(), 4 * angles.sin(), torch.ones(VIEWS)], dim=1)
forward = normalize(-centers)
right = normalize(torch.linalg.cross(forward, torch.tensor([[0, 0, 1.0]])))
R = torch.stack([right, torch.linalg.cross(forward, right), forward], dim=1)
K = torch.tensor([[500.0, 0, 320], [0, 500, 240], [0, 0, 1]]).expand(VIEWS, 3, 3)
true_cameras = pk.Cameras(K, R, -(R @ centers[..., None])[..., 0], IMAGE_SIZE)

true_joints = (2 * torch.rand(FRAMES, JOINTS, 3) - 1) * torch.tensor([1.4, 1.4, 0.9])
pixels, _ = true_cameras.project(true_joints)  # (FRAMES, VIEWS, JOINTS, 2)
pixels = pixels + torch.randn_like(pixels)  # a pixel of detector noise
keypoints = torch.cat([pixels / STRIDE, torch.ones_like(pixels[..., :1])], dim=-1)
heatmaps = pk.render_heatmaps(keypoints[:, :, None], HEATMAP_SIZE, sigma=4.0)

directions = normalize(torch.randn(2, VIEWS, 3), dim=-1)
initial_cameras = move_cameras(true_cameras, math.radians(2) * directions[0], 0.1 * directions[1])

# Model: a correction for each camera, and the joints, which start at the peaks of a volume.
rotation, shift = nn.Parameter(torch.zeros(VIEWS, 3)), nn.Parameter(torch.zeros(VIEWS, 3))
grid = pk.VoxelGrid(torch.zeros(FRAMES, 3), spacing=0.1, shape=(32, 32, 24))
volumes = pk.unproject(heatmaps, initial_cameras, grid, reduce="sum")
joints = nn.Parameter(pk.soft_argmax(volumes, grid, beta=20.0))

# Loop. Each joint reads only its own heatmap, so the joints fold into the batch.
maps = heatmaps.transpose(1, 2).reshape(FRAMES * JOINTS, VIEWS, 1, *HEATMAP_SIZE)
groups = [{"params": [rotation], "lr": 2e-3}, {"params": [shift, joints], "lr": 8e-3}]
optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99))
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
for _ in (progress := trange(arguments.steps)):
    cameras = move_cameras(initial_cameras, rotation, shift)
    loss = 1 - pk.unproject(maps, cameras, joints.view(-1, 3), padding_mode="zeros").mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)

# Save.
cameras = move_cameras(initial_cameras, rotation.detach(), shift.detach())
torch.save(cameras, arguments.out)

# Score.
for name, rig in ("before", initial_cameras), ("after", cameras):
    chord = (rig.R - true_cameras.R).norm(dim=(1, 2))[2:]
    degrees = torch.rad2deg(2 * torch.asin(chord / math.sqrt(8))).mean()
    millimetres = 1000 * (rig.centers - true_cameras.centers).norm(dim=1)[2:].mean()
    print(f"{name}: {degrees:.2f}° and {millimetres:.0f} mm from the true cameras")
