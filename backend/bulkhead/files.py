"""Paths and JSON files, read the same way in Triton's stub as anywhere else.

The stub's file-system encoding is ASCII: there an accent in a `Path` is a pair of surrogates, which
no message can carry. So records and errors hold text (`path_text`), and the file system gets a `Path`
(`to_path`).
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from bulkhead.errors import InvalidArgument, NotFound, Unsupported
from bulkhead.values import show

_MAX_FILE_BYTES = 64 << 20
# A URL that was taken for a path keeps only one of its two slashes, and may follow a folder.
_URL_SCHEME = re.compile(r"(?:^|/)([a-z][a-z0-9+.-]{1,30}):/", re.IGNORECASE)
_KEY_OR_BRACE = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*:)?|[{}]')


def to_path(text: str | os.PathLike[str]) -> Path:
    """A path that this process can open, whatever its file-system encoding."""
    return Path(os.fsdecode(os.fspath(text).encode("utf-8", "surrogateescape")))


def path_text(path: str | os.PathLike[str]) -> str:
    """The path as text that can be logged or sent to another process."""
    return os.fspath(path).encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def locate(text: str, base: Path | None = None) -> Path:
    """An absolute path from one that may start with `~` or be relative to `base`."""
    return (to_path(base or ".") / os.path.expanduser(to_path(text))).absolute()


def refuse_url(what: str, path: Path, other_way: str = "") -> None:
    """Raises if `path` is a URL and no real folder. A URL may hold a secret, so it is not quoted."""
    found = _URL_SCHEME.search(path_text(path))
    if not found or os.path.exists(to_path(path_text(path)[: found.end()])):
        return
    advice = f"copy or mount its files on this machine and name their folder{other_way}"
    if found[1].lower() == "file":
        advice = "write the folder's path without file://"
    raise Unsupported(f"{what} is a URL ({found[1]}://...), which is not supported; {advice}")


def read_bytes(path: Path, limit: int = _MAX_FILE_BYTES) -> bytes:
    path = to_path(path)
    try:
        # Opening a pipe would block for ever.
        if not path.is_file():
            raise NotFound(f"{path_text(path)} {'is not a file' if path.exists() else 'does not exist'}")
        if path.stat().st_size > limit:
            raise InvalidArgument(f"{path_text(path)} is over the limit of {limit:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"{path_text(path)} cannot be read: {error.strerror}") from None


def read_text(path: Path, limit: int = _MAX_FILE_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidArgument(f"{path_text(path)} is not UTF-8; save the file as UTF-8") from None


def read_json(path: Path, *, unique_keys: bool = False) -> Any:
    """Parse a file in UTF-8, 16 or 32, with or without a byte-order mark. Errors name file and line."""
    data, name = read_bytes(path), path_text(path)
    try:
        text = data.decode(json.detect_encoding(data))
        value = json.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgument(f"{name}, line {line}: not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InvalidArgument(
            f"{name}, line {error.lineno}, column {error.colno}: not valid JSON: {_explain(error)}"
        ) from None
    except (RecursionError, ValueError):
        raise InvalidArgument(f"{name} is nested too deeply or holds too long a number") from None
    if unique_keys:
        _refuse_duplicates(text, name)
    return value


def read_object(path: Path, *, unique_keys: bool = False, optional: bool = False) -> dict[str, Any]:
    """A file that holds a JSON object. An `optional` file that is absent reads as empty."""
    if optional and not os.path.exists(to_path(path)):
        return {}
    value = read_json(path, unique_keys=unique_keys)
    if not isinstance(value, dict):
        raise InvalidArgument(f"{path_text(path)} must hold a JSON object, not {show(value)}")
    return value


def _explain(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return "the file is empty"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments; remove this one"
    if rest.startswith("```"):
        return "remove the Markdown fence around it"
    if rest.startswith(("}", "]")) and before.endswith(","):
        return "remove the comma before this bracket"
    if rest.startswith(("'", "\u201c", "\u201d")):
        return "use straight double quotes"
    return error.msg


def _refuse_duplicates(text: str, name: str) -> None:
    """`text` is valid JSON. The parser would keep the last of two equal keys, and knows no lines."""
    objects: list[set[str]] = []
    for found in _KEY_OR_BRACE.finditer(text):
        if found[0] == "{":
            objects.append(set())
        elif found[0] == "}":
            objects.pop()
        elif found[2]:
            key = json.loads(found[1])
            if key in objects[-1]:
                line = text.count("\n", 0, found.start()) + 1
                raise InvalidArgument(f"{name}, line {line}: the key {show(key)} appears twice; keep one")
            objects[-1].add(key)
