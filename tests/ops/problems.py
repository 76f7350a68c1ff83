"""Random calls of each op. The default sizes are odd, unequal, and small enough to interpret."""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

import pose_kernels as pk
from bench.ops.graph_conv_cases import GraphConvCase, make_multi_view_adjacency
from bench.ops.op_case import make_room_scene
from bench.ops.soft_argmax_cases import SoftArgmaxCase
from bench.ops.unproject_cases import UnprojectCase
from pose_kernels.geometry.distortion import compute_fold_radius_squared
from tests.random_cameras import make_random_cameras, make_random_rotations

EDGE_PIXELS = 1e-3


@dataclass(frozen=True)
class Problem:
    """An op's arguments by name: `inputs` are differentiable, and the first is the batch."""

    op: str
    inputs: dict[str, torch.Tensor]
    constants: dict[str, Any]

    def __call__(self, *inputs):
        """The op's outputs as a flat tuple, on its own inputs or on others."""
        named = dict(zip(self.inputs, inputs, strict=True)) if inputs else self.inputs
        arguments = dict(self.constants)
        for name, x in named.items():
            argument, _, field = name.partition(".")
            if field:
                arguments[argument] = copy.copy(arguments[argument])
                setattr(arguments[argument], field, x)
            else:
                arguments[name] = x
        return tuple(tree_leaves(getattr(pk, self.op)(**arguments)))

    def __getitem__(self, name):
        return (self.inputs | self.constants).get(name)

    @property
    def batch_name(self):
        return next(iter(self.inputs))

    @property
    def batch(self):
        return self.inputs[self.batch_name]

    def leaves(self):
        """Its inputs, as new leaves of autograd that share their memory."""
        return [x.detach().requires_grad_() for x in self.inputs.values()]

    def given(self, **arguments):
        """The same call with some arguments changed or added."""
        inputs = {name: arguments.pop(name, x) for name, x in self.inputs.items()}
        return replace(self, inputs=inputs, constants=self.constants | arguments)

    def with_geometry_inputs(self):
        """The same call with all floating-point geometry among the inputs, as "cameras.K"."""
        tensors = {}
        for name, value in self.constants.items():
            if isinstance(value, pk.Cameras | pk.VoxelGrid):
                tensors |= {f"{name}.{field}": x for field, x in vars(value).items()}
            else:
                tensors[name] = value
        if self["image_to_heatmap"] is not None:
            del tensors["cameras.image_size"]  # then it decides visibility alone
        geometry = {
            name: x.contiguous()
            for name, x in tensors.items()
            if torch.is_tensor(x) and x.is_floating_point()
        }
        return replace(self, inputs=self.inputs | geometry)

    def is_geometry(self, input_name):
        return input_name.partition(".")[0] in self.constants

    def map(self, inputs=lambda x: x, constants=lambda x: x):
        """The same call with a function applied to each tensor."""
        return Problem(
            self.op,
            {name: inputs(x) for name, x in self.inputs.items()},
            tree_map_only(torch.Tensor, constants, self.constants),
        )

    def to(self, device, dtype=torch.float32):
        geometry = torch.promote_types(dtype, torch.float32)
        inputs = {
            name: x.to(device, geometry if self.is_geometry(name) else dtype)
            for name, x in self.inputs.items()
        }
        moved = self.map(
            constants=lambda x: x.to(device, geometry if x.is_floating_point() else x.dtype)
        )
        return replace(moved, inputs=inputs)


