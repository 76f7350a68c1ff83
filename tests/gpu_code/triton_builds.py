"""Compiles the Triton kernels exactly as the ops launch them, for a GPU that need not be there."""

import contextlib
import functools
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

import pose_kernels as pk
from bench.ops.graph_conv_cases import make_multi_view_adjacency
from bench.ops.op_case import make_room_scene
from pose_kernels.ops import backends
from pose_kernels.ops.plan_cache import clear_plans

from ..ops.harness import deterministic


class _AbsentGpu:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return f"sm_{self.architecture}"  # keys Triton's caches, apart from any real device

    def get_current_stream(self, device):
        return 0


def compile_launches(step, architecture):
    """The kernels that `step` would launch. It gets CPU tensors, which nothing reads or fills."""
    kernels, run = [], JITFunction.run

    def compile_only(function, *args, grid, warmup, **constants):
        kernels.append(run(function, *args, grid=grid, warmup=True, **constants))

    def find(op, backend, device):
        return backends.import_backend(op, "triton"), ""

    with (
        mock.patch.object(driver, "_active", _AbsentGpu(architecture)),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(backends, "_find_module", find),
    ):
        clear_plans()
        step()
        clear_plans()
    return kernels


def _train(output, *inputs):
    torch.autograd.grad(output, inputs, torch.empty_like(output))


