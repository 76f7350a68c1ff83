"""Each script in examples/ runs for two steps, needs no files, and uses public names only."""

import ast
import re
import runpy
import sys

import pytest
import torch

from tests.doc_examples import REPOSITORY_ROOT

SCRIPTS = sorted(REPOSITORY_ROOT.glob("examples/*.py"))
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)


@each_script
def test_two_steps_save_a_file_and_print_a_score(script, tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script.name, "--steps", "2"])
    request.addfinalizer(lambda: torch.set_default_device(None))
    runpy.run_path(str(script), run_name="__main__")
    assert any(tmp_path.iterdir())
    assert re.search(r"\d mm", capsys.readouterr().out)


@each_script
def test_a_script_is_short_linked_and_imports_only_documented_names(script):
    text = script.read_text()
    assert len(text.splitlines()) <= 150
    assert f"](examples/{script.name})" in (REPOSITORY_ROOT / "README.md").read_text()
    documentation = "".join(page.read_text() for page in REPOSITORY_ROOT.glob("docs/*.md"))
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pose_kernels"):
            for name in (node.module, *(alias.name for alias in node.names)):
                assert re.search(rf"\b{name}\b", documentation), name
