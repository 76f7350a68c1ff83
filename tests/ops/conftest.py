import importlib
import os

import numpy as np
import pytest
import torch

import pose_kernels as pk


@pytest.fixture
def target(request, monkeypatch):
    """Force a target's back end and instruction set for the whole test."""
    target = request.param
    if target.instruction_set:
        extension = importlib.import_module("pose_kernels._cpu")
        before = extension.instruction_set()
        request.addfinalizer(lambda: extension.set_instruction_set(before))
        extension.set_instruction_set(target.instruction_set)
    if target.backend == "triton" and target.emulated:
        _speed_up_the_interpreter(monkeypatch)
    with pk.use_backend(target.backend):
        yield target
    if target.on_gpu:
        _exit_worker_after_gpu_fault()


def _speed_up_the_interpreter(monkeypatch):
    """It patches all of triton.language at every call of a helper; once a launch will do."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_and_repatch(*args, **kwargs):
        patched.clear()
        with np.errstate(all="ignore"):  # as on a GPU, lanes that are masked out may overflow
            return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_and_repatch)


def _exit_worker_after_gpu_fault():
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        # A fault would fail every later test of this process. xdist starts another.
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        raise
    torch.cuda.empty_cache()  # parallel workers share the card
