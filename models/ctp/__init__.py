"""Center Point to Pose: people and their joints from voxels (Liu, Wu and He, 2022)."""

from .crops import render_crops
from .images import HRNetHeatmaps, ImageCTP
from .paper import PaperCTP
from .shipped import CTP, Heatmaps
from .whole_images import draw_heatmaps

__all__ = [
    "CTP",
    "HRNetHeatmaps",
    "Heatmaps",
    "ImageCTP",
    "PaperCTP",
    "draw_heatmaps",
    "render_crops",
]
