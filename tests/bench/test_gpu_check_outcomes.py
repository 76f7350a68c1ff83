"""The outcomes of gpu-check's stages, on small test files and a mock compute-sanitizer."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.results import OPS
from tools import gpu_check
from tools.logged_process import REPOSITORY_ROOT

PYTHON = Path(sys.executable)


@pytest.fixture
def make_runner(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # a faster start

    def create_runner(*arguments):
        options = gpu_check.parse_options(
            [f"--out={tmp_path}", f"--build-dir={tmp_path}", *arguments]
        )
        return gpu_check.GpuCheckRunner(options, cleanup)

    with contextlib.ExitStack() as cleanup:
        yield create_runner


def run_stage(runner, source, keywords=None):
    path = runner.run_directory / "test_stage.py"
    path.write_text(f"import os, pytest\n{source}")
    run = gpu_check.PytestRun(PYTHON, [str(path), "--capture=no"], keywords)
    runner.wait_and_record(runner.start_pytest("stage", run))
    (stage,) = runner.stages
    return stage["outcome"], runner.print_summary()


@pytest.mark.parametrize(
    ("source", "outcome", "expected_text"),
    [
        ("def test_a(): print('7 failed')", "passed", "| 1 passed |"),
        ("def test_a(): pytest.fail('59 MB')", "failed", "test_a: Failed: 59 MB"),
        ("import absent_module", "failed", "No module named 'absent_module'"),
        ("def test_a(): os.write(2, b'driver fault'); os._exit(3)", "failed", "driver fault"),
        ("os._exit(3)", "failed", "stage: failed, exit status 3\n    (no output)"),
        ("os._exit(0)", "failed", "exit status 0"),
        ("os.kill(os.getpid(), 9)", "failed", "killed by signal 9"),
        ("def test_a(): pytest.skip()", "no tests ran", "1 skipped"),
    ],
)
def test_stage_outcome_and_summary(make_runner, capsys, source, outcome, expected_text):
    assert run_stage(make_runner(), source) == (outcome, outcome == "passed")
    assert expected_text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "keywords", "expected"),
    [
        ([], "renamed", ("no tests ran", False)),
        (["-k", "other"], "renamed", ("no tests ran", False)),
        (["-k", "other"], "unproject", ("deselected", True)),
        (["--ops", "graph_conv"], None, ("deselected", True)),
    ],
)
def test_empty_stage_is_accepted_only_if_user_filters_deselected_it(
    make_runner, arguments, keywords, expected
):
    assert run_stage(make_runner(*arguments), "def test_unproject(): pass", keywords) == expected


# It exits silently the first time for each port, and then reports one passed test.
SANITIZER = """#!/bin/sh
for argument; do
    case $argument in
        --port=*) port=${argument#*=} ;;
        --max-connections=*) count=${argument#*=} ;;
        --junitxml=*) report=${argument#*=} ;;
    esac
done
mkdir "$0-ports-$port-$count" 2>/dev/null && exit 255
echo '<testsuite><testcase name="test_a"/></testsuite>' > "$report"
case $1 in
    *memcheck) echo '========= ERROR SUMMARY: 0 errors' ;;
    *) echo '========= RACECHECK SUMMARY: 2 hazards'; exit 1 ;;
esac
"""


def test_sanitizers_get_disjoint_ports_and_one_retry(make_runner, tmp_path, monkeypatch):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    runner = make_runner()
    runner.start_sanitizers(PYTHON)
    for future in runner.futures:
        future.result()

    expected = {
        "memcheck": ("passed", "1 passed, ERROR SUMMARY: 0 errors"),
        "racecheck": ("failed", "1 passed, RACECHECK SUMMARY: 2 hazards, exit status 1"),
    }
    assert {row["stage"]: (row["outcome"], row["summary"]) for row in runner.stages} == {
        f"{tool}-{backend}": result
        for tool, result in expected.items()
        for backend in gpu_check.BACKENDS
    }
    blocks = [map(int, path.name.split("-")[-2:]) for path in tmp_path.glob("*-ports-*")]
    ports = [port for first, count in blocks for port in range(first, first + count)]
    assert len(blocks) == 4 and len(set(ports)) == len(ports)


def matches_term(name, term):
    """Whether pytest's -k selects `name`."""
    required, *excluded = gpu_check.make_keyword_expression(term).split(" and not ")
    return required in name and not any(other in name for other in excluded)


def test_each_op_is_selected_alone():
    assert [[name for name in OPS if matches_term(name, op)] for op in OPS] == [[op] for op in OPS]


def test_benchmark_groups_partition_the_gpu_benchmarks():
    precisions = ["float32", "bfloat16"]
    options = ["--device=cuda", "--backends=triton,cuda", f"--precisions={','.join(precisions)}"]
    command = [sys.executable, "-m", "pytest", "bench", "--collect-only", "-q", *options]
    names = re.findall(r"::(.*)", subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True))
    groups = [
        [
            name
            for name in names
            if ("kernel_" in name) == (kind == "kernels")
            and all(matches_term(name, term) for term in terms)
        ]
        for kind in ("kernels", "baselines")
        for terms in gpu_check.list_benchmark_groups(kind, OPS, precisions)
    ]
    assert all(groups)
    assert sorted(name for group in groups for name in group) == sorted(names)


def test_gpu_tests_are_collected_without_the_packages_that_gpu_machines_lack():
    script = (
        "import sys, pytest; sys.modules.update(selenium=None, ijson=None);"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    arguments = [*gpu_check.GPU_TEST_PATHS, "-m", "gpu", "--collect-only", "-q", "--assert=plain"]
    arguments += ["-p", "no:timeout", *gpu_check.PYTEST_OPTIONS]
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=REPOSITORY_ROOT, check=True)
