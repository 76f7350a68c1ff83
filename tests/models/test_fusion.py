"""`fuse_for_inference`, and inference and training that never wait for a GPU."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import pose_kernels as pk
from pose_kernels.models import HourglassGCN
from pose_kernels.models.ctp import ImageCTP
from pose_kernels.models.data import PoseBank
from pose_kernels.models.training.paper_gcn import PAPER_GCN
from tests.io.recordings import make_ring_cameras
from tests.models.small_networks import NAMES, build_network, make_inputs, randomize_state

# On a GPU these read a value back, or copy a Python list to the device.
SYNCHRONIZING_OPS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"}


class OpRecorder(TorchDispatchMode):
    """Records every dispatched op, views included."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else []
        has_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        self.names.append("nonzero" if has_mask else name)
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def forbid_synchronization():
    with OpRecorder() as recorder:
        yield
    assert recorder.names and not SYNCHRONIZING_OPS.intersection(recorder.names)


def count_batch_norms(network):
    return sum("BatchNorm" in type(module).__name__ for module in network.modules())


@pytest.mark.parametrize("name", NAMES)
def test_fused_network_is_an_independent_frozen_copy(name, tmp_path):
    network, inputs = build_network(name), make_inputs(name)
    state = copy.deepcopy(network.state_dict())
    fused = network.fuse_for_inference()
    assert network.training and all(weight.requires_grad for weight in network.parameters())
    assert_close(network.state_dict(), state, rtol=0, atol=0)
    assert type(fused) is type(network) and not fused.training and not count_batch_norms(fused)
    assert not any(weight.requires_grad for weight in fused.parameters())

    expected = network.eval()(*inputs)
    network.save(tmp_path / "original.safetensors")
    randomize_state(network)
    assert_close(fused(*inputs), expected, rtol=1e-4, atol=1e-4)
    assert_close(fused.fuse_for_inference()(*inputs), fused(*inputs), rtol=0, atol=0)
    with pytest.raises(ValueError, match="a fused network cannot be saved"):
        fused.save(tmp_path / "fused.safetensors")


def test_image_ctp_fuses_its_ctp():
    network = ImageCTP(build_network("PaperCTP"), nn.Conv2d(3, 17, 4, stride=4)).eval()
    fused, inputs = (
        network.fuse_for_inference(),
        (torch.rand(1, 2, 3, 48, 64), make_ring_cameras(2)),
    )
    assert fused.ctp.is_fused and not count_batch_norms(fused)
    assert_close(fused(*inputs, people=1), network(*inputs, people=1), rtol=1e-4, atol=1e-4)


@settings(max_examples=15)
@given(
    st.fixed_dictionaries(
        {
            "views": st.integers(1, 3),
            "widths": st.tuples(*[st.integers(1, 20)] * 3),
            "diversity": st.sampled_from(["shared", "node"]),
            "structure": st.sampled_from(["hourglass", "resgcn", "msgcn"]),
            "blocks": st.sampled_from([2, 6, 8]),
            "skips": st.booleans(),
            "per_node": st.booleans(),
        }
    ),
    st.integers(0, 5),
    st.sampled_from(["auto", "reference"]),
)
def test_fusion_keeps_outputs_and_input_gradients(config, batch_size, backend):
    torch.manual_seed(0)
    network = randomize_state(HourglassGCN(**config)).double().eval()
    poses = torch.randn(batch_size, config["views"], 17, 2).double().requires_grad_()
    results = []
    with pk.use_backend(backend):
        for module in (network, network.fuse_for_inference()):
            output = module(poses)
            results.append((output, *torch.autograd.grad(output.square().sum(), poses)))
    assert_close(*results)


@pytest.mark.parametrize("batch_size", [1, 64])
@torch.no_grad()
def test_fused_hourglass_gcn_dispatches_at_most_35_ops(batch_size):
    fused = HourglassGCN(widths=(8, 8, 8)).fuse_for_inference()
    poses = torch.randn(batch_size, 4, 17, 2)
    with OpRecorder() as recorder:
        fused(poses)
    assert 7 <= len(recorder.names) <= 35, recorder.names


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_inference_never_synchronizes(name):
    network, inputs = build_network(name).eval(), make_inputs(name)
    options = {"skip_empty": False} if name == "PaperCTP" else {}
    for module in (network, network.fuse_for_inference()):
        with forbid_synchronization():
            module(*inputs, **options)


@torch.no_grad()
def test_lifting_pixels_never_synchronizes():
    network, cameras = (
        build_network("HourglassGCN").eval(),
        make_ring_cameras(2, distortion=[0.1, 0, 0, 0]),
    )
    with forbid_synchronization():
        network.lift(torch.rand(2, 2, 17, 2), cameras)


@torch.no_grad()
def test_paper_ctp_compiles_to_one_graph_with_nan_in_empty_slots():
    network, (heatmaps, *_) = build_network("PaperCTP").fuse_for_inference(), make_inputs("CTP")
    network.threshold = float(network(heatmaps, people=2)[1].quantile(0.5))
    expected = network(heatmaps, people=2)
    assert expected[0].isnan().any() and expected[0].isfinite().any()
    compiled = torch.compile(network, fullgraph=True, backend="eager")
    assert_close(compiled(heatmaps, people=2), expected, equal_nan=True, rtol=1e-4, atol=1e-4)


def test_paper_gcn_training_step_is_one_graph_and_never_synchronizes():
    network = build_network("HourglassGCN")
    batch = PAPER_GCN.simulate_batch(PoseBank.make_walk_cycle(), np.random.default_rng(0), 4)
    optimizer, twin = PAPER_GCN.make_optimizer(network, 1e-3), copy.deepcopy(network)
    compiled = torch.compile(PAPER_GCN.compute_losses, fullgraph=True, backend="aot_eager")
    compiled(twin, batch)["loss"].backward()
    with forbid_synchronization():
        PAPER_GCN.compute_losses(network, batch)["loss"].backward()
        optimizer.step()
    gradients = [[weight.grad for weight in module.parameters()] for module in (twin, network)]
    assert_close(*gradients, rtol=1e-3, atol=1e-4)
