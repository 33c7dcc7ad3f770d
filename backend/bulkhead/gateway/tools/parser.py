"""A streaming parser that reads a model's text into reasoning, text and calls.

A stream adds up to the unstreamed answer. What turns out not to be a call is returned as text, and the
start of a call that was truncated is dropped.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache

from bulkhead import limits
from bulkhead.chat_formats.reasoning import ReasoningFormat
from bulkhead.chat_formats.tools import Literals, Tags, ToolFormat
from bulkhead.errors import InvalidArgument
from bulkhead.gateway.tools.arguments import LiteralReader, TagReader, Unfinished, to_json
from bulkhead.gateway.tools.definitions import Function
from bulkhead.gateway.tools.pieces import Arguments, CallStart, Piece, Reasoning, Text
from bulkhead.gateway.tools.scanner import Pattern, Reading, Scanner, loosely

_BLANKS = re.compile(r"\s+")
_BRACKET_BEFORE_TAG = re.compile(r"\n|(?<=^[}\]])(?=<[^\]])|(?<=```)(?=<)", re.MULTILINE)
_ARGUMENTS_KEYS = ("arguments", "parameters")
_OBJECT_HEADS = tuple(
    f'{{{typed}"name": "$name", "{key}": '
    for typed in ("", '"type": "function", ')
    for key in _ARGUMENTS_KEYS
)
_ARGUMENTS_FIRST = [loosely(f'{{"{key}"') for key in _ARGUMENTS_KEYS]
_NAME_FIRST = [loosely('{"name"'), loosely('{"type"')]


@dataclass(frozen=True, slots=True)
class Markup:
    """What to look for in the answers to one request."""

    reasoning: ReasoningFormat
    separates: bool
    """If false, reasoning stays in the text, with those of its markers that are not `hidden`."""
    tool_format: ToolFormat
    functions: Mapping[str, Function]
    hidden: Collection[str] = ()
    strips: bool = False
    """Blanks before the answer are dropped even if there was no reasoning."""
    has_stops: bool = False
    """The request has stop strings or tokens, which may end the text anywhere."""


@dataclass(frozen=True, slots=True)
class _CallPatterns:
    heads: list[Pattern]
    """Before JSON arguments, each includes their first brace."""
    trailers: list[Pattern]
    """The parts of what stands after a call. A model may leave some out."""
    last_trailer: Pattern | None
    in_section: bool
    """One opener serves all the calls."""


@cache
def _call_patterns(tool_format: ToolFormat) -> _CallPatterns:
    def parts(marker: str) -> list[str]:
        return [part.strip() for part in _BRACKET_BEFORE_TAG.split(marker) if part.strip()]

    heads = _OBJECT_HEADS if tool_format.is_object else tool_format.heads
    in_section = not (tool_format.opener and tool_format.opener in tool_format.separator)
    tail, closer = parts(tool_format.tails[0]), parts(tool_format.closer)
    trailers = [*tail, *closer, *(parts(tool_format.separator) if in_section else ())]
    last = closer if in_section else tail
    return _CallPatterns(
        [loosely(head + ("" if tool_format.arguments else "{")) for head in heads],
        [loosely(part) for part in sorted(trailers, key=len, reverse=True)],
        loosely(last[-1]) if last else None,
        in_section,
    )


class _CutShort(Exception):
    """The text has ended in what was to be a call."""


class OutputParser:
    """For one sample. With no markup, all of its text is text."""

    def __init__(self, markup: Markup | None, starts_in_reasoning: bool = False) -> None:
        self._reader = _Reader(markup, starts_in_reasoning) if markup else None

    @property
    def called(self) -> bool:
        """Whether there was a call, and the text has not ended inside its arguments."""
        return bool(self._reader and self._reader.called)

    def read(self, text: str, finish_reason: str | None) -> list[Piece]:
        """The pieces that this text completes. Neighbours of one kind are joined."""
        if self._reader:
            return self._reader.read(text, finish_reason)
        return [Text(text)] if text else []


class _Reader:
    def __init__(self, markup: Markup, starts_in_reasoning: bool) -> None:
        self._markup, self._format = markup, markup.tool_format
        self._patterns = _call_patterns(markup.tool_format)
        self._scanner = Scanner()
        self._steps = self._answer(starts_in_reasoning)
        self._pieces: list[tuple[Piece, list[str]]] = []
        self._held: list[str] = []
        """Blanks and markers: dropped if a call follows, and otherwise text."""
        self._count = 0
        self._after_call = self.called = False

    def read(self, text: str, finish_reason: str | None) -> list[Piece]:
        scanner = self._scanner
        scanner.feed(text)
        scanner.ended = bool(finish_reason)
        scanner.truncated = scanner.ended and (self._markup.has_stops or finish_reason == "length")
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return [p if isinstance(p, CallStart) else replace(p, text="".join(texts)) for p, texts in pieces]

    def _answer(self, starts_in_reasoning: bool) -> Reading[None]:
        scanner, markup = self._scanner, self._markup
        opener = [loosely(markup.reasoning.opener)]
        if markup.strips:
            yield from scanner.run(_BLANKS, len)
        found = yield from scanner.match(opener)
        if scanner.cut and scanner.truncated and markup.strips:
            return
        if found or starts_in_reasoning:
            yield from self._reasoning(found[0] if found else "")
        try:
            yield from self._text_and_calls()
        except _CutShort:
            return
        rest = scanner.take()
        if not (self._after_call or (rest and scanner.truncated)):
            self._emit(Text(""), "".join(self._held) + rest)

    def _reasoning(self, opener: str) -> Reading[None]:
        scanner, markup = self._scanner, self._markup
        if not markup.separates:
            self._say(self._shown(opener))
            self._say(self._shown((yield from scanner.until([markup.reasoning.closer], self._say)) or ""))
            return
        yield from scanner.run(_BLANKS, len)
        if not (yield from scanner.until([markup.reasoning.closer], self._think)):
            self._think(scanner.take() * (not scanner.truncated))
        self._held.clear()
        yield from scanner.run(_BLANKS, len)

    def _text_and_calls(self) -> Reading[None]:
        scanner, markup, tool_format = self._scanner, self._markup, self._format
        markers = list(markup.reasoning.answer_markers)
        if markup.functions and tool_format.anywhere:
            markers.append(tool_format.opener)
        while True:
            if markup.functions and not tool_format.anywhere:
                yield from self._leading_calls()
            if not (marker := (yield from scanner.until(markers, self._say))):
                return
            if marker == tool_format.opener:
                self._held.append(marker)
                yield from self._calls()

    def _leading_calls(self) -> Reading[None]:
        if opener := self._format.opener:
            found = yield from self._expect([loosely(opener)])
            self._held.append(found[0] if found else "")
        yield from self._calls()

    def _calls(self) -> Reading[None]:
        patterns = self._patterns
        if self._format.lead.strip() and (found := (yield from self._expect([loosely(self._format.lead)]))):
            self._held.append(found[0])
            if (yield from self._expect([loosely(self._format.closer)])):
                self._held.clear()
                return
        if not (yield from self._call()):
            self._release()
            return
        while self._after_call:
            if patterns.in_section and (yield from self._call()):
                continue
            found = (yield from self._expect(patterns.trailers)) if self._after_call else None
            if not found or (patterns.last_trailer and found.re is patterns.last_trailer.whole):
                return

    def _call(self) -> Reading[bool]:
        scanner, syntax, functions = self._scanner, self._format.arguments, self._markup.functions
        head = yield from self._expect(self._patterns.heads, leave=0 if syntax else 1)
        if not head:
            return self._format.is_object and (yield from self._whole_object())
        self._start_call(head["name"])
        schema = functions[head["name"]].schema
        try:
            if isinstance(syntax, Tags):
                yield from TagReader(syntax, scanner, self._write).read(schema)
            elif isinstance(syntax, Literals):
                yield from LiteralReader(syntax, scanner, self._write).read(schema)
            elif not (yield from scanner.brackets(self._write)):
                raise Unfinished
        except Unfinished:
            raise _CutShort from None
        self.called = True
        if self._format.is_object:
            yield from scanner.brackets(len, depth=1)
        return True

    def _whole_object(self) -> Reading[bool]:
        """A call whose keys are in another order is parsed when it is complete."""
        scanner, is_tagged = self._scanner, self._format.anywhere
        arguments_first = yield from self._expect(_ARGUMENTS_FIRST, leave=None)
        if not (arguments_first or (yield from scanner.match(_NAME_FIRST, leave=None))):
            return False
        parts: list[str] = []
        is_whole = yield from scanner.brackets(parts.append)
        if not is_whole and (arguments_first or is_tagged) and (scanner.truncated or self._after_call):
            raise _CutShort
        try:
            call = limits.parse_json("".join(parts), "a call")
        except InvalidArgument:
            call = None
        name = arguments = None
        if isinstance(call, dict):
            # With no tags around it, an object that has a name and no arguments is an answer.
            absent: object = {} if is_tagged else None
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters", absent))
        if not (
            isinstance(name, str) and name in self._markup.functions and isinstance(arguments, dict | str)
        ):
            self._say("".join(parts))
            return False
        self._start_call(name)
        is_text = isinstance(arguments, str)
        self._write(
            str(arguments).encode(errors="backslashreplace").decode() if is_text else to_json(arguments)
        )
        self.called = True
        return True

    def _expect(self, patterns: list[Pattern], leave: int | None = 0) -> Reading[re.Match[str] | None]:
        """Match a part of a call."""
        scanner = self._scanner
        found = yield from scanner.match(patterns, self._markup.functions, leave=leave)
        if not found and scanner.cut and (scanner.truncated or self._after_call):
            raise _CutShort
        return found

    def _start_call(self, name: str) -> None:
        # Mistral's templates accept only ids of nine letters and digits.
        self._pieces.append((CallStart(self._count, secrets.token_hex(5)[:9], name), []))
        self._count += 1
        self._held.clear()
        self._after_call, self.called = True, False

    def _write(self, arguments: str) -> None:
        self._emit(Arguments(self._count - 1, ""), arguments)

    def _think(self, text: str) -> None:
        self._emit(Reasoning(""), self._without_last_blanks(text))

    def _say(self, text: str) -> None:
        if text := self._without_last_blanks(text) if self._markup.functions else text:
            self._after_call = False
            self._emit(Text(""), text)

    def _release(self) -> None:
        """What was held is no start of a call."""
        held, self._held = "".join(self._held), []
        self._say(held)

    def _without_last_blanks(self, text: str) -> str:
        """They wait for what follows."""
        if not (stripped := text.rstrip()):
            self._held.append(text)
            return ""
        held, self._held = "".join(self._held), [text[len(stripped) :]]
        return held + stripped

    def _shown(self, marker: str) -> str:
        for special in self._markup.hidden:
            marker = marker.replace(special, "")
        return marker

    def _emit(self, kind: Piece, text: str) -> None:
        if text and self._pieces and self._pieces[-1][0] == kind:
            self._pieces[-1][1].append(text)
        elif text:
            self._pieces.append((kind, [text]))