def make_graph_conv_problem(
    batch=5,
    nodes=6,
    categories=3,
    widths=(19, 21),
    density=0.25,
    activation="relu",
    optional=("node_weight", "bias"),
):
    shape = categories, nodes, nodes
    adjacency = torch.randn(shape) * (torch.rand(shape) < density)
    inputs = {
        "x": torch.randn(batch, nodes, widths[0]),
        "weight": torch.randn(categories, *widths) / math.sqrt(widths[0]),
    }
    extras = {
        "node_weight": torch.randn(categories, nodes, widths[1]),
        "bias": torch.randn(widths[1]),
    }
    inputs |= {name: extras[name] for name in optional if name in extras}
    if "node_bias" in optional:
        inputs["bias"] = torch.randn(nodes, widths[1])
    if "edge_weight" in optional:
        inputs["edge_weight"] = torch.randn(shape).where(adjacency != 0, math.nan)
    if "sender_weight" in optional:
        inputs["sender_weight"] = torch.randn(categories, nodes, widths[1])
    constants = {"graph": pk.CategoryGraph(adjacency), "activation": activation}
    return Problem("graph_conv", inputs, constants)


# Arguments of `make_graph_conv_problem`, for property-based tests.
GRAPH_CONV_STRATEGIES = {
    "batch": st.integers(1, 40),
    "nodes": st.integers(1, 7),
    "categories": st.integers(1, 4),
    "widths": st.tuples(st.integers(1, 70), st.integers(1, 70)),
    "density": st.sampled_from([0.3, 0.1, 0.9]),
    "activation": st.sampled_from([None, "relu"]),
}


def make_random_grid(count, shape, rotated=True, extent=2.2):
    spacing = extent / torch.tensor(shape) * torch.tensor([1.0, 0.9, 0.8])
    rotation = make_random_rotations(count) if rotated else None
    return pk.VoxelGrid(0.2 * torch.randn(count, 3), spacing, shape, rotation)


def make_crop_mappings(*leading):
    """Slightly turned crops of a 64 × 48 image, which its 13 × 9 heatmap does not cover."""
    return torch.tensor([[0.3, 0, -3], [0, 0.3, -2.5]]) + 0.02 * torch.randn(*leading, 2, 3)


def make_unproject_problem(
    batch=2,
    views=3,
    channels=5,
    size=(9, 13),
    shape=(3, 6, 7),
    weights="view",
    grids=None,
    lens=0,
    **constants,
):
    """The grids stick out of the images, so that voxels are seen by any number of views.

    Cameras have `lens` distortion coefficients: none by default, since finding their fold is most
    of what Triton's interpreter would do.
    """
    inputs = {"heatmaps": torch.randn(batch, views, channels, *size)}
    if weights is not None:
        per_channel = {"view": (), "channel": (channels,)}[weights]
        inputs["view_weights"] = torch.rand(batch, views, *per_channel) + 0.25
    grid = make_random_grid(batch if grids is None else grids, shape)
    cameras = make_random_cameras(views, coefficient_count=lens)
    return Problem("unproject", inputs, {"cameras": cameras, "grid": grid} | constants)


def make_soft_argmax_problem(batch=2, channels=3, shape=(5, 4, 7), **constants):
    defaults = {"grid": make_random_grid(batch, shape), "beta": 1.5, "return_stats": True}
    logits = 2 * torch.randn(batch, channels, *shape)
    return Problem("soft_argmax", {"logits": logits}, defaults | constants)


def make_soft_argmax_2d_problem(batch=2, channels=3, size=(5, 7), **constants):
    logits = 2 * torch.randn(batch, channels, *size)
    return Problem(
        "soft_argmax_2d", {"logits": logits}, {"beta": 1.5, "return_stats": True} | constants
    )


def make_render_heatmaps_problem(
    batch=2, views=1, people=2, joints=2, size=(9, 13), sigma_shape=None, min_sigma=0.5
):
    """Keypoints lie over the heatmap and a pixel beyond it. Sigmas are per keypoint by default."""
    shape = batch, views, people, joints
    extent, origin = torch.tensor([size[1] + 1, size[0] + 1, 1]), torch.tensor([-1, -1, 0.2])
    inputs = {
        "keypoints": origin + extent * torch.rand(*shape, 3),
        "sigma": min_sigma * (1 + 2 * torch.rand(shape if sigma_shape is None else sigma_shape)),
    }
    return Problem("render_heatmaps", inputs, {"size": size})


