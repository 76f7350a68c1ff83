"""The three syntaxes of OpenCV's FileStorage, parsed to dicts, lists and scalars."""

import json
import re
from collections.abc import Iterable
from typing import Any
from xml.etree import ElementTree

from ..files import wrap_parse_errors
from .text import LOOKALIKE

_MAX_KEY_LENGTH = 1024  # as in YAML


def load_json(text: str) -> Any:
    # OpenCV writes comments, which JSON lacks.
    text = re.sub(r"(?m)^[ \t]*+//.*", "", text)
    with wrap_parse_errors("JSON", json.JSONDecodeError):
        return json.loads(text, object_pairs_hook=make_node)


def load_xml(text: str) -> ElementTree.Element:
    with wrap_parse_errors("XML", ElementTree.ParseError):
        return ElementTree.fromstring(text.lstrip())


def convert_element(element: ElementTree.Element) -> Any:
    """Return the value of an element of <opencv_storage>, in which <_> is a sequence's item."""
    if not len(element):
        words = [x.strip('"') for x in re.findall(r'"[^"]*"|\S+', element.text or "")]
        return words[0] if len(words) == 1 else words
    if all(child.tag == "_" for child in element):
        return [convert_element(child) for child in element]
    return make_node((child.tag, convert_element(child)) for child in element)


def make_node(pairs: Iterable[tuple[str, Any]]) -> Any:
    """Return a mapping as a dict, or a matrix as its list of elements."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        # The parsers would silently overwrite a camera.
        if key in mapping:
            raise ValueError(f"duplicate key {key!r}")
        # The key would be skipped as unknown.
        if len(key) > _MAX_KEY_LENGTH or LOOKALIKE.search(key[:1] + key[-1:]):
            raise ValueError(f"invalid key {key!r:.40}")
        mapping[key] = value
    is_matrix = "data" in mapping and mapping.keys() & {"rows", "sizes"}
    return mapping["data"] if is_matrix else mapping
