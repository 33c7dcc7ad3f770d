"""Markers in a Lark grammar. No text in one matches a special token, and a model may write either form."""

import json
import re
from collections.abc import Mapping

from bulkhead.chat_formats.tools import FIELDS

ANY_TEXT = "/(?s:.*)/"
# The lexer never backs up, so markers that start alike must be cut into the same lexemes.
_LEXEME = re.compile(r"\$(?:name|key|type|id|index)|[A-Za-z_]+|.", re.DOTALL)


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    return "/" + pattern.replace("/", "\\/") + "/"


def text_unlike(terminal: str) -> str:
    """A complement alone would also match bytes that are no text, such as a special token's."""
    return f"{ANY_TEXT} & ~({terminal})"


def without(text: str) -> str:
    """A terminal for any text that does not hold this one."""
    return text_unlike(f"{ANY_TEXT} {quote(text)} {ANY_TEXT}")


class Lark:
    """A grammar's rules, or some of them, with names that start with `prefix`."""

    def __init__(self, prefix: str, special_tokens: Mapping[str, int]) -> None:
        self._prefix, self._tokens = prefix, special_tokens
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, bool], str] = {}

    def __str__(self) -> str:
        return "\n".join(f"{name}: {body}" for name, body in self._rules.items())

    def reserve(self) -> str:
        """A name for a rule that `define` will give a body, so that the body can use it."""
        name = f"{self._prefix}_{len(self._rules)}"
        self._rules[name] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self._rules[name] = body.strip() or '""'
        return name

    def rule(self, body: str, *, terminal: bool = False) -> str:
        if (body, terminal) not in self._names:
            name = f"{self._prefix}_{len(self._rules)}"
            self._names[body, terminal] = self.define(name.upper() if terminal else name, body)
        return self._names[body, terminal]

    def any_of(self, *bodies: str) -> str:
        return self.rule(" | ".join(body.strip() or '""' for body in bodies))

    def marker(self, text: str, **fields: str) -> str:
        """`fields` has the grammar for `$name` and the like, where not every value will do."""
        parts = []
        for at, part in enumerate(self._special.split(text)):
            spelled = " ".join(
                fields.get(word[1:]) or regex(FIELDS[word]) if word in FIELDS else quote(word)
                for word in _LEXEME.findall(part)
            )
            parts.append(self.any_of(spelled, f"<[{self._tokens[part]}]>") if at % 2 else spelled)
        return " ".join(filter(None, parts))

    def until(self, text: str, closer: str, padding: str = "", **fields: str) -> str:
        """Text that fits the terminal `text` and does not hold `closer`, then `padding` and `closer`.

        The lexer would not know where such a text ends, so the closer is part of its lexeme.
        """
        fixed, sign, rest = closer.partition("$")
        body, after = f"({text} & {without(fixed)})", self.marker(sign + rest, **fields)
        forms = [self.rule(f"{body} {quote(padding + fixed)}", terminal=True)]
        if special := self._special.search(fixed):
            before = self.rule(f"{body} {quote(padding + fixed[: special.start()])}", terminal=True)
            forms.append(f"{before} <[{self._tokens[special[0]]}]> {self.marker(fixed[special.end() :])}")
        return f"{self.any_of(*forms)} {after}"
