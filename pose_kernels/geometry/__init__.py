"""Cameras, grids, graphs and skeletons: the data types that the ops take."""

from .cameras import Cameras
from .category_graph import CategoryGraph
from .collation import register_collate_functions
from .heatmap_mapping import letterbox_mapping, resize_mapping, stride_mapping
from .skeleton import Skeleton
from .triangulation import triangulate
from .voxel_grid import VoxelGrid

register_collate_functions()

__all__ = [
    "Cameras",
    "CategoryGraph",
    "Skeleton",
    "VoxelGrid",
    "letterbox_mapping",
    "resize_mapping",
    "stride_mapping",
    "triangulate",
]
