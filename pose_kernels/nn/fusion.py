"""Inference copies of modules, with each batch norm folded into the weights before it."""

import copy
from typing import cast

import torch
from torch import Tensor, nn


def fuse_for_inference[Module: nn.Module](module: Module) -> Module:
    """Return a frozen copy of `module` that computes what it computes in evaluation mode."""
    with torch.no_grad():
        fused = _fuse_recursively(copy.deepcopy(module).eval())
    return cast(Module, fused.requires_grad_(False).eval())


def _fuse_recursively(module: nn.Module) -> nn.Module:
    """Replace each module that defines `make_fused()` by its result. That may modify the module."""
    if make_fused := getattr(module, "make_fused", None):
        module = make_fused()
    for name, child in module.named_children():
        module.add_module(name, _fuse_recursively(child))
    return module


def compute_scale_and_shift(norm: nn.Module) -> tuple[Tensor, Tensor]:
    """Return the per-channel affine map that a batch norm applies in evaluation mode."""
    assert isinstance(norm, nn.BatchNorm1d | nn.SyncBatchNorm)
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale
