"""Ways to hold the same values in memory. Gaps hold NaN or bad indices, so stray reads show."""

import math

import torch


def _allocate_poisoned(x, shape):
    return x.new_full(shape, math.nan if x.is_floating_point() else 2**30)


def reverse_dimensions(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def channels_last(x):
    """Images and volumes as convolutions return them."""
    memory_format = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    return x if memory_format is None else x.contiguous(memory_format=memory_format)


def to_maps_channels_last(x):
    """(B, V, C, H, W) heatmaps from a channels-last backbone."""
    return x.movedim(2, -1).contiguous().movedim(-1, 2) if x.ndim == 5 else x


def double_strides(x):
    """No unit stride."""
    return _allocate_poisoned(x, (*x.shape, 2))[..., 1].copy_(x)


def crop_from_larger(x):
    """A unit stride, but rows that neither touch nor start at an aligned address."""
    inner = tuple(slice(1, -1) for _ in x.shape)
    return _allocate_poisoned(x, [size + 2 for size in x.shape])[inner].copy_(x)


def misalign(x):
    """Contiguous, but one element past an aligned address."""
    return _allocate_poisoned(x, (x.numel() + 2,))[1:-1].view(x.shape).copy_(x)


LAYOUTS = [
    reverse_dimensions,
    channels_last,
    to_maps_channels_last,
    double_strides,
    crop_from_larger,
    misalign,
]


def stride_past_32_bits(x, dim):
    """A stride that fits in 32 bits, with offsets along `dim` that do not.

    The storage is gigabytes, but a CPU maps only the few pages that are written.
    """
    rest = x.select(dim, 0).contiguous()
    strides = list(rest.stride())
    strides.insert(dim, 2**31 // (x.shape[dim] - 1) + 16)
    return x.new_empty_strided(x.shape, strides).copy_(x)
