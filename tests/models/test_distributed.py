"""Training under DistributedDataParallel, on two gloo ranks."""

import copy
import os
import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from tests.io.recordings import make_ring_cameras, simulate_recording
from tests.models.small_networks import NAMES, POSITIONS, build_network, make_inputs


def make_calls(name, network, rank):
    """Return the arguments of a training call of `forward`, and the calls that bypass it."""
    batch_size = 2 + rank
    cameras, poses, keypoints = simulate_recording(make_ring_cameras(2), batch_size, POSITIONS)
    first = make_inputs(name, batch_size)[0]
    if name == "HourglassGCN":
        pixels = keypoints[:, :, rank, :, :2]
        return (pixels, cameras), {}, [partial(network.lift, pixels, cameras)]
    if name == "RayGCN":
        return (first,), {"all_stages": True}, [partial(network.estimate_stages, first)]
    if name == "PaperCTP":
        return (first,), {"poses": poses}, [partial(network.losses, first, poses)]
    centers = poses[:, rank].mean(1)
    space = network.make_search_grid(centers, (8, 8))
    bypasses = [
        partial(network.find_centres, first, space, 1),
        partial(network.find_joints, first, centers),
    ]
    return (first, space), {"cubes": network.make_cube_grids(centers)}, bypasses


def run_backward(outputs):
    sum(output.square().sum() for output in tree_leaves(outputs)).backward()


def flatten_gradients(network):
    return torch.cat([weight.grad.flatten() for weight in network.parameters()])


def run_rank(rank, directory, names):
    store = distributed.FileStore(str(directory / "store"), 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    gradients = {}
    for name in names:
        network = build_network(name)
        unwrapped, wrapper = copy.deepcopy(network), DistributedDataParallel(network)
        args, kwargs, bypasses = make_calls(name, network, rank)
        for module in (wrapper, unwrapped):
            run_backward(module(*args, **kwargs))
        gradients[name] = flatten_gradients(network), flatten_gradients(unwrapped)
        for bypass in bypasses:
            outputs = bypass()
            with pytest.raises(RuntimeError, match="would not be averaged across ranks"):
                run_backward(outputs)
        for direct_call in make_calls(name, unwrapped, rank)[2]:
            run_backward(direct_call())
    torch.save(gradients, directory / f"{rank}.pt")
    distributed.destroy_process_group()


def test_forward_averages_gradients_and_bypassing_it_raises(tmp_path):
    pytest.importorskip("torchvision")
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.models.test_distributed", str(tmp_path)]
    checkout = Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, rank], cwd=checkout, env=environment) for rank in "01"]
    try:
        assert [process.wait(240) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for name in NAMES:
        (averaged, local), (other_averaged, other_local) = (result[name] for result in results)
        assert torch.equal(averaged, other_averaged), name
        assert (local - other_local).norm() > 0.01 * local.norm(), name
        assert (averaged - (local + other_local) / 2).norm() < 1e-5 * averaged.norm(), name


if __name__ == "__main__":
    run_rank(int(sys.argv[2]), Path(sys.argv[1]), NAMES)
