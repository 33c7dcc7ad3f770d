"""Reads a text that is still arriving.

Each method is a generator that yields when it cannot decide without more text. A parser made of them
reads like one for a whole text, and its result does not depend on how the text was chunked.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterable
from functools import cache
from typing import NamedTuple, TypeAlias, TypeVar

from bulkhead.chat_formats.tools import FIELDS

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink = Callable[[str], object]

_BLANKS = r"\s{0,64}"
_ATOM = re.compile(r"\$(?:name|key|type|id|index)|\S")
_SIGNS = re.compile(r"""[\\"'<{}\[\]]""")
# Wider than what a grammar allows, and true of each start of a field too.
_READ_FIELDS = FIELDS | {"$id": "[A-Za-z0-9_-]{1,64}"}


class Pattern(NamedTuple):
    whole: re.Pattern[str]
    start: re.Pattern[str]
    """Matches all of a text that more text could make a match, or a longer one."""


@cache
def loosely(marker: str) -> Pattern:
    """The marker with any blanks before it, around its punctuation, and where it has some."""
    atoms, end, previous = [], 0, ""
    for found in _ATOM.finditer(marker):
        atom = found[0]
        if not previous or found.start() > end or atom in "<{}[]:," or previous in "{:,>":
            atoms.append(_BLANKS)
        atoms.append(f"(?P<{atom[1:]}>{_READ_FIELDS[atom]})" if atom in FIELDS else re.escape(atom))
        end, previous = found.end(), atom
    if previous in FIELDS:
        atoms.append(r"[\s<]")
    start = "".join(rf"(?:{atom}|\Z)" for atom in atoms)
    if previous in FIELDS:
        atoms[-1] = f"(?={atoms[-1]})"
    return Pattern(re.compile("".join(atoms)), re.compile(start))


class Scanner:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self.ended = False
        self.truncated = False
        """A limit or a stop rule may have ended the text."""
        self.cut = False
        """The text has ended inside what the latest `match` looked for."""

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def take(self, count: int | None = None) -> str:
        """So many characters, or all that there are."""
        taken = self._text[self._at : None if count is None else self._at + count]
        self._at += len(taken)
        return taken

    def peek(self, count: int = 1) -> Reading[str]:
        """Fewer characters only at the end of the text."""
        while len(self._text) - self._at < count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def run(self, chars: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Pass on all that `chars`, a repeated class of characters, matches."""
        while (yield from self.peek()) and (found := chars.match(self._text, self._at)):
            sink(self.take(len(found[0])))

    def match(
        self, patterns: Iterable[Pattern], names: Collection[str] = (), *, leave: int | None = 0
    ) -> Reading[re.Match[str] | None]:
        """Take the first pattern that is next, but for its last `leave` characters. None takes nothing."""
        self.cut = False
        for pattern in patterns:
            while True:
                if found := pattern.whole.match(self._text, self._at):
                    if "name" in pattern.whole.groupindex and found["name"] not in names:
                        break
                    self._at = self._at if leave is None else found.end() - leave
                    return found
                if not (begun := pattern.start.fullmatch(self._text, self._at)):
                    break
                if self.ended:
                    name = (begun.groupdict().get("name") or "").rstrip("0123456789").removesuffix(":")
                    self.cut |= any(known.startswith(name) for known in names or [""])
                    break
                yield
        return None

    def until(self, markers: Collection[str], sink: Sink) -> Reading[str | None]:
        """Pass on the text before the first marker, and take that. At the end, a marker's start is left."""
        while True:
            text, at = self._text, self._at
            end, marker = len(text), None
            for each in markers:
                if (found := text.find(each, at, end + len(each) - 1)) >= 0:
                    end, marker = found, each
            for each in () if marker else markers:
                found = text.find(each[0], max(at, len(text) - len(each) + 1), end)
                while found >= 0 and not each.startswith(text[found:]):
                    found = text.find(each[0], found + 1, end)
                end = end if found < 0 else found
            if end > at:
                sink(self.take(end - at))
            if marker or self.ended:
                self._at += len(marker or "")
                return marker
            yield

    def brackets(self, sink: Sink, depth: int = 0, quotes: str = '"') -> Reading[bool]:
        """Pass on JSON until it is `depth` levels further out. False if the text ends before that.

        A model may forget a brace and go on to a tag, so that ends it too.
        """
        quote = ""
        while (yield from self.peek()):
            if not (found := _SIGNS.search(self._text, self._at)):
                sink(self.take())
                continue
            sink(self.take(found.start() - self._at))
            sign = found[0]
            if sign == "<" and not quote:
                return True
            sink(self.take(1))
            if quote and sign == "\\":
                sink(self.take(len((yield from self.peek()))))
            elif sign in quotes and quote in ("", sign):
                quote = "" if quote else sign
            elif not quote and sign in "{}[]":
                depth += 1 if sign in "{[" else -1
                if not depth:
                    return True
        return False
