"""Hourglass-GCN as published."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pose_kernels as pk
from pose_kernels.geometry import Skeleton
from pose_kernels.geometry.rays import Rays
from pose_kernels.geometry.skeleton import COCO17, HUMAN36M
from pose_kernels.io import InputError
from pose_kernels.models import HourglassGCN, RayGCN
from pose_kernels.models.data import PoseBank
from pose_kernels.models.data.capture_area import get_studio
from pose_kernels.models.hourglass_gcn import RigLifter
from pose_kernels.models.hourglass_gcn.block import ResidualGraphBlock
from pose_kernels.models.hourglass_gcn.graph import PARTS, build_skeleton_graph, partition_skeleton
from pose_kernels.models.network import Network
from pose_kernels.models.training.ablations import ABLATIONS
from pose_kernels.models.training.paper_gcn import (
    PAPER_GCN,
    LiftingBatch,
    compute_losses,
    simulate_batch,
)
from pose_kernels.nn.dropout import Dropout

SMALL = (8, 12, 16)
HAND = Skeleton(
    "hand",
    ("wrist", "thumb1", "thumb2", "index1", "index2", "middle1"),
    ((0, 1), (1, 2), (0, 3), (3, 4), (0, 5)),
)


def run_training(network, batch, steps, rate):
    optimizer, history = PAPER_GCN.make_optimizer(network, rate), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses = compute_losses(network, batch)
        losses["loss"].backward()
        optimizer.step()
        history.append([losses[name].item() for name in ("loss", "error_mm")])
    return torch.tensor(history).T


def make_batch(count):
    return simulate_batch(PoseBank.make_walk_cycle(), np.random.default_rng(0), count)


def list_blocks(network):
    return [module for module in network.modules() if isinstance(module, ResidualGraphBlock)]


def test_preset_has_the_published_shapes_and_overfits_a_batch():
    network = HourglassGCN.preset("paper")
    shapes = [tuple(module.layers[0].node_weight.shape) for module in list_blocks(network)]
    assert shapes == [(7, 68, 128), (7, 20, 256), (4, 4, 512)] * 2
    batch = make_batch(2)
    batch = batch._replace(poses=batch.poses - batch.poses[:, :, :1])
    _, errors = run_training(network, batch, 60, 2e-3)
    assert errors[-10:].mean() < 0.1 * errors[0]
    assert all(parameter.grad.any() for parameter in network.parameters() if parameter.dim() > 1)


def test_training_losses_match_between_cpu_and_reference_backends():
    runs = []
    for backend in ("cpu", "reference"):
        torch.manual_seed(0)
        with pk.use_backend(backend):
            runs.append(run_training(HourglassGCN(COCO17, 2, SMALL), make_batch(8), 25, 5e-3)[0])
    assert runs[0][-1] < 0.3 * runs[0][0]
    torch.testing.assert_close(*runs, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("diversity", "count"), [("shared", 1), ("edge", 3), ("category", 6), ("node", 306)]
)
def test_weight_counts_for_three_views_match_the_paper(diversity, count):
    conv = list_blocks(HourglassGCN(views=3, widths=SMALL, diversity=diversity))[0].layers[0]
    assert len(conv.weight) * (1 if conv.node_weight is None else 51) == count
    whole = build_skeleton_graph(HUMAN36M, 3).adjacency.sum(0)
    torch.testing.assert_close(conv.graph.adjacency.sum(0), whole)


@pytest.mark.parametrize(
    ("edges", "neighbors"),
    [
        ([], ["right_elbow"]),
        (["skeleton"], ["right_shoulder", "right_elbow", "right_wrist"]),
        (["symmetry"], ["left_elbow", "right_elbow"]),
    ],
)
def test_edge_types_select_neighbors(edges, neighbors):
    (elbow,) = HUMAN36M.get_indices(["right_elbow"])
    row = build_skeleton_graph(HUMAN36M, 3, edges).adjacency.sum(0)[elbow]
    assert row.nonzero()[:, 0].tolist() == HUMAN36M.get_indices(neighbors)


@pytest.mark.parametrize("name", ABLATIONS)
def test_ablation_builds_fuses_and_round_trips_through_a_file(name, tmp_path):
    changes = ABLATIONS[name].settings
    network = HourglassGCN.preset("paper", **{"views": 3, "widths": SMALL} | changes)
    blocks = changes.get("blocks", 6) // (2 if name == "msgcn" else 1)
    assert len(list_blocks(network)) == blocks
    poses = 300 * torch.randn(5, network.views, 17, 2)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.momentum = 1
            torch.nn.init.uniform_(module.weight, -1, 1)
            torch.nn.init.uniform_(module.bias, -1, 1)
    network(poses).sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())

    network.save(tmp_path / "lifting.safetensors")
    loaded = Network.load(tmp_path / "lifting.safetensors")
    expected = network.eval()(poses)
    assert torch.equal(loaded(poses), expected)
    torch.testing.assert_close(loaded.fuse_for_inference()(poses), expected, rtol=1e-4, atol=1e-5)


def test_without_skips_output_depends_only_on_the_body_scale():
    for skips in (True, False):
        network = HourglassGCN(views=1, widths=SMALL, skips=skips).eval()
        torch.nn.init.zeros_(network.hourglass.widen[1].weight)
        assert torch.allclose(*network(torch.randn(2, 1, 17, 2)), atol=1e-7) != skips


def test_partition_of_custom_skeletons():
    parts, part_of = partition_skeleton(HAND)
    assert part_of == [0, 1, 1, 2, 2, 3] and parts.bones == ((0, 1), (0, 2), (0, 3))
    fingers = ((9, 17), (17, 18))
    handed = Skeleton("handed", (*COCO17.joint_names, "palm", "tip"), COCO17.bones + fingers)
    assert partition_skeleton(handed)[1][17:] == PARTS.get_indices(["left_arm"] * 2)


@settings(max_examples=12)
@given(st.lists(st.integers(-1, 20), max_size=8), st.integers(1, 6))
def test_any_forest_of_bones_and_any_number_of_views(parents, views):
    bones = tuple((p % (j + 1), j + 1) for j, p in enumerate(parents) if p >= 0)
    skeleton = Skeleton("any", tuple(map(str, range(len(parents) + 1))), bones)
    network = HourglassGCN(skeleton, views, (4, 4, 4))
    estimate = network(torch.randn(2, views, len(skeleton), 2))
    assert estimate.shape == (2, views, len(skeleton), 3)
    assert network.losses(estimate, 0 * estimate)["loss"].isfinite()
    assert HourglassGCN(**network.config).skeleton == skeleton


def test_losses_match_the_paper():
    network, truth = HourglassGCN(views=2, widths=SMALL), torch.zeros(4, 2, 17, 3)
    estimate = truth.clone()
    estimate[:, :, HUMAN36M.get_indices(["left_wrist"]), 0] = 0.3
    losses = network.losses(estimate, truth)
    assert len(network.paired_bones) == 6
    expected = {"pose": 2 * 0.3**2, "symmetry": 2 * 0.3**2, "loss": 1.01 * 2 * 0.3**2}
    assert {name: value.item() for name, value in losses.items()} == pytest.approx(expected)
    estimate[:, :, HUMAN36M.get_indices(["right_wrist"]), 1] = -0.3
    assert network.losses(estimate, truth)["symmetry"] == 0


def test_schedule_matches_the_paper():
    rates = [
        PAPER_GCN.compute_lr_factor(PAPER_GCN, e * PAPER_GCN.steps_per_epoch) for e in (0, 1, 5, 6)
    ]
    assert rates == pytest.approx([1, 0.95, 0.95**4 * 0.5, 0.95**5 * 0.5])


def test_lift_preprocesses_as_in_training():
    network, cameras = HourglassGCN(widths=SMALL).eval(), get_studio().cameras
    poses = 0.3 * torch.randn(3, 17, 3) + torch.tensor([0.5, 0, 1])
    pixels = cameras.project(poses)[0]
    batch = LiftingBatch.from_pixels(pixels, poses, cameras, HUMAN36M)
    error = (network.lift(pixels, cameras) - batch.poses).norm(dim=-1).mean()
    torch.testing.assert_close(1000 * error, compute_losses(network, batch)["error_mm"])


def test_dropout_rate_and_scale():
    dropped = Dropout(0.3)(torch.ones(333, 301))
    assert (dropped == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert dropped.max() == pytest.approx(1 / 0.7)


def test_pretrained_returns_ray_gcn():
    assert type(HourglassGCN.pretrained()) is RayGCN


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"edges": ["bone"]}, "edges must be among skeleton, symmetry, view"),
        ({"edges": "view"}, "edges must be a list"),
        ({"diversity": 306}, "diversity must be among"),
        ({"blocks": 5}, "blocks must be even"),
        ({"views": 0}, "views must be at least 1"),
        ({"widths": (8, 8)}, "widths must be three"),
        ({"dropout": 1}, "dropout must be"),
    ],
)
def test_invalid_settings_raise(changes, cause):
    with pytest.raises(ValueError, match=cause):
        HourglassGCN.preset("paper", **changes)


def test_invalid_preset_or_input_shape_raises():
    with pytest.raises(ValueError, match="preset name must be 'paper', got 'large'"):
        HourglassGCN.preset("large")
    with pytest.raises(ValueError, match=r"shape \(B, 4, 17, 2\), got \(1, 17, 4, 2\)"):
        HourglassGCN(widths=SMALL)(torch.zeros(1, 17, 4, 2))


@pytest.mark.parametrize("fused", [False, True])
def test_missing_keypoints_are_filled_from_the_other_views(fused):
    network, cameras = HourglassGCN(widths=SMALL).eval(), get_studio().cameras
    network = network.fuse_for_inference() if fused else network
    pixels = cameras.project(0.3 * torch.randn(3, 17, 3) + torch.tensor([0.5, 0, 1]))[0]
    partial = pixels.clone()
    partial[0, 1], partial[1, :2, 5], partial[2, 3, 0, 1] = torch.nan, torch.nan, torch.inf
    torch.testing.assert_close(
        network(partial, cameras), network(pixels, cameras), rtol=0, atol=1e-4
    )
    partial[0], partial[1, 1:], partial[2, :, 7] = torch.nan, torch.nan, torch.nan
    for estimate in (network(partial.requires_grad_(), cameras), network(partial / 1000)):
        (gradient,) = torch.autograd.grad(estimate.sum(), partial)
        assert estimate.isfinite().all() and gradient.isfinite().all()


def test_missing_keypoints_and_labels_leave_the_training_step_finite():
    network, truth = HourglassGCN(views=2, widths=SMALL), torch.randn(4, 2, 17, 3)
    poses = torch.randn(4, 2, 17, 2)
    poses[0, 0, 3], truth[1], truth[2, :, 5, 0] = torch.nan, torch.nan, torch.nan
    estimate = network(poses)
    losses = network.losses(estimate, truth)
    torch.testing.assert_close(losses["pose"], (estimate - truth).square().sum(-1).nansum() / 4)
    losses["loss"].backward()
    tensors = [*(parameter.grad for parameter in network.parameters()), *network.buffers()]
    assert all(tensor.isfinite().all() for tensor in tensors)


@torch.no_grad()
def test_root_relative_pose_is_translated_to_fit_the_rays(monkeypatch):
    network, cameras = HourglassGCN(widths=SMALL).eval(), get_studio().cameras
    poses, views = 0.3 * torch.randn(3, 17, 3) + torch.tensor([0.5, 0, 1]), [2, 0, 3, 1]
    monkeypatch.setattr(network, "forward", lambda _: cameras.to_camera(poses) + 5)
    shuffled = cameras.select(views)
    keypoints = torch.nn.functional.pad(shuffled.project(poses)[0], (0, 1), value=1)
    keypoints[0, 1], keypoints[1, :, 0], keypoints[2, 0, 4, 0] = 0, 0, 20
    estimate = RigLifter(network, shuffled, views)(Rays.from_keypoints(keypoints, shuffled))
    torch.testing.assert_close(estimate, poses, rtol=0, atol=1e-3)
    with pytest.raises(InputError, match="expected 4 cameras, got 3"):
        RigLifter(network, cameras.select([0, 1, 2]))
