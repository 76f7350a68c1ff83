"""The ops as modules. The other files in this package are layers tuned for a back end."""

from .constants import ModuleWithConstants
from .op_modules import GraphConv, SoftArgmax, SoftArgmax2d, Unproject

__all__ = ["GraphConv", "ModuleWithConstants", "SoftArgmax", "SoftArgmax2d", "Unproject"]
