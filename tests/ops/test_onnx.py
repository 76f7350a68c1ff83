"""torch.onnx.export of each op, with no special context, checked in onnxruntime."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import pose_kernels as pk

from .problems import MINIMAL, Problem

pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")


class Layer(torch.nn.Module):
    def __init__(self, problem):
        super().__init__()
        self.problem = problem

    def forward(self, inputs):
        return self.problem(*inputs)


def make_render_problem(batch=2):
    keypoints = 6 * torch.rand(batch, 2, 2, 3, 3)
    keypoints[0, 0, 0] = torch.nan
    return Problem("render_heatmaps", {"keypoints": keypoints}, {"size": (6, 7), "sigma": 1.3})


PROBLEMS = {
    "graph_conv": lambda: MINIMAL["graph_conv"](density=0.9),
    "graph_conv-options": lambda: MINIMAL["graph_conv"](
        density=0.9, optional=("node_bias", "edge_weight", "sender_weight")
    ),
    "soft_argmax": MINIMAL["soft_argmax"],
    "soft_argmax_2d": MINIMAL["soft_argmax_2d"],
    "render_heatmaps": make_render_problem,
    "render_heatmaps-joint-sigmas": lambda: MINIMAL["render_heatmaps"](joints=3, sigma_shape=(3,)),
    "unproject": lambda: MINIMAL["unproject"](lens=5, frame_index=torch.tensor([1, -1])),
    "unproject-max": lambda: MINIMAL["unproject"](reduce="max", weights=None),
    "unproject-softmax": lambda: MINIMAL["unproject"](
        reduce="softmax", weights="channel", memory_format=torch.channels_last_3d
    ),
}


@pytest.mark.filterwarnings("error::pose_kernels.ReferenceFallbackWarning")
@pytest.mark.parametrize("name", PROBLEMS)
def test_an_exported_op_runs_in_onnxruntime(name):
    problem = PROBLEMS[name]()
    layer, inputs = Layer(problem).eval(), list(problem.inputs.values())
    layer(inputs)  # a planned call must not be reused during export
    program = torch.onnx.export(layer, (inputs,), verbose=False)
    inputs = [x * (0.5 + torch.rand_like(x)) for x in inputs]
    assert_close(tree_leaves(program(inputs)), list(layer(inputs)), rtol=1e-4, atol=1e-4)


def test_graph_conv_exports_with_a_dynamic_batch():
    layer = pk.nn.GraphConv(PROBLEMS["graph_conv"]()["graph"], 4, 5).eval()
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.onnx.export(
        layer, (torch.randn(2, 3, 4),), dynamic_shapes=shapes, verbose=False
    )
    x = torch.randn(7, 3, 4)
    assert_close(program(x)[0], layer(x))
