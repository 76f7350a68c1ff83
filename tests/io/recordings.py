"""A synthetic multi-view recording."""

from typing import NamedTuple

import numpy as np
import torch

import pose_kernels as pk
from pose_kernels.models.data import PoseBank
from pose_kernels.models.data.scenes import IMAGE_SIZE


class SyntheticRecording(NamedTuple):
    cameras: pk.Cameras
    poses: torch.Tensor  # (F, P, 17, 3)
    keypoints: torch.Tensor  # (F, V, P, 17, 3)


def make_ring_cameras(view_count, radius=5.0, distortion=None):
    """Cameras at a height of 2 m, which look at a point 1 m above the origin."""
    angle = torch.arange(view_count) * 2 * torch.pi / max(view_count, 3)
    centers = torch.stack([radius * angle.cos(), radius * angle.sin(), 2 + 0 * angle], 1)
    forward = torch.tensor([0.0, 0, 1]) - centers
    right = torch.linalg.cross(forward, torch.tensor([[0.0, 0, 1]]))
    R = torch.stack([right, torch.linalg.cross(forward, right), forward], 1)
    R = R / R.norm(dim=-1, keepdim=True)
    K = torch.tensor([[800.0, 0, 512], [0, 810, 384], [0, 0, 1]]).expand(view_count, 3, 3)
    return pk.Cameras(K, R, -(R @ centers[..., None])[..., 0], IMAGE_SIZE, distortion)


def simulate_recording(
    cameras, frame_count=1, positions=((-0.7, 0.2, 0), (0.6, -0.5, 0), (0.5, 0.9, 0))
):
    """People who move along x, projected with Gaussian noise of 1 pixel."""
    bodies = PoseBank.make_walk_cycle().sample(np.random.default_rng(1), len(positions))
    poses = torch.from_numpy(bodies).float() + torch.tensor(positions)[:, None]
    poses = poses + torch.arange(frame_count).view(-1, 1, 1, 1) * torch.tensor([0.05, 0, 0])
    pixels = cameras.project(poses.flatten(1, 2))[0].unflatten(2, poses.shape[1:3])
    pixels += torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
    return SyntheticRecording(cameras, poses, torch.nn.functional.pad(pixels, (0, 1), value=0.8))
