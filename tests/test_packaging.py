"""The declared requirements, and the Makefile's choice of interpreter."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]


def get_required_names(requirements, python_version):
    environment = {"python_version": python_version}
    parsed = map(Requirement, requirements)
    return {item.name for item in parsed if not item.marker or item.marker.evaluate(environment)}


def test_h5py_is_required_only_where_it_has_wheels():
    assert "h5py" in get_required_names(PROJECT["dependencies"], "3.14")
    assert "h5py" not in get_required_names(PROJECT["dependencies"], "3.15")
    assert "h5py" in get_required_names(PROJECT["optional-dependencies"]["hdf5"], "3.15")


def test_development_python_is_the_oldest_supported():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert SpecifierSet(PROJECT["requires-python"]) == f">={version}"


WORKING = 'echo "$0"'
FAILING = "exit 127"
# Like pyenv's python3, when the working directory names a version that is not installed.
FAILING_IN_CHECKOUT = f"test -e .python-version && {FAILING}; {WORKING}"


@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        ({"a/python3": WORKING, "b/python3.14": WORKING}, "b/python3.14"),
        ({"a/python3.14": FAILING, "b/python3.14": WORKING}, "b/python3.14"),
        ({"a/python3.14": FAILING, "b/python3": WORKING}, "b/python3"),
        ({"a/python3.14": FAILING, "a/python3": FAILING_IN_CHECKOUT}, "a/python3"),
    ],
)
def test_make_creates_the_environment_with_an_interpreter_that_runs(tmp_path, scripts, expected):
    directories = [tmp_path / name for name in ("a", "b", "utilities")]
    for directory in directories:
        directory.mkdir()
    for utility in ("cat", "dirname", "make"):
        (directories[-1] / utility).symlink_to(shutil.which(utility))
    for name, body in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    commands = subprocess.check_output(
        ["make", "--dry-run", "--always-make", ".venv/build-tools"],
        cwd=REPOSITORY_ROOT,
        env={"PATH": ":".join(map(str, directories))},
        text=True,
    )
    assert f"{tmp_path / expected} -m venv" in commands
