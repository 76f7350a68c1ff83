import pytest
import torch

import pose_kernels as pk
from pose_kernels.models import CTP
from pose_kernels.models.ctp import Heatmaps, render_crops
from pose_kernels.models.ctp.whole_images import draw_heatmaps
from tests.io.recordings import make_ring_cameras, simulate_recording


@torch.no_grad()
def test_whole_image_heatmaps_yield_the_people_of_each_frame():
    cameras, truth, keypoints = simulate_recording(make_ring_cameras(4), frame_count=2)
    keypoints[1, :, 2] = 0
    maps = pk.render_heatmaps(keypoints / torch.tensor([8, 8, 1]), (96, 128), sigma=1.4)
    network = CTP.pretrained()
    space = network.make_search_grid(torch.tensor([[0.0, 0, 1]] * 2), (48, 40))
    poses, scores = network(Heatmaps(maps, cameras), space, people=4)
    assert (scores > 0.3).sum(1).tolist() == [3, 2]
    errors = (poses[:, :, None] - truth[:, None]).norm(dim=-1)
    shown = torch.tensor([[True, True, True], [True, True, False]])
    assert errors.median(-1).values.amin(1)[shown].max() < 0.025
    assert errors.mean(-1).amin(1)[shown].max() < 0.08


def test_gradients_propagate_to_heatmaps():
    cameras, truth, keypoints = simulate_recording(make_ring_cameras(2))
    center = truth[:, 0].mean(1)
    heatmaps = render_crops(center, keypoints, cameras)
    heatmaps.maps.requires_grad_()
    CTP.pretrained().find_joints(heatmaps, center).sum().backward()
    assert heatmaps.maps.grad.isfinite().all() and heatmaps.maps.grad.any()


@pytest.mark.parametrize("distance", [3.0, 40.0])
def test_cropped_heatmaps_are_invariant_to_camera_distance(distance):
    cameras, joint = make_ring_cameras(3, distance), torch.tensor([[0.1, -0.2, 1.2]])
    keypoints = torch.nn.functional.pad(cameras.project(joint)[0], (0, 1), value=1.0)
    heatmaps = render_crops(torch.tensor([[0.0, 0, 1]]), keypoints[None, :, None], cameras)
    column = heatmaps.unproject(pk.VoxelGrid(joint, 0.14, (1, 1, 3))).flatten()
    torch.testing.assert_close(column, torch.tensor([0.16, 0.9, 0.16]), atol=0.07, rtol=0)


def test_rendered_inputs_build_no_graph():
    cameras = make_ring_cameras(2)
    keypoints = (100 * torch.rand(1, 2, 1, 17, 3)).requires_grad_()
    centers = torch.zeros(1, 3, requires_grad=True)
    for heatmaps in (
        render_crops(centers, keypoints, cameras),
        draw_heatmaps(keypoints, cameras, 16),
    ):
        assert not heatmaps.maps.requires_grad
