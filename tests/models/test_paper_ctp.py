"""CTP as published."""

import copy
import sys

import pytest
import torch

import pose_kernels as pk
from pose_kernels.io import InputError
from pose_kernels.models import CTP
from pose_kernels.models.ctp import HRNetHeatmaps, ImageCTP, draw_heatmaps
from pose_kernels.models.ctp.backbones import ConvNorm
from pose_kernels.models.training.paper_ctp import PAPER_CTP
from tests.doc_examples import read_code_blocks
from tests.io.recordings import make_ring_cameras, simulate_recording

pytest.importorskip("torchvision")

# 15 × 13 × 10 voxels, which no stride divides.
SMALL = {
    "space_size": (3.0, 2.6, 2.0),
    "space_voxel": 0.2,
    "cube_voxels": 10,
    "coarse_voxel": 0.5,
    "front_width": 4,
    "centre_widths": (16, 16),
    "pose_widths": (32, 16),
}
CAMERAS, POSES, KEYPOINTS = simulate_recording(
    make_ring_cameras(3), frame_count=2, positions=((-0.7, 0.2, 0), (0.6, -0.5, 0))
)
# The second frame has only the first person.
KEYPOINTS[1, :, 1], POSES[1, 1] = 0, torch.nan
HEATMAPS = draw_heatmaps(KEYPOINTS, CAMERAS, side=96)


def run_training(network, steps, rate, heatmaps=HEATMAPS, poses=POSES, **options):
    optimizer, history = PAPER_CTP.make_optimizer(network, rate), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses = network.losses(heatmaps, poses, **options)
        losses["loss"].backward()
        optimizer.step()
        history.append({name: value.item() for name, value in losses.items()})
    return history


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    network = CTP.preset("paper", **SMALL)
    run_training(network, 50, 4e-3)
    return network.eval()


def test_preset_has_the_published_sizes_and_overfits_a_batch():
    network = CTP.preset("paper")
    room, cubes = network.room(torch.zeros(1, 3)), network.make_cube_grids(torch.zeros(1, 3))
    assert (room.shape, cubes.shape, network.coarse_voxels) == ((80, 80, 20), (64, 64, 64), 20)
    assert room.spacing.tolist() == pytest.approx([0.1] * 3) and cubes.spacing[0] == 2 / 64
    # The whole network, on a part of its room and on larger voxels.
    network.coarse_voxels = 12
    space = pk.VoxelGrid(torch.tensor([[-0.7, 0.2, 1.0]]), 0.1, (12, 12, 20))
    heatmaps = HEATMAPS._replace(maps=HEATMAPS.maps[1:])
    history = run_training(network, 32, 1e-3, heatmaps, POSES[1:], space=space, coarse=True)
    for loss in ("centre", "pose"):
        assert sum(step[loss] for step in history[-4:]) / 4 < 0.15 * history[0][loss]
    assert all(parameter.grad is not None for parameter in network.parameters())


@pytest.mark.parametrize(
    ("dtype", "steps", "tolerance"), [(torch.float32, 3, 1e-3), (torch.float64, 8, 1e-9)]
)
def test_training_losses_match_between_cpu_and_reference_backends(dtype, steps, tolerance):
    """Adam and an L1 loss amplify rounding step by step, so the longer run is in float64."""
    heatmaps, runs = draw_heatmaps(KEYPOINTS.to(dtype), CAMERAS.to(dtype), side=96), []
    for backend in ("cpu", "reference"):
        torch.manual_seed(0)
        network = CTP.preset("paper", **SMALL).to(dtype)
        with pk.use_backend(backend):
            history = run_training(network, steps, 3e-3, heatmaps, POSES.to(dtype))
        runs.append([step["loss"] for step in history])
    assert runs[0][-1] < 0.93**steps * runs[0][0]
    assert runs[0] == pytest.approx(runs[1], rel=tolerance)


@torch.no_grad()
def test_second_stage_runs_one_batch_for_all_frames(trained):
    batches = []
    with trained.pose_net.register_forward_pre_hook(lambda _, args: batches.append(len(args[0]))):
        poses, scores = trained(HEATMAPS, people=4)
    assert batches == [3] and (scores > 0.3).sum(1).tolist() == [2, 1]
    assert torch.equal(poses.isfinite().all(-1).all(-1), scores > 0.3)
    errors = (poses[:, :, None] - POSES[:, None]).norm(dim=-1).mean(-1).nan_to_num(9).amin(1)
    assert errors.flatten()[:3].max() < 0.1


def test_frames_without_people_work_in_inference_and_training(trained):
    empty = draw_heatmaps(KEYPOINTS[:, :, :0], CAMERAS, side=96)
    poses, scores = trained(empty)
    assert poses.shape == (2, 10, 17, 3) and poses.isnan().all() and scores.max() < 0.3
    network = copy.deepcopy(trained).train()
    (losses,) = run_training(network, 1, 1e-3, empty, POSES[:, :0])
    assert losses["pose"] == 0 and losses["loss"] > 0
    assert all(parameter.grad is not None for parameter in network.parameters())
    assert all(tensor.isfinite().all() for tensor in network.state_dict().values())