SMALL = {
    "graph_conv": make_graph_conv_problem,
    "unproject": make_unproject_problem,
    "soft_argmax": make_soft_argmax_problem,
    "soft_argmax_2d": make_soft_argmax_2d_problem,
    "render_heatmaps": partial(make_render_heatmaps_problem, views=2, joints=1),
}
# Enough work for several threads and tiles, with a remainder in every dimension.
LARGE = {
    "graph_conv": lambda: make_graph_conv_problem(
        batch=301, nodes=23, categories=4, widths=(133, 150)
    ),
    "unproject": lambda: make_unproject_problem(2, 4, 17, (37, 50), (33, 21, 35), lens=5),
    "soft_argmax": lambda: make_soft_argmax_problem(batch=1, channels=17, shape=(37, 41, 67)),
    "soft_argmax_2d": lambda: make_soft_argmax_2d_problem(2, 17, (131, 75)),
    "render_heatmaps": lambda: make_render_heatmaps_problem(2, 2, 3, 5, (67, 131), min_sigma=1.5),
}
# For tests of the Python around the kernels, which make many calls: a program or two a batch.
MINIMAL = {
    "graph_conv": partial(make_graph_conv_problem, nodes=3, categories=2, density=0.5),
    "unproject": partial(make_unproject_problem, views=2, channels=3, shape=(2, 4, 7)),
    "soft_argmax": partial(make_soft_argmax_problem, channels=2),
    "soft_argmax_2d": partial(make_soft_argmax_2d_problem, channels=2),
    "render_heatmaps": partial(make_render_heatmaps_problem, joints=1),
}
# The least that gradcheck can perturb one element at a time.
TINY = {
    "graph_conv": lambda: make_graph_conv_problem(2, 3, 2, (2, 3), density=0.6),
    "unproject": lambda: make_unproject_problem(1, 2, 2, (3, 4), (2, 3, 2), lens=4),
    "soft_argmax": lambda: make_soft_argmax_problem(1, 2, (2, 3, 2)),
    "soft_argmax_2d": lambda: make_soft_argmax_2d_problem(1, 2, (2, 3)),
    "render_heatmaps": lambda: make_render_heatmaps_problem(1, 1, 2, 1, (3, 4)),
}


def get_points(problem):
    """(P, ..., 3) the positions that an unproject problem samples."""
    grid = problem["grid"]
    return grid if torch.is_tensor(grid) else grid.points()


def get_frame_indices(problem):
    """(P,) the frame that each grid of an unproject problem reads."""
    if problem["frame_index"] is not None:
        return problem["frame_index"].long()
    grids = torch.arange(len(get_points(problem)), device=problem.batch.device)
    return grids * (len(problem.batch) > 1)


def compute_stable_mask(problem, dtype):
    """Where a float64 problem's first output is clear of any jump in its value or slope."""
    if problem.op == "unproject":
        stable_mask = _mask_visibility_edges(problem)
        return stable_mask & _mask_near_ties(problem) if problem["reduce"] == "max" else stable_mask
    if problem.op == "render_heatmaps":
        return _mask_equal_gaussians(problem)
    if problem["activation"] == "relu":
        (before,) = problem.given(activation=None)()
        return ~(before.abs() < (0.05 if dtype.itemsize == 2 else 1e-4)) | (before == 0)
    return torch.tensor(True, device=problem.batch.device)


