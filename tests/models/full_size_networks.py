"""Each network at full size, ready for inference, with inputs of fixed shapes."""

import numpy as np
import torch

from pose_kernels.geometry.rays import Rays
from pose_kernels.models import CTP, HourglassGCN, RayGCN
from pose_kernels.models.ctp import Heatmaps
from pose_kernels.models.data import PoseBank, Scenes, sample_scenes
from pose_kernels.models.data.scenes import IMAGE_SIZE
from pose_kernels.ops import render_heatmaps


def make_hourglass_gcn_example(batch, device):
    """The paper's size: 4 views of 17 joints, widths 128, 256 and 512."""
    poses = torch.randn(batch, 4, 17, 2, generator=torch.Generator().manual_seed(0))
    return HourglassGCN().fuse_for_inference().to(device), (poses.to(device),)


def make_ray_gcn_example(batch, device):
    """The shipped size, on `batch` people in 4 views."""
    scenes = _make_scenes(batch, views=4, people=1, device=device)
    rays = Rays.from_keypoints(scenes.keypoints[:, :, 0], scenes.cameras)
    return RayGCN.pretrained().to(device), (rays,)


def make_ctp_example(batch, device):
    """The shipped size, on `batch` frames of 5 views: an 8 m room is searched, for 3 people."""
    scenes = _make_scenes(batch, views=5, people=3, device=device)
    stride = 4
    size = (IMAGE_SIZE[1] // stride, IMAGE_SIZE[0] // stride)
    keypoints = scenes.keypoints / scenes.keypoints.new_tensor([stride, stride, 1])
    heatmaps = Heatmaps(render_heatmaps(keypoints, size, sigma=3.0), scenes.cameras)
    network = CTP.pretrained().to(device)
    space = network.make_search_grid(torch.tensor([[0.0, 0.0, 1.0]] * batch, device=device))
    return network, (heatmaps, space, 3)


EXAMPLES = {
    "HourglassGCN": make_hourglass_gcn_example,
    "RayGCN": make_ray_gcn_example,
    "CTP": make_ctp_example,
}


def _make_scenes(count, views, people, device):
    rng = np.random.default_rng(0)
    cameras, poses, keypoints = sample_scenes(PoseBank.make_walk_cycle(), rng, count, views, people)
    return Scenes(cameras.to(device), poses.to(device), keypoints.to(device))
