"""A small instance of each network with inputs for it. No data files are read."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from pose_kernels.geometry import VoxelGrid
from pose_kernels.geometry.rays import Rays
from pose_kernels.models import CTP, HourglassGCN, RayGCN
from pose_kernels.models.ctp import draw_heatmaps
from tests.io.recordings import make_ring_cameras, simulate_recording

NAMES = ["HourglassGCN", "RayGCN", "CTP", "PaperCTP"]
POSITIONS = ((-0.4, 0.2, 0), (0.4, -0.3, 0))


def build_network(name, **gcn_config):
    """In training mode, with no weight or running statistic at its initial constant."""
    torch.manual_seed(0)
    if name == "HourglassGCN":
        network = HourglassGCN("coco17", views=2, widths=(8, 12, 16), dropout=0, **gcn_config)
    elif name == "RayGCN":
        network = RayGCN(widths=(8, 8, 8), stages=1)
    elif name == "CTP":
        network = CTP(cube_voxels=4, centre_widths=(4, 4), pose_widths=(4,))
    else:
        pytest.importorskip("torchvision")
        sizes = {"space_size": (2, 2, 2), "space_voxel": 0.25, "cube_voxels": 6, "front_width": 2}
        network = CTP.preset("paper", **sizes, centre_widths=(4, 4), pose_widths=(4, 4))
        network.threshold = 0.005
    return randomize_state(network)


@torch.no_grad()
def randomize_state(network):
    for parameter in network.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 1.5)
    return network


def make_inputs(name, batch_size=2):
    cameras, _, keypoints = simulate_recording(make_ring_cameras(2), batch_size, POSITIONS)
    if name == "HourglassGCN":
        return (cameras.normalize(keypoints[:, :, 0, :, :2]),)
    if name == "RayGCN":
        rays = Rays.from_keypoints(keypoints[:, :, 0], cameras)
        return (Rays(*(field.contiguous() for field in rays)),)
    heatmaps = draw_heatmaps(keypoints, cameras, side=32)
    # Without noise, empty columns have equal scores, and topk may order them either way.
    noise = torch.rand(heatmaps.maps.shape, generator=torch.Generator().manual_seed(0))
    heatmaps = heatmaps._replace(maps=heatmaps.maps + noise)
    centers = torch.tensor([[0.0, 0, 1]]).repeat(batch_size, 1)
    return heatmaps, VoxelGrid(centers, 0.1, (8, 8, 20)) if name == "CTP" else None, 1


def move_to(inputs, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs)
