from .op import unproject

__all__ = ["unproject"]
