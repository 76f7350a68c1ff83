"""The ops, one directory each: `op` has the public function, and the rest are back ends."""

from .availability import backend_report
from .backends import ReferenceFallbackWarning, use_backend
from .graph_conv import graph_conv
from .render_heatmaps import render_heatmaps
from .soft_argmax import SoftArgmaxStats, soft_argmax, soft_argmax_2d
from .unproject import unproject
from .view_count import count_views

__all__ = [
    "ReferenceFallbackWarning",
    "SoftArgmaxStats",
    "backend_report",
    "count_views",
    "graph_conv",
    "render_heatmaps",
    "soft_argmax",
    "soft_argmax_2d",
    "unproject",
    "use_backend",
]
