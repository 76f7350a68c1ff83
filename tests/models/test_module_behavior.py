"""What PyTorch users do with any module works with each network."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import pose_kernels as pk
from tests.models.small_networks import NAMES, build_network, make_inputs


@pytest.mark.parametrize("name", ["HourglassGCN", "RayGCN"])
@torch.no_grad()
def test_ema_of_constant_weights_keeps_the_outputs(name):
    network, inputs = build_network(name).eval(), make_inputs(name)
    for decay in (0.9, 0.99, 0.999, 0.37):
        averaged = AveragedModel(
            network, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True
        )
        for _ in range(5):
            averaged.update_parameters(network)
        assert_close(averaged(*inputs), network(*inputs))


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_state_dict_restores_a_network_from_the_meta_device(name):
    network, inputs = build_network(name).eval(), make_inputs(name)
    assert dict(network.named_buffers()).keys() <= network.state_dict().keys()
    restored = copy.deepcopy(network).to("meta").to_empty(device="cpu")
    restored.load_state_dict(network.state_dict())
    assert_close(restored(*inputs), network(*inputs))


@pytest.mark.parametrize("name", ["HourglassGCN", "PaperCTP"])
@torch.no_grad()
def test_sync_batch_norm_conversion_keeps_the_outputs(name):
    network, inputs = build_network(name), make_inputs(name)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(network))
    assert any(isinstance(module, nn.SyncBatchNorm) for module in converted.modules())
    for training in (True, False):
        assert_close(converted.train(training)(*inputs), network.train(training)(*inputs))
    assert_close(converted.state_dict(), network.state_dict())
    assert_close(converted.fuse_for_inference()(*inputs), network.fuse_for_inference()(*inputs))


@pytest.mark.parametrize("name", ["HourglassGCN", "RayGCN", "PaperCTP"])
def test_forward_hooks_fire_in_eval_mode(name):
    network, called = build_network(name).eval(), []
    layer_types = (pk.nn.GraphConv, nn.Linear, nn.Conv3d, nn.BatchNorm1d, nn.BatchNorm3d)
    layers = [module for module in network.modules() if isinstance(module, layer_types)]
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: called.append(module))
    network(*make_inputs(name))
    assert sorted(map(id, called)) == sorted(map(id, layers))


@pytest.mark.parametrize(
    ("name", "fused"), [("HourglassGCN", True), *((name, False) for name in NAMES)]
)
def test_export_with_a_dynamic_batch(name, fused):
    network = build_network(name).eval()
    network = network.fuse_for_inference() if fused else network
    inputs, shapes = make_inputs(name, 3), torch.export.ShapesCollection()
    batch = torch.export.Dim("batch") if "GCN" in name else torch.export.Dim.DYNAMIC

    def mark_batch(leaf):
        # There are two views, so only a batch has size 3.
        if isinstance(leaf, torch.Tensor) and leaf.dim() > 1 and len(leaf) == 3:
            shapes[leaf] = {0: batch}

    tree_map(mark_batch, inputs)
    exported = torch.export.export(network, inputs, dynamic_shapes=shapes).module()
    for batch_size in (1, 2, 40) if "GCN" in name else (2, 5):
        inputs = make_inputs(name, batch_size)
        assert_close(exported(*inputs), network(*inputs), rtol=1e-4, atol=1e-4)
