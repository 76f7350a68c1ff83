"""Markdown output: tables, the values in their cells, and the docs sections that hold them."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

Cells = Sequence[object]


def _generate_lines(header: Cells, rows: Iterable[Cells]) -> Iterator[str]:
    for cells in itertools.chain([header, ["---"] * len(header)], rows):
        yield f"| {' | '.join(map(str, cells))} |\n"


def format_table(header: Cells, rows: Iterable[Cells]) -> str:
    return "".join(_generate_lines(header, rows))


def print_table(title: str, rows: Iterator[Cells]) -> None:
    """Print a table whose header is the first of `rows`, row by row: one can take minutes."""
    print(f"\n{title}\n")
    for line in _generate_lines(next(rows), rows):
        print(line, end="", flush=True)


def format_duration(microseconds: float) -> str:
    """Format a time in µs, ms or s, with three significant digits."""
    if microseconds >= 999_500:
        return f"{microseconds / 1e6:.2f} s"
    value, unit = (microseconds, "µs") if microseconds < 999.5 else (microseconds / 1e3, "ms")
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f} {unit}"


def format_machine(machine: Mapping[str, Any]) -> str:
    """Format the result of `measure.describe_machine` as one sentence."""
    backends = "; ".join(f"{name}: {detail}" for name, detail in machine["backends"].items())
    backends = backends.replace(f", {machine['device']}", "")
    versions = f"Python {machine['python']}, torch {machine['torch']}"
    return f"{machine['device']} ({backends}), {versions}, on {machine['date']}."


def update_page(page: Path, section: str, text: str) -> None:
    """Replace the text between the two HTML comments that delimit `section` in `page`."""
    begin, end = f"<!-- {section} -->", f"<!-- end of {section} -->"
    pattern = re.compile(f"(?<={begin}\n).*(?={end})", re.DOTALL)
    updated, match_count = pattern.subn(lambda _: text, page.read_text(encoding="utf-8"))
    if not match_count:
        raise SystemExit(f"{page} lacks the markers {begin} and {end}")
    page.write_text(updated, encoding="utf-8")
