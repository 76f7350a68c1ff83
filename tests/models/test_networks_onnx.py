"""Each network exports to ONNX with no special context, and gives the same results there."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from tests.models.small_networks import NAMES, build_network, make_inputs

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


@pytest.mark.parametrize(
    ("name", "fused"), [("HourglassGCN", True), *((name, False) for name in NAMES)]
)
def test_onnxruntime_gives_the_same_results(name, fused):
    # Two modules have every kind of layer, and export faster than six.
    network, inputs = build_network(name, blocks=2).eval(), make_inputs(name)
    network = network.fuse_for_inference() if fused else network
    is_dynamic = name == "HourglassGCN"
    dynamic_shapes = ({0: "batch"},) if is_dynamic else None
    program = torch.onnx.export(network, inputs, dynamic_shapes=dynamic_shapes, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    inputs = make_inputs(name, 5) if is_dynamic else inputs
    arrays = [leaf.contiguous().numpy() for leaf in tree_leaves(inputs) if torch.is_tensor(leaf)]
    feed = dict(zip((entry.name for entry in session.get_inputs()), arrays, strict=True))
    results = [torch.from_numpy(array) for array in session.run(None, feed)]
    assert_close(results, tree_leaves(network(*inputs)), rtol=1e-3, atol=1e-4)
