"""Fused PyTorch kernels for multi-view 3D human pose."""

from . import nn
from .geometry import (
    Cameras,
    CategoryGraph,
    Skeleton,
    VoxelGrid,
    letterbox_mapping,
    resize_mapping,
    stride_mapping,
    triangulate,
)
from .ops import (
    ReferenceFallbackWarning,
    SoftArgmaxStats,
    backend_report,
    count_views,
    graph_conv,
    render_heatmaps,
    soft_argmax,
    soft_argmax_2d,
    unproject,
    use_backend,
)

__version__ = "0.2.0"

__all__ = [
    "Cameras",
    "CategoryGraph",
    "ReferenceFallbackWarning",
    "Skeleton",
    "SoftArgmaxStats",
    "VoxelGrid",
    "backend_report",
    "count_views",
    "graph_conv",
    "letterbox_mapping",
    "nn",
    "render_heatmaps",
    "resize_mapping",
    "soft_argmax",
    "soft_argmax_2d",
    "stride_mapping",
    "triangulate",
    "unproject",
    "use_backend",
]
