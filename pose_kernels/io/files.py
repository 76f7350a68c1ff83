"""Shared by all readers and writers: errors that name the file, text decoding, atomic writes."""

import csv
import itertools
import json
import os
import re
import secrets
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

_PARSE_ERRORS: tuple[type[Exception], ...] = (
    ValueError,
    TypeError,
    IndexError,
    AttributeError,
    OverflowError,
    EOFError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
)


class InputError(ValueError):
    """A file or an argument is unusable. The message is one line, with the path and the cause.

    A parameter that the caller should set or correct is in backticks, as `name` or `name=value`.
    """

    def __init__(self, message: str) -> None:
        # Messages quote names from files, which may contain line breaks or terminal escape codes.
        super().__init__(re.sub(r"[\x00-\x1f\x7f]", " ", message))


@contextmanager
def wrap_read_errors(path: Path, content: str, *errors: type[Exception]) -> Iterator[None]:
    """Convert I/O errors, parse errors and `errors` to `InputError("{path}: not {content}")`."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except KeyError as error:
        raise InputError(f"{path}: not {content}: {error} is missing") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not {content}: it is neither UTF-8 nor UTF-16 text") from error
    except RecursionError as error:
        raise InputError(f"{path}: not {content}: it is nested too deeply") from error
    except _PARSE_ERRORS + errors as error:
        raise InputError(f"{path}: not {content}: {' '.join(str(error).split())}") from error


@contextmanager
def wrap_parse_errors(syntax: str, *errors: type[Exception]) -> Iterator[None]:
    """Convert a parser's `errors` to a `ValueError` that names `syntax`, for `wrap_read_errors`."""
    try:
        yield
    except errors as error:
        # Remove the caret line with which some parsers mark the error position.
        cause = re.sub(r"(\(right here\) -+)?\^\s*$", "", str(error), flags=re.MULTILINE)
        raise ValueError(f"truncated or corrupt {syntax}: {cause}") from error


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8 or UTF-16, with or without a byte-order mark."""
    return data.decode(json.detect_encoding(data), errors)


def open_text(path: Path) -> TextIO:
    """Open `path` for streaming, with the encodings of `decode_text`."""
    with path.open("rb") as file:
        return path.open(encoding=json.detect_encoding(file.read(4)), newline="")


def read_json_object(path: Path) -> dict[str, Any]:
    with wrap_parse_errors("JSON", json.JSONDecodeError):
        document = json.loads(path.read_bytes())
    if not isinstance(document, dict):
        raise ValueError(f"expected a JSON object, got {type(document).__name__}")
    return document


def natural_sort_key(name: str) -> list[int | str]:
    """Return a sort key that orders cam2 before cam10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


def list_visible_entries(directory: Path) -> list[Path]:
    """List `directory` in natural order, without hidden, lock and system files."""
    entries = (path for path in directory.iterdir() if not path.name.startswith((".", "~$", "__")))
    return sorted(entries, key=lambda entry: natural_sort_key(entry.name))


def iterate_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, and then NAME-2.SUFFIX, NAME-3.SUFFIX and so on without end."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` only if the block exits without an exception."""
    try:
        # If `path` is a symbolic link, its target is replaced.
        target = Path(os.path.realpath(path))
        # Path.exists suppresses every error, such as a name that is too long; stat raises it.
        with suppress(FileNotFoundError, NotADirectoryError):
            target.stat()
        if target.exists() and not target.is_file():
            raise OSError("it is a directory" if target.is_dir() else "it is not a regular file")
        if not target.parent.is_dir():
            raise OSError("its directory does not exist")
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError("it is read-only")
        temporary = target.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with temporary.open("xb") as file:
                if target.exists():
                    temporary.chmod(target.stat().st_mode)
                yield file
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror or error}") from error


def check_writable(path: Path) -> None:
    """Raise the error that `atomic_write(path)` would raise, without changing any file."""
    with suppress(_DryRunError), atomic_write(path):
        raise _DryRunError


class _DryRunError(Exception):
    """Aborts the write in `check_writable`."""
