import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pose_kernels.nn.convolutions import Conv2d, Conv3d


@pytest.mark.parametrize("batch", [0, 1, 2])
@pytest.mark.parametrize(
    ("fast", "plain", "dims"), [(Conv2d, nn.Conv2d, 2), (Conv3d, nn.Conv3d, 3)]
)
def test_values_and_gradients_match_torch(fast, plain, dims, batch):
    layers = [layer_class(3, 5, 3, stride=2, padding=1) for layer_class in (fast, plain)]
    layers[0].load_state_dict(layers[1].state_dict())
    features = torch.randn(batch, 3, *(6, 7, 5)[:dims], requires_grad=True)
    results = []
    for layer in layers:
        output = layer(features)
        inputs = (features, *layer.parameters())
        results.append((output, *torch.autograd.grad(output.square().sum(), inputs)))
    assert_close(*results, rtol=1e-4, atol=1e-4)
