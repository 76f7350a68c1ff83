"""Time `pose_kernels.voxelpose` against plain PyTorch: `python -m bench.ops.voxelpose_layers`.

The plain layers follow VoxelPose's method, with all frames at once, and are the tests' oracle too.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

import pose_kernels as pk
from bench import measure
from bench.tables import print_table
from pose_kernels.voxelpose import ProjectLayer, SoftArgmaxLayer


def make_cfg(image_size: Sequence[int], heatmap_size: Sequence[int], beta: float = 100.0) -> Any:
    sizes = {"IMAGE_SIZE": np.array(image_size), "HEATMAP_SIZE": np.array(heatmap_size)}
    return SimpleNamespace(NETWORK=SimpleNamespace(**sizes, BETA=beta))


def make_meta(cfg: Any, cameras: pk.Cameras) -> list[dict[str, Any]]:
    """Return VoxelPose's data loader output for (B, V) distorted cameras, in their length unit."""
    cameras, input_size = cameras.to(torch.float64), torch.tensor(cfg.NETWORK.IMAGE_SIZE)
    assert cameras.distortion is not None
    K, size, lens = cameras.K, cameras.image_size, cameras.distortion[..., None]
    padded = (size / input_size).amax(-1, keepdim=True) * input_size
    fields = {"fx": K[..., 0, 0], "fy": K[..., 1, 1], "cx": K[..., 0, 2], "cy": K[..., 1, 2]}
    fields |= {"R": cameras.R, "T": cameras.centers[..., None]}
    fields |= {"k": lens[:, :, [0, 1, 4]], "p": lens[:, :, 2:4]}
    return [
        {
            "center": size[:, view] / 2,
            "scale": padded[:, view].float() / 200,
            "camera": {name: values[:, view] for name, values in fields.items()},
        }
        for view in range(cameras.num_views)
    ]


def project_with_grid_sample(
    cfg: Any, heatmaps: list[Tensor], meta: list, sides: Any, centers: Tensor, shape: Any
) -> tuple[Tensor, Tensor]:
    axes = [torch.linspace(-side / 2, side / 2, n) for side, n in zip(sides, shape, strict=True)]
    is_valid = (centers[:, 3:4] >= 0).all(1)[:, None, None]
    points = (torch.cartesian_prod(*axes) + centers[:, None, :3]) * is_valid
    input_size, heatmap_size = cfg.NETWORK.IMAGE_SIZE, cfg.NETWORK.HEATMAP_SIZE
    grid_scale = 2 * heatmap_size / input_size / (heatmap_size - 1)
    total, count = torch.zeros(()), torch.zeros(())
    for maps, view in zip(heatmaps, meta, strict=True):
        camera = {name: values.float() for name, values in view["camera"].items()}
        k, p = camera["k"].unbind(1), camera["p"].unbind(1)
        x, y, z = (camera["R"] @ (points.mT - camera["T"])).unbind(1)
        x, y = x / z, y / z
        r2 = x * x + y * y
        gain = 1 + r2 * (k[0] + r2 * (k[1] + r2 * k[2])) + 2 * (p[0] * y + p[1] * x)
        u = camera["fx"][:, None] * (x * gain + p[1] * r2) + camera["cx"][:, None]
        v = camera["fy"][:, None] * (y * gain + p[0] * r2) + camera["cy"][:, None]
        width, height = 2 * view["center"].float().T[..., None]
        inside = ((u >= 0) & (v >= 0) & (u < width) & (v < height))[:, None] & is_valid
        crops = np.stack([*map(partial(_fit_crop, input_size), view["center"], view["scale"])])
        to_grid = torch.tensor(crops * grid_scale[:, None]).float()
        grid = torch.stack([u, v, torch.ones_like(u)], -1) @ to_grid.mT - 1
        total = total + inside * grid_sample(maps, grid[:, None], align_corners=True)[:, :, 0]
        count = count + inside
    cubes = (total / (count + 1e-6)).nan_to_num(0).clamp(0, 1)
    return cubes.unflatten(2, list(shape)), points


def _fit_crop(input_size: np.ndarray, center: Tensor, scale: Tensor) -> np.ndarray:
    """Return the (2, 3) affine map from the image to the network's input, fitted to 3 points."""
    side, corners = int(scale[1] > scale[0]), np.array([(0, 0), (0.5, 0), (0, 0.5)])
    source = center.numpy() + 200 * float(scale[side]) * corners
    target = input_size / 2 + input_size[side] * corners
    return cv2.getAffineTransform(source.astype("f4"), target.astype("f4"))


def compute_plain_soft_argmax(cfg: Any, x: Tensor, grids: Tensor) -> Tensor:
    return (cfg.NETWORK.BETA * x.flatten(2)).softmax(-1) @ grids


def _compare_layers(kernel: Callable, plain: Callable, inputs: list[Tensor]) -> Iterator[str]:
    """Yield the table cells for forward, and for forward plus the gradients of `inputs`."""

    def run_step(layer: Callable, backward: bool) -> None:
        with torch.set_grad_enabled(backward):
            result = layer()
        if backward:
            result = result[0] if isinstance(result, tuple) else result
            torch.autograd.grad(result, inputs, result.detach())

    for backward in (False, True):
        layers = {"kernel": kernel, "plain": plain}
        calls = {name: partial(run_step, layer, backward) for name, layer in layers.items()}
        kernel_ms, plain_ms = (1000 * t for t in measure.time_interleaved(calls, 5, 0.1).values())
        yield f"{kernel_ms:.1f} ms against {plain_ms:.1f}: {plain_ms / kernel_ms:.1f}×"


def main() -> None:
    from pose_kernels.models.data.scenes import sample_rigs

    rig = sample_rigs(np.random.default_rng(0), 1, 5)
    cfg = make_cfg((960, 512), (240, 128))
    meta = make_meta(cfg, rig.replace(t=1000 * rig.t, distortion=[-0.28, 0.17, 0, 0, -0.03]))
    heatmaps = [torch.rand(1, 15, 128, 240, requires_grad=True) for _ in meta]
    center = torch.tensor([[0, 0, 900.0]])
    space = (heatmaps, meta, [8000, 8000, 2000], center, [80, 80, 20])
    person = (heatmaps, meta, [2000] * 3, center, [64] * 3)
    volume = torch.rand(1, 15, 64, 64, 64).mul(0.2).requires_grad_()
    _, points = ProjectLayer(cfg)(*person)
    cases: list[Any] = [
        ("80 × 80 × 20", ProjectLayer, project_with_grid_sample, space, heatmaps),
        ("64³", ProjectLayer, project_with_grid_sample, person, heatmaps),
        ("64³", SoftArgmaxLayer, compute_plain_soft_argmax, (volume, points), [volume]),
    ]
    rows = [["Layer", "Forward", "With backward"]]
    for size, layer_type, plain, arguments, inputs in cases:
        layers = partial(layer_type(cfg), *arguments), partial(plain, cfg, *arguments)
        rows.append([f"{layer_type.__name__}, {size}", *_compare_layers(*layers, inputs)])
    print_table("VoxelPose's layers", iter(rows))


if __name__ == "__main__":
    main()
