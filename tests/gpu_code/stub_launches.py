"""Observes launches at the stub driver. These functions run in a process of their own."""

import contextlib
import ctypes
import importlib
import os
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves

import pose_kernels as pk
from bench.ops import stub_gpu
from pose_kernels.ops import triton_launch
from pose_kernels.ops.plan_cache import clear_plans

from .triton_builds import STEPS

_driver = None


class _Config(ctypes.Structure):
    _fields_ = (
        ("dimensions", ctypes.c_uint * 6),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(ctypes.c_int * 18)),
        ("attribute_count", ctypes.c_uint),
    )


class Launch(NamedTuple):
    function: int
    dimensions: list
    shared_bytes: int
    stream: int | None
    attributes: list  # (id, value)
    device: int
    parameters: list


def install(directory):
    global _driver
    os.environ["POSE_KERNELS_CUDA_ON_HOST"] = "0"
    warnings.filterwarnings("error", ".*FP_FUSION")
    _driver = stub_gpu.install(directory)


def _get_variable(name):
    return ctypes.c_int.in_dll(_driver, name)


def _get_current_device():
    """-1 without a context."""
    device = ctypes.c_int()
    _driver.cuCtxGetDevice(ctypes.byref(device))
    return device.value


@contextlib.contextmanager
def _record_launches(read_parameters=lambda function, pointers: []):
    launches = []

    @ctypes.CFUNCTYPE(
        None, ctypes.POINTER(_Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
    )
    def on_launch(pointer, function, pointers):
        config = pointer.contents
        attributes = [(a[0], a[2]) for a in config.attributes[: config.attribute_count]]
        launches.append(
            Launch(
                *(function, list(config.dimensions), config.shared_bytes, config.stream),
                *(attributes, _get_current_device(), read_parameters(function, pointers)),
            )
        )

    hook = ctypes.c_void_p.in_dll(_driver, "stub_on_launch")
    hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
    try:
        yield launches
    finally:
        hook.value = None


class _ParameterReader:
    """Reads as many bytes as each kernel's PTX declares, and names the addresses among them."""

    def __init__(self):
        self.kernels, self.launcher_calls = [], 0
        self.arguments, self.scratch = [], []

    @contextlib.contextmanager
    def patch(self):
        run, allocate_scratch = triton.JITFunction.run, triton_launch.allocate_scratch

        def spy_on_run(function, **keywords):
            self.kernels.append(run(function, **keywords | {"warmup": True}))
            self.launcher_calls += 1
            return run(function, **keywords)

        def record_with_spy(function):
            kernel = triton_launch.record_launches(function)

            def run_kernel(*arguments):
                self.arguments = [
                    (x.data_ptr(), x.nbytes) for x in tree_leaves(arguments) if torch.is_tensor(x)
                ]
                self.scratch = []
                kernel(*arguments)

            return run_kernel

        def spy_on_scratch(*arguments):
            self.scratch.append(allocate_scratch(*arguments))
            return self.scratch[-1]

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(triton.JITFunction, "run", spy_on_run))
            stack.enter_context(
                mock.patch.object(triton_launch, "allocate_scratch", spy_on_scratch)
            )
            for op in ("graph_conv", "unproject", "soft_argmax", "render_heatmaps"):
                module = importlib.import_module(f"pose_kernels.ops.{op}.triton")
                stack.enter_context(mock.patch.object(module, "record_launches", record_with_spy))
            clear_plans()
            yield

    def __call__(self, function, pointers):
        ptx = next(k.asm["ptx"] for k in self.kernels if k.function == function)
        declaration = ptx[ptx.index(".entry") :].partition(")")[0]
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declaration)]
        values = [ctypes.string_at(pointers[i], size) for i, size in enumerate(sizes)]
        return [self._name_address(int.from_bytes(value, "little")) for value in values]

    def _name_address(self, value):
        for index, (address, byte_count) in enumerate(self.arguments):
            if 0 <= value - address < byte_count:
                return f"argument {index} + {value - address}"
        start = 0
        for buffer in self.scratch:
            if 0 <= value - buffer.data_ptr() < buffer.nbytes:
                return f"scratch + {start + value - buffer.data_ptr()}"
            start += -(-buffer.nbytes // 256) * 256
        return value


def record_direct_and_replayed(name):
    """A step's launches through Triton's launcher, and replayed on new tensors and a new stream.

    Also returns how often the replay called Triton's launcher.
    """
    reader, triton_driver = _ParameterReader(), triton.runtime.driver.active
    with pk.use_backend("triton"), reader.patch():
        triton_driver.stream = 1
        STEPS[name]()
        triton_driver.stream, reader.launcher_calls = 2, 0
        with _record_launches(reader) as replayed:
            STEPS[name]()
        launcher_calls = reader.launcher_calls
        clear_plans()
        with _record_launches(reader) as direct:
            STEPS[name]()
    return direct, replayed, launcher_calls


def record_after_aliased_call():
    """Parameters of a replay whose recorded call passed one tensor twice; then Triton's."""
    graph, reader = pk.CategoryGraph(torch.eye(16)[None]), _ParameterReader()
    x, weight = torch.empty(2, 1, 16, 16)
    with pk.use_backend("triton"), reader.patch():
        pk.graph_conv(x, graph, x)
        with _record_launches(reader) as launches:
            pk.graph_conv(x, graph, weight)
            clear_plans()
            pk.graph_conv(x, graph, weight)
    return [launch.parameters for launch in launches]


def _launch_on_device(backend, device):
    logits = torch.empty(1, 1, 4, 4, 4)
    if backend == "triton":
        with pk.use_backend("triton"):
            return pk.soft_argmax(logits)
    from pose_kernels import _cuda_stub

    keypoints = logits[..., :3]
    _cuda_stub.render_heatmaps(device, int, None, keypoints, None, 1.0, torch.empty(1, 1, 4, 2, 2))
    return None


def record_devices(backend, device, current_device):
    """Launch for `device` from new threads, where `current_device` is current (-1: no context).

    Returns the devices that kernels ran on, those current afterwards, and the contexts created.
    """

    def launch_from_thread(_):
        _driver.cuCtxSetCurrent(current_device + 1)
        _launch_on_device(backend, device)
        return _get_current_device()

    clear_plans()
    with mock.patch.object(triton.runtime.driver.active, "device", device):
        _launch_on_device(backend, device)
    _get_variable("stub_retained_devices").value = 0
    with _record_launches() as launches, ThreadPoolExecutor(4) as pool:
        afterwards = set(pool.map(launch_from_thread, range(16)))
    retained = _get_variable("stub_retained_devices").value
    return {x.device for x in launches}, afterwards, {i for i in range(8) if retained >> i & 1}


def record_cuda_attributes(device, ptx_version):
    _get_variable("stub_ptx_version").value = ptx_version
    with _record_launches() as launches:
        _launch_on_device("cuda", device)
    return [launch.attributes for launch in launches]
