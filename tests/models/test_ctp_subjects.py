"""Both CTP designs with other skeletons and body sizes."""

import numpy as np
import pytest
import torch

from pose_kernels.geometry.skeleton import COCO17, SHELF14
from pose_kernels.models import CTP
from pose_kernels.models.ctp import PaperCTP, draw_heatmaps, render_crops
from pose_kernels.models.data import Scenes
from pose_kernels.models.training import paper_ctp, shipped_ctp
from tests.io.recordings import make_ring_cameras, simulate_recording
from tests.models.small_networks import build_network, make_inputs, randomize_state

pytest.importorskip("torchvision")

CAMERAS, POSES, KEYPOINTS = simulate_recording(make_ring_cameras(3), 2, ((-1, 0, 0), (1, 0, 0)))
WIDTHS = {"centre_widths": (4, 4), "pose_widths": (4,), "cube_voxels": 8}


def make_network(design, body_size=1.0, **settings):
    torch.manual_seed(0)
    if design == "shipped":
        return randomize_state(CTP(**WIDTHS, body_size=body_size, **settings))
    settings |= {"space_size": [body_size * x for x in (3, 2, 2)], "space_voxel": 0.2 * body_size}
    settings |= {"front_width": 2, "on_floor": design == "paper"}
    settings |= {"likelihood_weight": 0.1} if design == "floating" else {}
    return randomize_state(PaperCTP(**WIDTHS, body_size=body_size, **settings))


def compute_losses(network, poses):
    size = network.body_size
    cameras = CAMERAS.replace(t=size * CAMERAS.t)
    if isinstance(network, PaperCTP):
        batch = paper_ctp.FrameBatch(cameras, KEYPOINTS, size * poses)
        return paper_ctp.compute_losses(network, batch)
    scenes, rng = Scenes(cameras, size * poses, KEYPOINTS), np.random.default_rng(0)
    batch = shipped_ctp.make_voxel_batch(scenes, rng, network.skeleton, size)
    return shipped_ctp.compute_losses(network, batch)


@pytest.mark.parametrize("design", ["shipped", "paper", "floating"])
@pytest.mark.parametrize("body_size", [0.0625, 4])
def test_losses_are_invariant_to_body_size(design, body_size):
    expected, scaled = (compute_losses(make_network(design, x), POSES) for x in (1, body_size))
    torch.testing.assert_close(scaled["loss"], expected["loss"], rtol=1e-4, atol=0)
    torch.testing.assert_close(
        scaled["error_mm"], body_size * expected["error_mm"], rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("design", ["shipped", "paper", "floating"])
@pytest.mark.parametrize("seed", range(3))
def test_missing_labels_give_finite_losses_and_gradients(design, seed):
    generator = torch.Generator().manual_seed(seed)
    is_missing = torch.rand(2, 2, 17, 1, generator=generator) < (0.2, 0.7, 1)[seed]
    is_missing[0, 0] = True
    network = make_network(design)
    loss = compute_losses(network, POSES.masked_fill(is_missing, torch.nan))["loss"]
    loss.backward()
    assert loss.isfinite() and all(x.grad.isfinite().all() for x in network.parameters())


@torch.no_grad()
def test_shipped_weights_scale_with_body_size():
    adult, center = CTP.pretrained(), POSES[0, :1].mean(1)
    small = CTP(**adult.config, body_size=0.125).eval()
    small.load_state_dict(adult.state_dict())
    results = []
    for network in (adult, small):
        size = network.body_size
        cameras = CAMERAS.replace(t=size * CAMERAS.t)
        heatmaps = render_crops(size * center, KEYPOINTS[:1], cameras, size)
        poses, scores = network(heatmaps, network.make_search_grid(size * center, (24, 24)), 1)
        results.append((poses / size, scores))
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
    assert (results[1][0] - POSES[0, 0]).norm(dim=-1).mean() < 0.05


def test_two_subjects_24_cm_apart_are_found_as_two():
    """The body size follows from the cube alone."""
    torch.manual_seed(0)
    cameras, poses = CAMERAS.replace(t=0.12 * CAMERAS.t), 0.12 * POSES
    sizes = {"space_size": (0.48, 0.24, 0.24), "space_voxel": 0.02, "cube_size": 0.24}
    network = PaperCTP(
        **sizes, cube_voxels=4, front_width=4, centre_widths=(16, 16), pose_widths=(4,)
    )
    heatmaps = draw_heatmaps(KEYPOINTS, cameras, side=96)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        network.losses(heatmaps, poses)["loss"].backward()
        optimizer.step()
    centers, scores = network.eval().find_centres(heatmaps, network.room(torch.zeros(2, 3)), 10)
    assert (scores > network.threshold).sum(1).tolist() == [2, 2]
    assert torch.cdist(poses.mean(2)[..., :2], centers[:, :2, :2]).amin(-1).max() < 0.025


@pytest.mark.parametrize("design", ["shipped", "paper", "floating"])
def test_weights_file_stores_skeleton_and_body_size(tmp_path, design):
    network = make_network(design, 0.5, skeleton="shelf14")
    network.save(tmp_path / "weights.safetensors")
    loaded = CTP.load(tmp_path / "weights.safetensors")
    assert (loaded.skeleton, loaded.body_size, loaded.cube_size) == (SHELF14, 0.5, 1)
    assert loaded.config == network.config


def test_default_config_has_no_subject_entries():
    for network in (CTP(**WIDTHS), PaperCTP(**WIDTHS, cube_size=1.2)):
        assert (network.skeleton, network.body_size) == (COCO17, 1)
        assert network.config.keys().isdisjoint({"skeleton", "body_size", "on_floor"})


@pytest.mark.parametrize("network_class", [CTP, PaperCTP])
@pytest.mark.parametrize("settings", [{"body_size": 0}, {"joints": 17, "skeleton": SHELF14}])
def test_invalid_subjects_raise(network_class, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        network_class(**settings)


@pytest.mark.parametrize("name", ["CTP", "PaperCTP"])
@pytest.mark.parametrize("people", [0, -1, 65, 2.0])
def test_invalid_people_raises(name, people):
    heatmaps, space, _ = make_inputs(name)
    with pytest.raises(ValueError, match="people must be an integer from 1 to the 64 columns"):
        build_network(name)(heatmaps, space, people)


def test_identity_init_starts_near_the_joints():
    heatmaps, errors = draw_heatmaps(KEYPOINTS, CAMERAS), []
    for identity_init in (False, True):
        torch.manual_seed(0)
        sizes = WIDTHS | {"space_size": (3, 2, 2), "cube_voxels": 16, "pose_widths": (17, 4)}
        network = PaperCTP(**sizes, front_width=2, identity_init=identity_init)
        errors.append(network.losses(heatmaps, POSES)["error_mm"])
    assert errors[1] < 100 and errors[0] > 300
