"""What reaches the CUDA driver: replayed Triton launches, devices and launch attributes."""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest

from . import stub_launches

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="needs TRITON_INTERPRET=0, as in `make test`"
)
needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
PROGRAMMATIC_LAUNCH = (6, 1)


@pytest.fixture(scope="module")
def run_with_stub_driver(tmp_path_factory):
    context, directory = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("driver")
    with ProcessPoolExecutor(1, context, stub_launches.install, (directory,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.mark.parametrize(
    "step",
    [
        "graph_conv-float32",
        "graph_conv-bfloat16-small",
        "graph_conv-bfloat16-senders",
        "render_heatmaps-float32",
        "soft_argmax-float32-everything",
        pytest.param("soft_argmax-float32-spacing", marks=pytest.mark.exhaustive),
        "unproject-float32",
        "unproject-float32-points",
        "unproject-float16-sum-everything",
    ],
)
def test_a_replay_equals_tritons_own_launches(run_with_stub_driver, step):
    direct, replayed, launcher_calls = run_with_stub_driver(
        stub_launches.record_direct_and_replayed, step
    )
    assert launcher_calls == 0
    assert len(direct) >= 3
    assert replayed == direct
    assert {launch.stream for launch in replayed} == {2}
    assert all(any(isinstance(value, str) for value in x.parameters) for x in replayed)


def test_a_triton_replay_is_not_misled_by_aliased_arguments(run_with_stub_driver):
    replayed, direct = run_with_stub_driver(stub_launches.record_after_aliased_call)
    assert replayed == direct


@pytest.mark.parametrize("current_device", [-1, 1, 2])
@pytest.mark.parametrize("backend", ["triton", pytest.param("cuda", marks=needs_nvcc)])
def test_a_launch_uses_its_own_device_and_restores_the_current_one(
    run_with_stub_driver, backend, current_device
):
    used, afterwards, created = run_with_stub_driver(
        stub_launches.record_devices, backend, 1, current_device
    )
    assert (used, afterwards) == ({1}, {current_device})
    assert created <= {1}


@needs_nvcc
@pytest.mark.parametrize(("device", "ptx_version"), [(3, 80), (4, 90)])
def test_only_cuda_code_that_waits_may_launch_early(run_with_stub_driver, device, ptx_version):
    attributes = run_with_stub_driver(stub_launches.record_cuda_attributes, device, ptx_version)
    assert attributes == [[PROGRAMMATIC_LAUNCH] * (ptx_version >= 90)]
