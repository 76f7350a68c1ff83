"""Images and HTML pages of tracked poses and their cameras."""

from .scene import Scene
from .viewpoint import Viewpoint

__all__ = ["Scene", "Viewpoint"]
