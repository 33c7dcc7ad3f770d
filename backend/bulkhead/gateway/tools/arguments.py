"""Turns arguments that a model writes as tags or as literals into JSON text, as they arrive."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from bulkhead import limits
from bulkhead.chat_formats.tools import Literals, Tags, fill
from bulkhead.errors import InvalidArgument
from bulkhead.gateway.fields import Body
from bulkhead.gateway.tools.scanner import Reading, Scanner, Sink, loosely

_MAX_DEPTH = 32
_MAX_BRANCHES = 64
_MAX_PYTHON_CHARS = 1 << 14
_BLANKS, _BLANKS_AND_COMMAS = re.compile(r"\s+"), re.compile(r"[\s,]+")
_KEY, _WORD = re.compile(r"[^\n:=,(){}\[\]<]+"), re.compile(r"[^,(){}\[\]<]+")
_ESCAPE = re.compile(r"""["\\/bfnrt]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|'""")
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}


class Unfinished(Exception):
    """The text ends inside the arguments, or they cannot be read any further."""


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def to_json(value: object) -> str:
    """An escape may have given a string half of a character, which no response can hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def _value_of(text: str) -> object:
    """What the text stands for in JSON or in Python. If nothing, the text itself."""
    for read in (_read_json, _read_python):
        try:
            return json.loads(to_json(read(text.strip())))
        except (InvalidArgument, ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return text


def _read_json(text: str) -> object:
    return limits.parse_json(text, "a value")


def _read_python(text: str) -> object:
    if len(text) > _MAX_PYTHON_CHARS or not (
        text in ("True", "False", "None") or text.startswith(("[", "{"))
    ):
        raise ValueError
    return ast.literal_eval(text)


class _Expected:
    """What a function's schema, which nothing has checked, says of one value."""

    def __init__(self, nodes: list[Any], root: Body) -> None:
        self._root = root
        self._nodes: list[Body] = []
        for node in nodes:
            if isinstance(node, dict) and len(self._nodes) < _MAX_BRANCHES:
                self._nodes.append(node)
                nodes += self._alternatives(node)
        self.types = {kind for node in self._nodes for kind in self._types(node)}
        """Empty if it does not say."""

    def of_key(self, key: str) -> "_Expected":
        def part(node: Body) -> object:
            named = node.get("properties")
            return (
                named[key] if isinstance(named, dict) and key in named else node.get("additionalProperties")
            )

        return _Expected(list(map(part, self._nodes)), self._root)

    def of_item(self, index: int) -> "_Expected":
        def part(node: Body) -> object:
            fixed = node.get("prefixItems")
            return fixed[index] if isinstance(fixed, list) and index < len(fixed) else node.get("items")

        return _Expected(list(map(part, self._nodes)), self._root)

    def _alternatives(self, node: Body) -> Iterator[object]:
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(node.get(key), list):
                yield from node[key][:_MAX_BRANCHES]
        if isinstance(reference := node.get("$ref"), str):
            target: object = self._root
            for step in reference.split("/", _MAX_DEPTH)[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            yield target

    @staticmethod
    def _types(node: Body) -> Iterator[str]:
        values = [node["const"]] if "const" in node else node.get("enum")
        kinds = node.get("type")
        if isinstance(values, list):
            kinds = [_TYPES.get(type(value), "null") for value in values[:_MAX_BRANCHES]]
        for kind in kinds[:_MAX_BRANCHES] if isinstance(kinds, list) else [kinds]:
            if isinstance(kind, str):
                yield "number" if kind == "integer" else kind


class TagReader:
    def __init__(self, syntax: Tags, scanner: Scanner, write: Sink) -> None:
        self._syntax, self._scanner, self._write = syntax, scanner, write
        self._opener = [loosely(syntax.opener)]

    def read(self, schema: Body) -> Reading[None]:
        yield from self._members(_Expected([schema], schema), 0, is_list=False)

    def _members(self, expected: _Expected, depth: int, is_list: bool) -> Reading[None]:
        scanner, count = self._scanner, 0
        self._write("[" if is_list else "{")
        while found := (yield from scanner.match(self._opener)):
            key = found["key"].strip()
            self._write(", " * bool(count) + ("" if is_list else f'"{_escaped(key)}": '))
            inner = expected.of_item(count) if is_list else expected.of_key(key)
            if label := found.groupdict().get("type"):
                inner.types = {"string" if label == self._syntax.types[0] else "other"}
            yield from self._value(fill(self._syntax.closer, key=found["key"]), inner, depth)
            count += 1
        if scanner.cut and scanner.truncated:
            raise Unfinished
        self._write("]" if is_list else "}")

    def _value(self, closer: str, expected: _Expected, depth: int) -> Reading[None]:
        syntax, scanner, types = self._syntax, self._scanner, expected.types
        if syntax.padding and (yield from scanner.peek()) == syntax.padding:
            scanner.take(1)
        closers = (syntax.padding + closer, closer)
        if types == {"string"}:
            self._write('"')
            yield from self._until(closers, lambda text: self._write(_escaped(text)))
            self._write('"')
            return
        parts: list[str] = []
        if (
            syntax.item
            and depth < _MAX_DEPTH
            and (inner := (yield from scanner.match(self._opener, leave=None)))
        ):
            is_list = inner["key"] == syntax.item and ("array" in types or "object" not in types)
            yield from self._members(expected, depth + 1, is_list)
            yield from self._until(closers, parts.append)
            return
        if types and "string" not in types and (yield from scanner.peek()) in ("{", "["):
            # A string in it may hold the closer.
            yield from scanner.brackets(parts.append, quotes="\"'")
        yield from self._until(closers, parts.append)
        self._write(to_json(self._typed("".join(parts), types)))

    def _until(self, closers: tuple[str, ...], sink: Sink) -> Reading[None]:
        if not (yield from self._scanner.until(closers, sink)):
            raise Unfinished

    def _typed(self, text: str, types: set[str]) -> object:
        if self._syntax.item and not text and types and "string" not in types:
            return [] if "array" in types else {} if "object" in types else None
        value = _value_of(text)
        if "string" in types and _TYPES.get(type(value), "null") not in types - {"string"}:
            return text
        return text if isinstance(value, str) and not types else value


class LiteralReader:
    """A literal shows its own type, so this needs no schema."""

    def __init__(self, syntax: Literals, scanner: Scanner, write: Sink) -> None:
        self._syntax, self._scanner, self._write = syntax, scanner, write
        self._quotes = [loosely(quote) for quote in syntax.quotes]

    def read(self, schema: Body) -> Reading[None]:
        yield from self._members(0, is_list=False)

    def _members(self, depth: int, is_list: bool) -> Reading[None]:
        """Up to the bracket that closes them."""
        scanner, comma = self._scanner, ""
        self._write("[" if is_list else "{")
        while True:
            yield from scanner.run(_BLANKS_AND_COMMAS, len)
            if not (char := (yield from scanner.peek())) or depth > _MAX_DEPTH:
                raise Unfinished
            if char in ")]}":
                self._write("]" if is_list else "}")
                return
            self._write(comma)
            if not is_list:
                yield from self._key()
            yield from self._value(depth)
            comma = ", "

    def _key(self) -> Reading[None]:
        scanner = self._scanner
        if not (yield from self._string()):
            parts: list[str] = []
            yield from scanner.run(_KEY, parts.append)
            if not (yield from scanner.peek()):
                raise Unfinished
            self._write(f'"{_escaped("".join(parts).strip())}"')
        yield from scanner.run(_BLANKS, len)
        if (yield from scanner.peek()) not in (":", "="):
            raise Unfinished
        scanner.take(1)
        self._write(": ")

    def _value(self, depth: int) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.run(_BLANKS, len)
        if (char := (yield from scanner.peek())) in ("{", "[", "("):
            scanner.take(1)
            yield from self._members(depth + 1, is_list=char != "{")
            scanner.take(1)
        elif not (yield from self._string()):
            parts: list[str] = []
            yield from scanner.run(_WORD, parts.append)
            if not (parts and (yield from scanner.peek())):
                raise Unfinished
            self._write(to_json(_value_of("".join(parts).strip())))

    def _string(self) -> Reading[bool]:
        scanner, write = self._scanner, self._write
        if not (found := (yield from scanner.match(self._quotes))):
            return False
        quote, pythonic = found[0].strip(), self._syntax.pythonic
        write('"')
        while True:
            markers = (quote, "\\") if pythonic else (quote,)
            marker = yield from scanner.until(markers, lambda text: write(_escaped(text)))
            if not marker:
                raise Unfinished
            if marker == "\\":
                yield from self._escape()
            elif pythonic and (yield from self._goes_on()):
                write(_escaped(quote))
            else:
                write('"')
                return True

    def _goes_on(self) -> Reading[bool]:
        """LFM2's first templates escape nothing, so a quote ends a string only before a comma or the like."""
        after = yield from self._scanner.peek()
        if after == " ":
            after = (yield from self._scanner.peek(2))[1:]
        return after not in ",:)]}\n"

    def _escape(self) -> Reading[None]:
        scanner = self._scanner
        length = {"u": 5, "x": 3}.get((yield from scanner.peek()), 1)
        if not _ESCAPE.fullmatch((yield from scanner.peek(length))):
            self._write("\\\\")
            return
        escape = scanner.take(length)
        self._write("'" if escape == "'" else "\\" + escape.replace("x", "u00"))
