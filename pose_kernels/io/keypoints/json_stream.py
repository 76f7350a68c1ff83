"""Streaming of JSON files that are too large to load as Python objects."""

import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..files import open_text, wrap_parse_errors
from ..limits import check_limit

_CHUNK_LENGTH = 2**15
_NON_STRUCTURAL = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = np.array([(x in b"[{") - (x in b"]}") for x in range(256)], np.int8)
_ESCAPE = re.compile(rb"\\.")
# Python writes these constants, which JSON lacks.
_NON_FINITE = re.compile(rb"(?<![^\s:,\[])(NaN|-?Infinity)(?=\s*[,\]}])")


def is_json_object(path: Path) -> bool:
    return next(_iter_chunks(path), b"").lstrip().startswith(b"{")


def iter_checked_chunks(path: Path) -> Iterator[bytes]:
    """Yield the file as UTF-8 chunks, and check the limits that bound the memory of `iter_json`.

    A record is an item of the top-level list, or of a list in the top-level object.
    """
    record_depth = 2 if is_json_object(path) else 1
    depth, is_in_string, record_length = 0, False, 0
    for chunk in _iter_chunks(path):
        symbols = np.frombuffer(_ESCAPE.sub(b"", chunk).translate(None, _NON_STRUCTURAL), np.uint8)
        is_quoted = np.logical_xor.accumulate(symbols == ord('"')) ^ is_in_string
        is_in_string = bool(is_quoted[-1]) if len(symbols) else is_in_string
        symbols = symbols[~is_quoted]
        depths = depth + _DEPTH_CHANGES[symbols].cumsum()
        depth = int(depths[-1]) if len(symbols) else depth
        check_limit(path, "levels of JSON nesting", int(depths.max(initial=0)))
        ends_record = (depths[symbols == ord(",")] <= record_depth).any()
        record_length = 0 if ends_record else record_length + len(chunk)
        check_limit(path, "bytes per record", record_length)
        yield chunk


def iter_json(path: Path, prefix: str) -> Iterator[Any]:
    """Yield the values at `prefix`, with None for NaN and infinities."""
    import ijson  # lazy: `make gpu-check` imports the networks without it

    chunks = (
        _NON_FINITE.sub(b"null", chunk) if b"NaN" in chunk or b"Infinity" in chunk else chunk
        for chunk in iter_checked_chunks(path)
    )
    stream = SimpleNamespace(read=lambda size: next(chunks, b"") if size else b"")
    with wrap_parse_errors("JSON", ijson.JSONError):
        yield from ijson.items(stream, prefix, use_float=True)


def _iter_chunks(path: Path) -> Iterator[bytes]:
    """Yield UTF-8 chunks that end after a comma, so that no number, key or escape is split."""
    pending = bytearray()
    with open_text(path) as file:
        while text := file.read(_CHUNK_LENGTH):
            head, comma, tail = text.encode().rpartition(b",")
            if comma:
                yield bytes(pending + head + comma)
                pending.clear()
            pending += tail
            check_limit(path, "bytes per record", len(pending))
    yield bytes(pending)
