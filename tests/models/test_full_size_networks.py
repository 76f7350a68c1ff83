import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.models.full_size_networks import EXAMPLES

DEVICES = ["cpu", *([pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available())]


@pytest.mark.parametrize("name", EXAMPLES)
@torch.no_grad()
def test_network_compiles_to_one_graph(name):
    """No graph break means no read of a tensor's value, which on a GPU would be a host sync."""
    module, inputs = EXAMPLES[name](1, "cpu")
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*inputs), module(*inputs))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["CTP", "RayGCN"])
def test_bfloat16_autocast_preserves_poses(name, device):
    module, inputs = EXAMPLES[name](1, device)
    with torch.no_grad():
        exact = tree_leaves(module(*inputs))[0]
    with torch.autocast(device, torch.bfloat16):
        rounded = tree_leaves(module(*inputs))[0]
    rounded.sum().backward()
    assert rounded.dtype == torch.float32
    # People with similar scores may swap slots.
    distances = (rounded.view(-1, 1, 17, 3) - exact.view(-1, 17, 3)).norm(dim=-1).mean(-1)
    assert distances.amin(1).max() < 0.005
    assert all(p.grad.isfinite().all() for p in module.parameters() if p.grad is not None)
