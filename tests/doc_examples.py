"""Extraction and execution of the code blocks in the documentation."""

import re
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text(), re.DOTALL)


def run_example(page, index=0):
    """Execute Python block `index` of `page`, and return its global variables."""
    namespace = {}
    exec(read_code_blocks(page, "python")[index], namespace)
    return namespace
