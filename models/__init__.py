"""Two networks on the ops, and what trains, runs and scores them."""

from .ctp import CTP
from .hourglass_gcn import HourglassGCN, RayGCN

__all__ = ["CTP", "HourglassGCN", "RayGCN"]
