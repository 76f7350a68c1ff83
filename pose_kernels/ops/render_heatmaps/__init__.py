from .op import render_heatmaps

__all__ = ["render_heatmaps"]