def _mask_visibility_edges(problem):
    heatmaps, cameras, points = problem.batch, problem["cameras"], get_points(problem)
    frames, views, _, height, width = heatmaps.shape
    frame = get_frame_indices(problem).clamp(0, frames - 1)
    if cameras.K.ndim == 4:
        cameras = tree_map_only(
            torch.Tensor, lambda x: x.expand(frames, *x.shape[1:])[frame], cameras
        )
    mapping = problem["image_to_heatmap"]
    if mapping is None:
        mapping = pk.stride_mapping(cameras.image_size, (height, width))
    else:
        mapping = mapping.expand(frames, views, 2, 3)[frame]
    in_camera = cameras.to_camera(points[:, None].flatten(1, -2))
    pixels = cameras.to_pixels(in_camera)
    mapped = pixels @ mapping[..., :2].mT + mapping[..., None, :, 2]
    far_corners = cameras.image_size[..., None, :], mapped.new_tensor([width, height])
    gaps = [pixels, pixels - far_corners[0], mapped + 1, mapped - far_corners[1]]
    if problem["mode"] == "nearest":
        gaps.append(mapped % 1 - 0.5)
    elif any(map(problem.is_geometry, problem.inputs)):
        gaps.append(mapped - mapped.round())  # the slope of a bilinear read jumps there
    if problem["padding_mode"] is not None:
        gaps.append(in_camera[..., 2:])
    if cameras.distortion is not None:
        radius = (in_camera[..., :2] / in_camera[..., 2:]).norm(dim=-1, keepdim=True)
        fold = compute_fold_radius_squared(cameras.distortion, cameras.fisheye).sqrt()
        gaps.append((radius - fold[..., None, None]) * cameras.K[..., :1, :1])
    near = (torch.cat(gaps, dim=-1).abs() < EDGE_PIXELS).any(-1).any(1)
    return ~near.view(len(frame), *[1] * (1 + (problem["reduce"] == "none")), *points.shape[1:-1])


def _mask_near_ties(problem):
    """No two views nearly agree: rounding would decide which of them gets the gradient."""
    frames, views = problem.batch.shape[:2]
    only = torch.eye(views, dtype=torch.float64, device=problem.batch.device)
    samples = [problem.given(reduce="sum", view_weights=w.expand(frames, -1))()[0] for w in only]
    gaps = torch.stack(samples).sort(0).values.diff(dim=0)
    return ~((gaps > 0) & (gaps < 1e-4)).any(0)


def _mask_equal_gaussians(problem):
    """No two people nearly agree: rounding would decide which of them gets the gradient."""
    keypoints = problem.batch
    only = torch.eye(keypoints.shape[2], dtype=torch.bool, device=keypoints.device)[..., None, None]
    gaussians = [problem.given(keypoints=keypoints.where(mask, 0))()[0] for mask in only]
    values = torch.stack(gaussians).sort(0, descending=True).values
    return ~((values[1:2] > 0.9999 * values[0]) & (values[1:2] > 0)).any(0)


def make_headline_problem(op):
    if op == "soft_argmax_2d":
        return make_soft_argmax_2d_problem(32, 17, (64, 64), return_stats=False)
    if op == "render_heatmaps":
        return make_render_heatmaps_problem(1, 5, 4, 17, (48, 48), min_sigma=1.0)
    cpu, scene = torch.device("cpu"), make_room_scene(5, 1, 64, torch.device("cpu"))
    grid = pk.VoxelGrid(scene.center, scene.spacing, scene.shape)
    cameras = pk.Cameras(scene.K, scene.R, scene.t, scene.image_size, scene.distortion)
    graph = pk.CategoryGraph(make_multi_view_adjacency(4))
    case, names, constants = {
        "graph_conv": (
            GraphConvCase(256),
            ["x", "weight", "node_weight", "bias"],
            {"graph": graph, "activation": "relu"},
        ),
        "unproject": (UnprojectCase(1), ["heatmaps"], {"cameras": cameras, "grid": grid}),
        "soft_argmax": (SoftArgmaxCase(1), ["logits"], {"grid": grid}),
    }[op]
    return Problem(
        op, dict(zip(names, case.make_inputs(cpu, torch.float32), strict=True)), constants
    )
