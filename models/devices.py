"""Validation of the device that runs the networks."""

import torch

from pose_kernels.io import InputError


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device, or raise `InputError` unless it is the CPU or an available CUDA GPU."""
    message = f"device must be cpu, cuda or cuda:INDEX, got {str(name)!r}"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(message) from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(message)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"device {device} is not available: torch finds {count} CUDA device(s)")
    return device
