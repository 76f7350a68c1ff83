"""Installing as users do, into new environments outside the checkout. `make test-full` runs this.

Installs from git take the last commit, not the working tree.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
OLDEST_PYTHON = (REPOSITORY_ROOT / ".python-version").read_text().strip()
LATEST_PYTHON = "3.15"
OLDEST_TORCH = "torch==2.11.0"
TEST_TOOLS = ["hypothesis", "opencv-python-headless", "pytest", "pytest-timeout", "pytest-xdist"]
REMOVED_VARIABLES = {
    "POSE_KERNELS_CUDA",
    "POSE_KERNELS_CUDA_ON_HOST",
    "PYTHONDONTWRITEBYTECODE",  # with --no-compile, every process would compile torch again
    "PYTHONPATH",
    "TRITON_INTERPRET",
}


class Environment:
    def __init__(self, directory, python_version, nvcc):
        self.directory, self.nvcc = directory, nvcc
        self.variables = {k: v for k, v in os.environ.items() if k not in REMOVED_VARIABLES}
        if not nvcc:
            self.variables["CUDACXX"] = str(directory / "no-nvcc-here")
        # With pyenv, python3.X runs only if that version is requested.
        self.run_command(
            f"python{python_version}", "-m", "venv", "env", PYENV_VERSION=python_version
        )

    def run_command(self, *command, **variables):
        result = subprocess.run(
            command,
            cwd=self.directory,
            env=self.variables | variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
        return result.stdout

    def run_pip(self, *arguments):
        self.run_command("env/bin/python", "-m", "pip", *arguments)

    def install_package(self, source, *settings):
        if source == "git":
            self.run_pip("install", "--no-compile", f"git+{REPOSITORY_ROOT.as_uri()}", *settings)
        else:
            self.run_pip("wheel", "--no-deps", REPOSITORY_ROOT, *settings)
            self.run_pip("install", "--no-compile", *self.directory.glob("*.whl"))

    def assert_demo_runs(self):
        report = self.run_command("env/bin/pose-kernels", "info")
        assert ("not built" not in report) == self.nvcc, report
        self.run_command("env/bin/python", "-c", "import pose_kernels._cpu")
        assert "people found" in self.run_command("env/bin/pose-kernels", "demo")
        assert (self.directory / "demo.png").read_bytes().startswith(b"\x89PNG")
        assert not list(self.directory.glob("env/lib/*/site-packages/models"))

    def assert_passes_the_op_suite(self, markers):
        """Run it from a copy, so that only the installed package is importable."""
        self.run_pip("install", "--no-compile", *TEST_TOOLS)
        for name in ("tests", "bench"):
            shutil.copytree(REPOSITORY_ROOT / name, self.directory / name)
        shutil.copy(REPOSITORY_ROOT / "pyproject.toml", self.directory)
        suite = ["tests/ops", "tests/geometry", "tests/test_nn.py", "-m", markers]
        suite.append("--override-ini=filterwarnings=")  # those filters suit CI's versions only
        self.run_command(
            "env/bin/pytest", "-q", "-n", "auto", "--tb=short", *suite, OMP_NUM_THREADS="1"
        )


@pytest.fixture
def install_directory(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # gigabytes, which pytest would keep


def test_git_without_nvcc_on_the_latest_python(install_directory):
    environment = Environment(install_directory, LATEST_PYTHON, nvcc=False)
    environment.install_package("git")
    environment.assert_demo_runs()


def test_wheel_with_nvcc_on_the_latest_python(install_directory):
    environment = Environment(install_directory, LATEST_PYTHON, nvcc=True)
    environment.install_package("wheel")
    environment.assert_demo_runs()
    environment.assert_passes_the_op_suite("not triton and not cuda")


def test_git_with_nvcc_on_the_oldest_python_and_torch(install_directory):
    environment = Environment(install_directory, OLDEST_PYTHON, nvcc=True)
    environment.run_pip("install", "--no-compile", OLDEST_TORCH)
    environment.install_package("git", "-Ccmake.define.POSE_KERNELS_CUDA_ON_HOST=ON")
    environment.assert_demo_runs()
    environment.run_command("env/bin/python", "-c", "import h5py")
    environment.run_pip("install", "numpy<2.4")  # Triton 3.6's interpreter breaks on newer ones
    environment.run_pip("install", "--no-compile", "onnx", "onnxruntime", "onnxscript")
    environment.assert_passes_the_op_suite("")
