"""Train a small version of the paper's CTP to find two mice and their joints in three cameras.

    python examples/train_ctp.py

It needs the `paper` extra, and no files. The default 600 steps take about 70 s on one CPU core, and
find all 100 held-out mice with a mean joint error of about 4 mm. For your own data, replace
`SKELETON`, `BODY_SIZE`, `make_cameras` and `sample_batch`.
"""

import argparse
import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

import pose_kernels as pk
from pose_kernels.models import CTP
from pose_kernels.models.ctp import Heatmaps, draw_heatmaps

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--out", default="ctp_mice.safetensors", help="the weights file to write")
arguments = parser.parse_args()
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)

# Data. Lengths are in metres, with z up and the floor at 0.
SKELETON = pk.Skeleton("mouse", ("nose", "neck", "back", "tail_base", "tail_tip"))
BONE_LENGTHS = torch.tensor([0.025, 0.03, 0.03, 0.04])
BODY_SIZE = 0.08  # relative to an adult human: a mouse fits in 0.08 times a 2 m cube
PIXEL_NOISE, MISSING_RATE = 2.0, 0.1


def make_cameras() -> pk.Cameras:
    """Return three cameras that look down at the origin."""
    angles = torch.arange(3) * 2 * math.pi / 3
    centers = torch.stack([0.6 * angles.cos(), 0.6 * angles.sin(), torch.full((3,), 0.5)], 1)
    forward = normalize(-centers)
    right = normalize(torch.linalg.cross(forward, torch.tensor([[0.0, 0, 1]])))
    R = torch.stack([right, torch.linalg.cross(forward, right), forward], 1)
    K = torch.tensor([[900.0, 0, 320], [0, 900, 240], [0, 0, 1]]).expand(3, 3, 3)
    return pk.Cameras(K, R, -(R @ centers[..., None])[..., 0], image_size=(640, 480)).to(device)


def sample_batch(cameras: pk.Cameras, size: int) -> tuple[Heatmaps, Tensor]:
    """Return the heatmaps of noisy detections, and the true (size, 2 mice, joints, 3) poses."""
    yaw = 2 * math.pi * torch.rand(size, 2, 1) + 0.4 * torch.randn(size, 2, 4).cumsum(-1)
    directions = torch.stack([yaw.cos(), yaw.sin(), 0.15 * torch.randn_like(yaw)], -1)
    bones = normalize(directions, dim=-1) * BONE_LENGTHS[:, None]
    poses = torch.cat([torch.zeros(size, 2, 1, 3), bones.cumsum(2)], 2)
    # The mice are 10 to 20 cm apart.
    offset = normalize(torch.randn(size, 1, 2), dim=-1) * (0.05 + 0.05 * torch.rand(size, 1, 1))
    xy = torch.cat([offset, -offset], 1) + 0.06 * (torch.rand(size, 1, 2) - 0.5)
    centers = torch.cat([xy, torch.full((size, 2, 1), 0.04)], -1)
    poses = (poses - poses.mean(2, keepdim=True) + centers[:, :, None]).to(device)

    pixels, _ = cameras.project(poses.flatten(1, 2))
    pixels = pixels.unflatten(2, poses.shape[1:3])  # (size, views, mice, joints, 2)
    confidence = (torch.rand_like(pixels[..., :1]) > MISSING_RATE).float()
    keypoints = torch.cat([pixels + PIXEL_NOISE * torch.randn_like(pixels), confidence], -1)
    return draw_heatmaps(keypoints, cameras), poses


cameras = make_cameras()
test_heatmaps, test_poses = sample_batch(cameras, 50)

# Model. The paper's sizes, which are the defaults, need a GPU.
model = CTP.preset(
    "paper",
    skeleton=SKELETON,
    body_size=BODY_SIZE,
    space_size=(0.36, 0.36, 0.075),
    space_voxel=0.015,
    cube_voxels=16,
    front_width=8,
    centre_widths=(16, 16),
    pose_widths=(8, 16, 16),
    # These two are not in the paper, but a short run learns much faster with them.
    likelihood_weight=0.1,
    identity_init=True,
).to(device)

# Loop. NaN in `poses` would mark an empty slot or an unlabeled joint.
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
for step in range(1, arguments.steps + 1):
    heatmaps, poses = sample_batch(cameras, 2)
    losses = model(heatmaps, poses=poses)
    optimizer.zero_grad()
    losses["loss"].backward()
    optimizer.step()
    schedule.step()
    if step % 50 == 0 or step == arguments.steps:
        loss, error = losses["loss"].item(), losses["error_mm"].item()
        print(f"step {step}/{arguments.steps}: loss {loss:.3f}, error {error:.1f} mm", flush=True)

# Save. The file includes the skeleton and the body size.
model.save(arguments.out)
print(f"wrote {arguments.out}")

# Score. Each true mouse is compared with the nearest estimate; empty slots are NaN.
model = CTP.load(arguments.out).fuse_for_inference().to(device)
estimates, scores = model(test_heatmaps, people=4)
distances = (estimates[:, None] - test_poses[:, :, None]).norm(dim=-1).mean(-1)
errors = distances.nan_to_num(math.inf).amin(-1)
is_found = errors < 0.04
print(
    f"found {is_found.sum()} of {is_found.numel()} mice in {(scores > model.threshold).sum()} "
    f"estimates, with a mean joint error of {1000 * errors[is_found].mean():.1f} mm"
)
