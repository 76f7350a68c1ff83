"""Drop-in replacements for the functions that Learnable Triangulation's models call on `op`."""

import torch
from torch import Tensor

from .geometry import Cameras
from .geometry.tensor_record import as_geometry_tensor, check_shape
from .ops import unproject
from .ops.checks import check_input, get_accumulator_dtype
from .ops.positions import soft_argmax_at, sum_positions

__all__ = ["integrate_tensor_2d", "integrate_tensor_3d_with_coordinates", "unproject_heatmaps"]


def unproject_heatmaps(
    heatmaps: Tensor,
    proj_matricies: Tensor,
    coord_volumes: Tensor,
    volume_aggregation_method: str = "sum",
    vol_confidences: Tensor | None = None,
) -> Tensor:
    """Aggregate all views at each voxel. A view counts as 0 off its heatmap and behind its camera.

    Args:
        heatmaps: (B, V, C, H, W).
        proj_matricies: (B, V, 3, 4), from the world to heatmap pixels. Depth is the third row.
        coord_volumes: (B, X, Y, Z, 3) voxel positions.
        volume_aggregation_method: "sum", "max", "softmax", or a name that starts with "conf".
        vol_confidences: (B, V, C) weights of the sum, for the "conf" methods.

    Returns:
        (B, C, X, Y, Z), in at least float32.
    """
    check_input("heatmaps", heatmaps, "B", "V", "C", "H", "W")
    batch_size, view_count, _, height, width = heatmaps.shape
    check_shape("proj_matricies", proj_matricies, (batch_size, view_count, 3, 4))
    check_shape("coord_volumes", coord_volumes, (batch_size, *coord_volumes.shape[1:4], 3))
    reduce, weights = volume_aggregation_method, None
    if volume_aggregation_method.startswith("conf"):
        if vol_confidences is None:
            raise ValueError(f"{volume_aggregation_method=} requires vol_confidences")
        reduce, weights = "sum", vol_confidences.reshape(heatmaps.shape[:3])
    elif reduce not in ("sum", "max", "softmax"):
        raise ValueError(f"expected sum, max, softmax or conf, got {volume_aggregation_method=}")

    dtype = get_accumulator_dtype(heatmaps.dtype)
    matrices = proj_matricies.to(dtype)
    # The original divides u by H and v by W, and then samples with align_corners=True. As K, that
    # leaves the matrices undecomposed, so mirrored and affine ones need no case of their own.
    K = as_geometry_tensor(((width - 1) / height, (height - 1) / width, 1), matrices).diag_embed()
    cameras = Cameras(
        K.expand(view_count, 3, 3), matrices[..., :3], matrices[..., 3], (width, height)
    )
    return unproject(
        heatmaps.to(dtype),
        cameras,
        coord_volumes.to(dtype),
        view_weights=weights,
        reduce=reduce,
        padding_mode="zeros",
    )


def integrate_tensor_3d_with_coordinates(
    volumes: Tensor, coord_volumes: Tensor, softmax: bool = True
) -> tuple[Tensor, Tensor]:
    """Weigh the voxel positions by each joint's volume.

    Args:
        volumes: (B, J, X, Y, Z).
        coord_volumes: (B, X, Y, Z, 3) voxel positions.
        softmax: normalise each volume by a softmax; otherwise apply a ReLU, and do not normalise.

    Returns:
        The joints, (B, J, 3), and the weights, (B, J, X, Y, Z).
    """
    check_input("volumes", volumes, "B", "J", "X", "Y", "Z")
    check_shape("coord_volumes", coord_volumes, (len(volumes), *volumes.shape[2:], 3))
    positions, weights = coord_volumes.flatten(1, 3), _compute_weights(volumes, softmax)
    joints = soft_argmax_at(volumes, positions) if softmax else sum_positions(weights, positions)
    return joints, weights.view(volumes.shape)


def integrate_tensor_2d(heatmaps: Tensor, softmax: bool = True) -> tuple[Tensor, Tensor]:
    """Find each heatmap's centre of mass.

    Args:
        heatmaps: (B, J, H, W).
        softmax: the mass is the heatmap's softmax; otherwise its ReLU.

    Returns:
        The centres, (B, J, 2) as x and y in pixels, and the mass, (B, J, H, W).
    """
    check_input("heatmaps", heatmaps, "B", "J", "H", "W")
    mass = _compute_weights(heatmaps, softmax).view(heatmaps.shape)
    marginals = (mass.sum(dim, dtype=get_accumulator_dtype(mass.dtype)) for dim in (2, 3))
    centers = [(m * torch.arange(m.shape[2], device=m.device)).sum(2) / m.sum(2) for m in marginals]
    return torch.stack(centers, dim=2), mass


def _compute_weights(maps: Tensor, softmax: bool) -> Tensor:
    flat = maps.flatten(2)
    return flat.softmax(2) if softmax else flat.relu()
