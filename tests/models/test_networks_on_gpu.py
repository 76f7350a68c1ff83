"""The networks, `predict` and `train` on a GPU. Nothing is collected without one."""

import contextlib
import copy
import csv
import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.io import read_poses
from pose_kernels.models.data import PoseBank
from pose_kernels.models.pipeline import Pipeline
from pose_kernels.models.training.paper_gcn import PAPER_GCN
from tests.io.recordings import make_ring_cameras, simulate_recording
from tests.models.small_networks import NAMES, build_network, make_inputs, move_to

__test__ = torch.cuda.is_available()
pytestmark = pytest.mark.gpu
DEVICE = "cuda"


@pytest.fixture(autouse=True)
def _disable_tf32_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def main():
    """The command line needs packages that a GPU machine may lack."""
    return pytest.importorskip("pose_kernels.models.cli", exc_type=ModuleNotFoundError).main


@contextlib.contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_fused_inference_never_synchronizes_and_replays_from_a_cuda_graph(name):
    network, inputs = build_network(name).eval(), make_inputs(name)
    expected = network(*inputs)
    fused, inputs = network.fuse_for_inference().to(DEVICE), move_to(inputs, DEVICE)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        fused(*inputs)  # compiles the kernels, and sets up the libraries' workspaces
        with forbid_synchronization():
            eager = fused(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        replayed = fused(*inputs)
    graph.replay()
    assert_close(replayed, eager)
    assert_close(eager, expected, rtol=1e-3, atol=1e-3, check_device=False)


def test_training_step_never_synchronizes_and_matches_the_cpu():
    on_cpu = build_network("HourglassGCN")
    network = copy.deepcopy(on_cpu).to(DEVICE)
    batch = PAPER_GCN.simulate_batch(PoseBank.make_walk_cycle(), np.random.default_rng(0), 8)
    PAPER_GCN.compute_losses(on_cpu, batch)["loss"].backward()
    optimizer, batch = PAPER_GCN.make_optimizer(network, 0.0), move_to(batch, DEVICE)
    for context in (contextlib.nullcontext, forbid_synchronization):
        with context():
            optimizer.zero_grad()
            PAPER_GCN.compute_losses(network, batch)["loss"].backward()
            optimizer.step()
    result, expected = (
        torch.cat([weight.grad.flatten().cpu() for weight in module.parameters()])
        for module in (network, on_cpu)
    )
    assert (result - expected).norm() < 5e-3 * expected.norm()


def test_pipeline_finds_the_same_joints_in_voxels():
    cameras, _, keypoints = simulate_recording(make_ring_cameras(3))
    expected = Pipeline(cameras, model="ctp")(keypoints[0])
    pipeline, allocated = Pipeline(cameras, model="ctp", device=DEVICE), count_allocations()
    assert_close(pipeline(keypoints[0]).poses, expected.poses, rtol=0, atol=2e-3)
    assert len(expected.poses) == 3 and count_allocations() > allocated


def count_allocations():
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


def test_predict_writes_the_same_poses(main, tmp_path):
    cameras, _, keypoints = simulate_recording(make_ring_cameras(3), frame_count=3)
    lens = {"fx": 800, "fy": 810, "cx": 512, "cy": 384, "k": [[0]] * 3, "p": [[0]] * 2}
    rig = {
        str(view): lens | {"R": rotation.tolist(), "T": (1000 * center[:, None]).tolist()}
        for view, (rotation, center) in enumerate(zip(cameras.R, cameras.centers, strict=True))
    }
    (tmp_path / "rig.json").write_text(json.dumps(rig))
    names = {"camera_names": list(rig), "joint_names": COCO17.joint_names}
    np.savez(tmp_path / "keypoints.npz", keypoints=keypoints.numpy(), frames=range(3), **names)
    inputs = [f"--calibration={tmp_path}/rig.json", f"--keypoints={tmp_path}/keypoints.npz"]
    allocated = count_allocations()
    for device in ("cpu", DEVICE):
        options = [f"--out={tmp_path}/{device}.npz", f"--device={device}"]
        assert main(["predict", *inputs, *options]) == 0
    expected, result = (read_poses(tmp_path / f"{name}.npz").poses for name in ("cpu", DEVICE))
    assert expected.shape == (3, 3, 17, 3) and count_allocations() > allocated
    np.testing.assert_allclose(result, expected, rtol=0, atol=2e-3)


def test_training_from_cuda_graphs_gives_the_eager_curves(main, tmp_path):
    pytest.importorskip("lightning")
    # Two modules on one scale keep the compilation short.
    settings = ["widths=[16,16,16]", "dropout=0", "blocks=2", "structure=resgcn"]
    command = ["train", "--model=hourglass-gcn", "--preset=paper"]
    command += [*(f"--set={setting}" for setting in settings), "--learning-rate=0.003"]
    command += ["--epochs=2", "--steps-per-epoch=6", "--batch-size=16"]
    counters, curves = torch._dynamo.utils.counters, []
    counters.clear()
    for name, options in (("eager", []), ("compiled", ["--compile"])):
        assert main([*command, *options, f"--out={tmp_path / name}"]) == 0
        with (tmp_path / name / "curves/metrics.csv").open() as file:
            rows = list(csv.DictReader(file))[1:]
        curves.append([float(row[key]) for row in rows for key in ("train/loss", "held_out/loss")])
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]
    assert curves[1] == pytest.approx(curves[0], rel=0.01)
    assert curves[0][2] < 0.95 * curves[0][0]
