import itertools
import subprocess
import sys
import time

import pytest

from bench.results import NETWORKS, read_results
from tools import gpu_check
from tools.logged_process import LoggedProcess


def run_tiny_check(directory, *arguments):
    arguments = (*arguments, "--check-limit=900", "--timing-limit=900")
    status = gpu_check.main(
        ["--tiny", f"--out={directory}", f"--build-dir={directory}", *arguments]
    )
    return status, read_results(directory / "gpu.json")


def list_timed_kernels(results):
    return {(row["op"], row["name"]) for row in results["rows"] if row["kind"] == "kernel"}


def test_tiny_mode_runs_every_stage_except_the_build(tmp_path, capsys):
    stages = ["tests", "sanitize", "kernels", "baselines"]
    ops = ["graph_conv", "unproject", "soft_argmax"]
    filters = ["--ops", *ops, "--precisions", "bfloat16", "-k", "half or test_speed"]
    status, results = run_tiny_check(tmp_path, "--stages", *stages, *filters)
    assert status == 0, capsys.readouterr().out
    outcomes = {stage["stage"]: stage for stage in results["stages"]}
    for name in ("tests-triton", "tests-cuda"):
        assert "passed" in outcomes[name]["summary"]
    assert list_timed_kernels(results) == {
        *((op, "triton") for op in ops),
        *((op, "cuda") for op in ("unproject", "soft_argmax")),
    }
    assert {row["kind"] for row in results["rows"]} == {"kernel", "eager", "compiled"}


@pytest.mark.exhaustive
def test_tiny_mode_times_the_networks(tmp_path, capsys):
    filters = ["--ops", *NETWORKS, "--precisions", "bfloat16"]
    status, results = run_tiny_check(tmp_path, "--stages", "kernels", "baselines", *filters)
    assert status == 0, capsys.readouterr().out
    assert list_timed_kernels(results) == {
        *itertools.product(("hourglass_gcn", "ctp", "gcn_step"), ("auto", "auto+compile")),
        ("voxel_step", "auto"),
    }
    assert {row["kind"] for row in results["rows"]} == {"kernel", "eager", "compiled"}


def test_failed_stage_is_reported_and_others_still_run(tmp_path):
    arguments = ["--stages", "tests", "kernels", "--ops", "soft_argmax", "--backends", "triton"]
    status, results = run_tiny_check(tmp_path, *arguments, "--precisions", "no-such-precision")
    outcomes = {stage["stage"]: stage["outcome"] for stage in results["stages"]}
    assert status == 1
    assert outcomes == {"sources": "passed", "tests-triton": "passed", "timing": "failed"}


def test_process_is_stopped_at_its_deadline(tmp_path):
    job = LoggedProcess(
        "sleeper", [sys.executable, "-c", "import time; time.sleep(60)"], tmp_path, {}
    )
    job.wait(time.monotonic() + 0.2)
    assert job.stopped
    assert job.process.returncode not in (None, 0)


def test_gpu_commands_import_without_optional_packages():
    """A GPU machine may have no way to install them."""
    absent = "sys.modules.update(dict.fromkeys(['h5py', 'ijson', 'timm', 'torchvision', 'yaml']))"
    modules = "bench.conftest, bench.test_speed, bench.ops.tune, tools.gpu_check"
    subprocess.run([sys.executable, "-c", f"import sys; {absent}; import {modules}"], check=True)