def _make_leaves(dtype, *shapes):
    return [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def _train_graph_conv(graph, dtype, shapes, tf32):
    inputs = dict(zip(shapes, _make_leaves(dtype, *shapes.values()), strict=True))
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    try:
        _train(pk.graph_conv(graph=graph, activation="relu", **inputs), *inputs.values())
    finally:
        torch.set_float32_matmul_precision(before)


def graph_conv(dtype, batch, dense=False, tf32=False, width_in=128):
    adjacency = make_multi_view_adjacency(4)
    graph = pk.CategoryGraph(adjacency + 1 if dense else adjacency)
    shapes = {"x": (batch, 68, width_in), "weight": (7, width_in, 128)}
    _train_graph_conv(graph, dtype, shapes | {"node_weight": (7, 68, 128), "bias": (128,)}, tf32)


def graph_conv_options(dtype, batch, senders, tf32=False, width_in=128):
    """A bias per node, and E. With `senders`, also S and F, on a dense graph."""
    adjacency = make_multi_view_adjacency(1)
    graph = pk.CategoryGraph(adjacency + 1 if senders else adjacency)
    shapes = {"x": (batch, 17, width_in), "weight": (4, width_in, 128), "bias": (17, 128)}
    shapes |= {"edge_weight": graph.shape}
    if senders:
        shapes |= dict.fromkeys(["sender_weight", "node_weight"], (4, 17, 128))
    _train_graph_conv(graph, dtype, shapes, tf32)


def unproject(dtype, reduce, everything=False):
    scene = make_room_scene(5, 2, 64, torch.device("cpu"))
    lens = torch.zeros(5, 8) if everything else scene.distortion
    cameras = pk.Cameras(scene.K, scene.R, scene.t, scene.image_size, lens)
    rotation = torch.eye(3).repeat(2, 1, 1) if everything else None
    grid = pk.VoxelGrid(scene.center, scene.spacing, scene.shape, rotation)
    inputs = _make_leaves(dtype, (1, 5, 17, 152, 200), *[(1, 5, 17)] * everything)
    options = {}
    if everything:
        options = {
            "frame_index": [0, -1],
            "image_to_heatmap": torch.eye(2, 3),
            "view_weights": inputs[1],
            "memory_format": torch.channels_last_3d,
        }
    with deterministic() if everything else contextlib.nullcontext():
        _train(pk.unproject(inputs[0], cameras, grid, reduce=reduce, **options), *inputs)


def unproject_with_options(dtype, points=None, fisheye=False, learns_geometry=False, **options):
    """`points` is their shape. Without it, the grids have a spacing each."""
    scene = make_room_scene(5, 2, 64, torch.device("cpu"))
    lens = torch.zeros(5, 8) if fisheye else scene.distortion
    geometry = [scene.R, scene.center if points is None else torch.zeros(2, *points, 3)]
    R, grid = (x.requires_grad_(learns_geometry) for x in geometry)
    cameras = pk.Cameras(scene.K, R, scene.t, scene.image_size, lens, fisheye=fisheye)
    if points is None:
        grid = pk.VoxelGrid(grid, torch.ones(2, 3), scene.shape)
    inputs = _make_leaves(dtype, (1, 5, 17, 152, 200), *[(1, 5, 17)] * fisheye)
    with deterministic() if fisheye else contextlib.nullcontext():
        weights = inputs[1] if fisheye else None
        volume = pk.unproject(inputs[0], cameras, grid, view_weights=weights, **options)
        _train(volume, *inputs, *geometry * learns_geometry)


# With `fisheye` come weights and deterministic mode: together, the calls that take most registers.
UNPROJECT_OPTIONS = {
    "geometry": {"learns_geometry": True},
    "points": {
        "points": (5000,),
        "fisheye": True,
        "learns_geometry": True,
        "reduce": "variance",
        "padding_mode": "border",
    },
    "nearest": {"mode": "nearest", "padding_mode": "border", "reduce": "none"},
    "zeros": {"points": (64, 64, 64), "padding_mode": "zeros", "reduce": "softmax"},
    "fisheye": {"fisheye": True, "learns_geometry": True, "reduce": "none"},
}


def soft_argmax(dtype, everything=False):
    layout = torch.channels_last_3d if everything else torch.contiguous_format
    logits = torch.empty((1, 17, 64, 64, 64), dtype=dtype, memory_format=layout, requires_grad=True)
    grid = pk.VoxelGrid(torch.zeros(1, 3), 1, (64,) * 3, torch.eye(3)[None] if everything else None)
    result = pk.soft_argmax(logits, grid, return_stats=everything)
    _train(result[0] if everything else result, logits)


def soft_argmax_2d(dtype, everything=False):
    shape = (32, 17, 96, 72) if everything else (32, 17, 64, 64)
    layout = torch.channels_last if everything else torch.contiguous_format
    logits = torch.empty(shape, dtype=dtype, memory_format=layout, requires_grad=True)
    result = pk.soft_argmax_2d(logits, return_stats=everything)
    _train(result[0] if everything else result, logits)


def soft_argmax_per_grid_spacing(dtype):
    (logits,) = _make_leaves(dtype, (2, 17, 64, 64, 64))
    _train(pk.soft_argmax(logits, pk.VoxelGrid(*torch.ones(2, 2, 3), (64,) * 3)), logits)


def render_heatmaps(dtype):
    keypoints = torch.empty(4, 5, 4, 17, 3, dtype=dtype)
    for size, sigma in [((48, 48), 1.3), ((152, 200), 3.0), ((152, 200), torch.ones(4, 5, 4))]:
        pk.render_heatmaps(keypoints, size, sigma)
    inputs = _make_leaves(dtype, keypoints.shape, keypoints.shape[:4])
    _train(pk.render_heatmaps(inputs[0], (152, 200), inputs[1]), *inputs)


def _list_steps():
    """Each kernel in each tile and dtype, with its options both off and on."""
    for name in ("float32", "bfloat16", "float16", "float64", "tf32"):
        dtype, tf32 = getattr(torch, name, torch.float32), name == "tf32"
        step = functools.partial
        yield f"graph_conv-{name}", step(graph_conv, dtype, 256, tf32=tf32)
        yield f"graph_conv-{name}-dense", step(graph_conv, dtype, 256, True, tf32)
        yield f"graph_conv-{name}-small", step(graph_conv, dtype, 1, tf32=tf32, width_in=2)
        options = step(graph_conv_options, dtype, tf32=tf32)
        yield f"graph_conv-{name}-edges", step(options, 256, senders=False)
        yield f"graph_conv-{name}-senders", step(options, 256, senders=True)
        yield f"graph_conv-{name}-senders-small", step(options, 1, senders=True, width_in=2)
        if tf32:
            continue
        yield f"render_heatmaps-{name}", step(render_heatmaps, dtype)
        yield f"soft_argmax-{name}", step(soft_argmax, dtype)
        yield f"soft_argmax-{name}-everything", step(soft_argmax, dtype, True)
        if name != "float16":  # which compiles as bfloat16 does
            everything = name != "float32"
            suffix = "-everything" * everything
            yield f"soft_argmax_2d-{name}{suffix}", step(soft_argmax_2d, dtype, everything)
        if name == "float32":
            yield f"soft_argmax-{name}-spacing", step(soft_argmax_per_grid_spacing, dtype)
        yield f"unproject-{name}", step(unproject, dtype, "mean")
        reduce = {"float32": "softmax", "bfloat16": "max", "float16": "sum"}.get(name, "mean")
        yield f"unproject-{name}-{reduce}-everything", step(unproject, dtype, reduce, True)
        for key, options in UNPROJECT_OPTIONS.items():
            yield f"unproject-{name}-{key}", step(unproject_with_options, dtype, **options)


STEPS = dict(_list_steps())
