"""The results of a pytest run, from its JUnit XML report."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

_OUTCOME_BY_TAG = {"failure": "failed", "error": "errors", "skipped": "skipped"}


class JUnitReport(NamedTuple):
    counts: Counter[str]  # by outcome
    failures: list[str]  # a line for each failed test or error

    def format_counts(self) -> str:
        return ", ".join(f"{count} {outcome}" for outcome, count in sorted(self.counts.items()))


def read_junit_report(path: Path) -> JUnitReport | None:
    """Return None if pytest ended before it had written the whole file."""
    try:
        root = ElementTree.parse(path)
    except (FileNotFoundError, ElementTree.ParseError):
        return None
    report = JUnitReport(Counter(), [])
    # An interrupted run leaves a nameless element for the test that was running.
    for case in root.iterfind(".//testcase[@name]"):
        result = next((child for child in case if child.tag in _OUTCOME_BY_TAG), None)
        report.counts["passed" if result is None else _OUTCOME_BY_TAG[result.tag]] += 1
        if result is not None and result.tag != "skipped":
            message = result.get("message", "").partition("\n")[0]
            if message == "collection failure" and result.text:
                message = result.text.splitlines()[-1]
            report.failures.append(f"{case.get('name')}: {message}")
    return report
