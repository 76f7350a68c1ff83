"""A calibration's text: its syntax, and the characters that pasting from a web page adds."""

import re
import unicodedata
from pathlib import Path

from ..files import decode_text
from ..limits import check_limit

# Spaces, quotes, dashes and punctuation that look like ASCII, or that are invisible.
LOOKALIKE = re.compile(
    "[\xa0\xad\u2000-\u2015\u2018-\u201f\u202f\u2060\u2212\u3000\ufeff\uff01-\uff5e]"
)
_FENCE = re.compile(r"^[ \t]*(```|~~~).*", re.MULTILINE)
_SYNTAX_PATTERNS = {"JSON": r"\{|//|\[\s*+(\{|$)", "XML": "<", "TOML": r"\[|[\w\"'.-]++\s*="}


def read_calibration_text(path: Path) -> str:
    check_limit(path, "bytes per calibration", path.stat().st_size)
    if not path.is_file():
        raise ValueError("it is not a regular file")
    # A comment may be in a legacy encoding. Elsewhere, the replacement character raises later.
    if not (text := decode_text(path.read_bytes(), "replace")).strip():
        raise ValueError("it is empty")
    if "\0" in text:
        raise ValueError("it is a binary file, not TOML, YAML, JSON or XML")
    return re.sub(r"\r+\n?", "\n", text)


def detect_syntax(text: str) -> str:
    """Return "JSON", "XML", "TOML" or "YAML", from the first line that is not a comment."""
    lines = (LOOKALIKE.sub("", line).strip() for line in text.split("\n") if line)
    first = next((line for line in lines if line and not line.startswith("#")), "")
    return next((name for name, x in _SYNTAX_PATTERNS.items() if re.match(x, first)), "YAML")


def explain_pasted_text(text: str, cause: str) -> str:
    """Return the parse error `cause`, corrected for a Markdown fence or a lookalike character."""
    if fence := _FENCE.search(text):
        number = text.count("\n", 0, fence.start()) + 1
        return (
            f"its {detect_syntax(text[fence.end() :])} has a Markdown fence, {fence[1]} in line "
            f"{number}: keep only the lines between the fences"
        )
    for number, line in enumerate(text.split("\n"), 1):
        if not line.isascii() and (match := LOOKALIKE.search(line.partition("#")[0])):
            character = f"U+{ord(match[0]):04X} ({unicodedata.name(match[0]).lower()})"
            cause = cause.replace("truncated or corrupt", "invalid")
            return (
                f"its {detect_syntax(text)} has the character {character} in line {number}: "
                f"retype it as ASCII. The error was: {cause}"
            )
    return cause