def test_cube_bottom_is_at_floor_height():
    network = CTP.preset("paper", **SMALL | {"cube_size": 2.8, "space_size": (1, 1, 3)})
    _, centers = network.compute_top_view(HEATMAPS, network.room(torch.tensor([[5, 6, -1.0]] * 2)))
    torch.testing.assert_close(centers[0, 2, 2], torch.tensor([5, 6, 0.4]))


def test_losses_ignore_unlabeled_joints_and_people_outside_the_space(trained):
    outside = torch.cat([POSES, POSES[:, :1] + torch.tensor([20.0, 0, 0])], 1)
    torch.testing.assert_close(trained.losses(HEATMAPS, outside), trained.losses(HEATMAPS, POSES))
    partial = POSES.clone()
    partial[:, :, 3] = torch.nan
    network = copy.deepcopy(trained).train()
    run_training(network, 1, 1e-3, poses=partial)
    gradients = network.pose_net.head.weight.grad.flatten(1).any(1)
    assert gradients.tolist() == [joint != 3 for joint in range(17)]


def test_loaded_network_gives_the_same_poses(trained, tmp_path):
    trained.save(tmp_path / "paper.safetensors")
    loaded = CTP.load(tmp_path / "paper.safetensors")
    torch.testing.assert_close(loaded(HEATMAPS), trained(HEATMAPS), equal_nan=True)


@pytest.mark.parametrize("dims", [2, 3])
def test_folding_batch_norm_preserves_outputs(dims):
    layer, features = ConvNorm(dims, 3, 5, stride=2), torch.randn(2, 3, *[5] * dims)
    torch.nn.init.normal_(layer.norm.weight)
    layer(features + 1)
    torch.testing.assert_close(layer.eval().make_fused()(features), layer(features))
    assert layer.train()(features[(slice(1), slice(3), *[slice(2)] * dims)]).numel() == 5


def test_bfloat16_autocast_trains(trained):
    network = copy.deepcopy(trained)
    with torch.autocast("cpu", torch.bfloat16):
        losses = network.losses(HEATMAPS, POSES)
    losses["loss"].backward()
    assert abs(losses["error_mm"] - trained.losses(HEATMAPS, POSES)["error_mm"]) < 10
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_schedule_matches_the_paper():
    epochs = (19, 20, 39, 40)
    rates = [PAPER_CTP.compute_lr_factor(PAPER_CTP, e * PAPER_CTP.steps_per_epoch) for e in epochs]
    assert rates == pytest.approx([1, 0.1, 0.1, 0.01])
    is_final = [PAPER_CTP.get_loss_function(e) is PAPER_CTP.compute_losses for e in epochs]
    assert is_final == [False, True, True, True]


@pytest.mark.parametrize("loss", ["centre", "pose"])
def test_gradients_propagate_to_the_heatmap_network(loss, trained):
    model = ImageCTP(copy.deepcopy(trained), torch.nn.Conv2d(3, 17, 4, stride=4))
    images = torch.rand(2, 3, 3, 48, 64)
    model(images, CAMERAS, poses=POSES)[loss].backward()
    assert model.heatmap_network.weight.grad.any()
    assert model(images, CAMERAS, people=3)[0].shape == (2, 3, 17, 3)


def test_every_hrnet_parameter_has_a_gradient(trained):
    pytest.importorskip("timm")
    hrnet = HRNetHeatmaps(name="hrnet_w18_small")
    images = torch.rand(2, 3, 3, 32, 64)
    model = ImageCTP(copy.deepcopy(trained), hrnet)
    assert model.compute_heatmaps(images, CAMERAS).maps.shape == (2, 3, 17, 8, 16)
    model(images, CAMERAS, poses=POSES)["loss"].backward()
    assert all(parameter.grad is not None for parameter in hrnet.parameters())
    assert hrnet.trunk.conv1.weight.grad.any()
    with pytest.raises(ValueError, match="multiples of 32"):
        hrnet(torch.rand(1, 3, 40, 64))


def test_missing_extra_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"needs timm: install pose-kernels\[paper\]"):
        HRNetHeatmaps()


def test_drawn_heatmaps_peak_at_the_joints():
    joints = pk.VoxelGrid(POSES[0, 0], 1.0, (1, 1, 1))
    volumes = draw_heatmaps(KEYPOINTS[:1], CAMERAS).unproject(joints)
    assert volumes.flatten(1).diagonal().min() > 0.7


@pytest.mark.parametrize(
    "settings", [{"space_voxel": 0}, {"space_size": (8, 8)}, {"cube_size": 0}, {"threshold": 1}]
)
def test_invalid_settings_raise(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        CTP.preset("paper", **settings)


def test_doc_examples_run():
    pytest.importorskip("timm")
    names = {}
    for page in ("hourglass-gcn.md", "ctp.md"):
        for example in read_code_blocks(f"docs/{page}", "python"):
            exec(example, names)
    assert names["poses"].shape == (1, 10, 17, 3)
    assert names["whole"].heatmap_network.head.weight.grad.any()
