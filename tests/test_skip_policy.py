import os
import subprocess
import sys

import pytest

from tests.doc_examples import REPOSITORY_ROOT
from tools.junit import read_junit_report

MODULES = {
    "test_functions.py": """
@pytest.fixture
def data(): pytest.skip("no data")
def test_fixture(data): pass
def test_body(): pytest.skip("no browser")
@pytest.mark.skipif(True, reason="needs nvcc")
def test_marker(): pass
@pytest.mark.parametrize("path", [])
def test_no_parameters(path): pass
@pytest.mark.parametrize(("op", "target"), [])
def test_no_target(op, target): pass
@pytest.mark.gpu
def test_gpu(): pytest.skip("needs a GPU")
def test_no_gpu(): pytest.skip("needs a machine without a GPU")
@pytest.mark.xfail
def test_expected_failure(): assert False
""",
    "test_package.py": "pytest.importorskip('absent_package')",
    "test_onnx.py": "pytest.skip('no onnxruntime', allow_module_level=True)",
}
ALWAYS_FORBIDDEN = {"fixture", "body", "marker", "no_parameters", "package"}


@pytest.mark.parametrize(
    ("has_gpu", "python_version", "also_forbidden"),
    [(False, (3, 14), {"no_gpu", "onnx"}), (True, (3, 15), {"gpu", "no_target"})],
)
def test_only_hardware_and_version_skips_pass(tmp_path, has_gpu, python_version, also_forbidden):
    (tmp_path / "conftest.py").write_text(
        "from tests.skip_policy import SkipPolicy\n"
        "def pytest_configure(config):\n"
        f"    config.pluginmanager.register(SkipPolicy({has_gpu}, {python_version}))\n"
    )
    for name, source in MODULES.items():
        (tmp_path / name).write_text(f"import pytest\n{source}")
    variables = {"PYTHONPATH": str(REPOSITORY_ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = ["--junitxml=report.xml", "--continue-on-collection-errors"]
    command = [sys.executable, "-m", "pytest", *options]
    assert subprocess.run(command, cwd=tmp_path, env=os.environ | variables).returncode == 1
    failures = read_junit_report(tmp_path / "report.xml").failures
    failed = {line.partition(":")[0].partition("[")[0].removeprefix("test_") for line in failures}
    assert failed == ALWAYS_FORBIDDEN | also_forbidden
