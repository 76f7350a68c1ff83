from .op import SoftArgmaxStats, soft_argmax, soft_argmax_2d

__all__ = ["SoftArgmaxStats", "soft_argmax", "soft_argmax_2d"]
