"""render_heatmaps in Triton: tiles and launches. The kernels are in triton_kernels.py."""

from typing import Any

from torch import Tensor

from ..kernel import Kernel, require_contiguous
from ..triton_launch import ALL_REGISTERS, Launcher, ceil_div, clamp_block_size, record_launches
from . import triton_kernels as kernels
from .op import BackwardInputs, Inputs

# Rows and columns. One backward tile covers the box of a sigma of 2.
_FORWARD_TILE, _BACKWARD_TILE = (32, 64), (32, 32)
_CONTIGUOUS_FIELDS = ("keypoints", "sigmas")


def plan_forward(inputs: Inputs) -> Kernel:
    return require_contiguous(record_launches(_launch_forward), inputs, _CONTIGUOUS_FIELDS)


def plan_backward(call: BackwardInputs) -> Kernel:
    return require_contiguous(record_launches(_launch_backward), call, _CONTIGUOUS_FIELDS)


def _get_shared_keywords(inputs: Inputs) -> dict[str, Any]:
    """Those that both kernels take."""
    keypoints, sigmas = inputs.keypoints, inputs.sigmas
    return {
        "keypoints": keypoints,
        "sigmas": sigmas,
        "sigma": inputs.sigma,
        "people": keypoints.shape[2],
        "joints": keypoints.shape[3],
        "height": inputs.size[0],
        "width": inputs.size[1],
        "JOINT_SIGMAS": sigmas is not None and sigmas.ndim == 4,
        "num_warps": 8 if keypoints.itemsize == 8 else 4,
    }


def _launch_forward(launcher: Launcher, inputs: Inputs, heatmaps: Tensor) -> None:
    frames, views, joints, height, width = heatmaps.shape
    rows, columns = map(clamp_block_size, _FORWARD_TILE, (height, width))
    keywords = _get_shared_keywords(inputs)
    launcher.launch(
        kernels.render_heatmaps_kernel,
        frames * views * joints * ceil_div(height, rows) * ceil_div(width, columns),
        heatmaps=heatmaps,
        **keywords,
        ROWS=rows,
        COLUMNS=columns,
        maxnreg=ALL_REGISTERS if keywords["JOINT_SIGMAS"] else None,  # only that variant spills
    )


def _launch_backward(
    launcher: Launcher, call: BackwardInputs, grad_keypoints: Tensor, grad_sigmas: Tensor
) -> None:
    frame_stride, view_stride, joint_stride, row_stride, column_stride = call.grad.stride()
    rows, columns = _BACKWARD_TILE
    launcher.launch(
        kernels.render_heatmaps_backward_kernel,
        grad_sigmas.numel(),
        grad=call.grad,
        grad_keypoints=grad_keypoints,
        grad_sigmas=grad_sigmas,
        **_get_shared_keywords(call.inputs),
        views=call.grad.shape[1],
        frame_stride=frame_stride,
        view_stride=view_stride,
        joint_stride=joint_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        ROWS=rows,
        COLUMNS=columns,
        maxnreg=ALL_REGISTERS,
    )
