"""Graph networks over a multi-view skeleton (Chen, Wu and Leng, 2024)."""

from .paper import HourglassGCN
from .ray_gcn import RayGCN
from .rig_lifter import RigLifter

__all__ = ["HourglassGCN", "RayGCN", "RigLifter"]
