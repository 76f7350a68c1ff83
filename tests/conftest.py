"""Settings and fixtures for all tests."""

import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.skip_policy import SkipPolicy

if not torch.cuda.is_available():
    # The GPU kernels then run on CPU tensors. Triton reads its variable when it is first imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("POSE_KERNELS_CUDA_ON_HOST", "1")

collect_ignore = ["installs"]  # slow, so they run only when named

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


def pytest_configure(config):
    for marker in (
        "reference: runs the plain-PyTorch back end",
        "cpu: runs the C++ back end",
        "triton: runs the Triton back end, interpreted if there is no GPU",
        "cuda: runs the CUDA back end, built for the host if there is no GPU",
        "gpu: runs on a GPU",
        "exhaustive: a slow variant of another test, which `make test` leaves to `make test-full`",
    ):
        config.addinivalue_line("markers", marker)
    if os.environ.get("POSE_KERNELS_FORBID_SKIPS") == "1":
        config.pluginmanager.register(SkipPolicy(torch.cuda.is_available(), sys.version_info))


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_dir():
    """The directory of real recordings, which are third-party data and not in the repository."""
    directory = os.environ.get("POSE_KERNELS_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("POSE_KERNELS_DATA is not a directory")
    return Path(directory)
