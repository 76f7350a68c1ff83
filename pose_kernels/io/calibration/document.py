"""A calibration file in any syntax, parsed but not yet interpreted."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from ..files import InputError, wrap_parse_errors, wrap_read_errors
from .storage import convert_element, load_json, load_xml
from .text import detect_syntax, explain_pasted_text, read_calibration_text
from .unread_formats import describe_unread_format

# tomllib's time and memory are quadratic in a dotted key's parts.
_DEEP_TOML_KEY = re.compile(r"(?:\.[^.,=\n]++){64}")


class Document(NamedTuple):
    syntax: str  # "TOML", "YAML", "JSON" or "XML"
    content: Any  # a dict, or the root element of XML that is not OpenCV's


def load_document(path: Path) -> Document:
    with explain_errors(path):
        text = read_calibration_text(path)
        syntax = detect_syntax(text)
        content = _parse_text(text, syntax)
        if not isinstance(content, dict | list | Element):
            raise ValueError("it is not in a supported TOML, YAML, JSON or XML format")
        return Document(syntax, {"cameras": content} if isinstance(content, list) else content)


@contextmanager
def explain_errors(path: Path) -> Iterator[None]:
    """Convert errors to `InputError`. Name an unread format or a pasted character as the cause."""
    with wrap_read_errors(path, "a usable calibration"):
        try:
            yield
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            if description := describe_unread_format(path):
                raise ValueError(description) from error
            if not isinstance(error, ValueError) or path.is_dir():
                raise
            text = read_calibration_text(path)
            raise ValueError(explain_pasted_text(text, str(error))) from error


def _parse_text(text: str, syntax: str) -> Any:
    if syntax == "JSON":
        return load_json(text)
    if syntax == "XML":
        root = load_xml(text)
        return convert_element(root) if root.tag == "opencv_storage" else root
    if syntax == "TOML":
        if _DEEP_TOML_KEY.search(text):
            raise ValueError("its TOML has a key with over 64 parts")
        with wrap_parse_errors("TOML", tomllib.TOMLDecodeError):
            return tomllib.loads(text)
    from .storage_yaml import load_yaml  # PyYAML is slow to import

    return load_yaml(text)
