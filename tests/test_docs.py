import re
import shlex

import pytest

from pose_kernels.models import cli
from tests.doc_examples import REPOSITORY_ROOT, read_code_blocks, run_example

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


def test_the_readme_example_runs():
    variables = run_example("README.md")
    assert variables["volume"].shape == (1, 17, 64, 64, 64)
    variables["joints"].sum().backward()
    assert variables["heatmaps"].grad.abs().sum() > 0


def test_the_scoring_example_runs():
    precision = run_example("docs/evaluate.md")["precision"]
    assert (precision.ap[25], precision.ap[50]) == (0, 100)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_parse(page, monkeypatch):
    for command in cli._COMMANDS:
        monkeypatch.setattr(command, "run", lambda arguments: None)
    for line in "".join(read_code_blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("pose-kernels "):
            assert cli.main(shlex.split(line, comments=True)[1:]) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
