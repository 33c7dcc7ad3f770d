"""The rules of a JSON schema for a string, as Lark terminals for the same string with no quotes around it."""

import re
from collections.abc import Iterator

from bulkhead.chat_formats.lark import ANY_TEXT, regex
from bulkhead.engine.structured_output.narrowing import Schema

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "[0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4}){7}",
    "uri": "[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
RULES = ("minLength", "maxLength", "format", "pattern")
_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
# JSON Schema's classes are ASCII, and Rust's are not.
_REWRITTEN = {"\\d": "[0-9]", "\\w": "[0-9A-Za-z_]", "\\/": "/", "\n": "\\n"}


def bare_string(schema: Schema) -> str:
    """A format that is not in `FORMATS` is passed over."""
    terms = [ANY_TEXT]
    if "minLength" in schema or "maxLength" in schema:
        terms.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if schema.get("format") in FORMATS:
        terms.append(regex(FORMATS[schema["format"]]))
    if "pattern" in schema:
        terms.append(f"({' | '.join(map(_anywhere, _alternatives(schema['pattern'])))})")
    return " & ".join(terms[1:] or terms)


def _alternatives(pattern: str) -> Iterator[list[str]]:
    depth = 0
    parts: list[str] = []
    for part in _PATTERN_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            yield parts
            parts = []
        else:
            parts.append(_REWRITTEN.get(part) or part.replace("\\/", "/"))
    yield parts


def _anywhere(parts: list[str]) -> str:
    """A schema's pattern may match any part of a string, and a terminal must match all of it."""
    body = "".join(part for part in parts if part not in ("^", "$"))
    start, end = ("" if anchor in parts else "(?s:.*)" for anchor in "^$")
    return regex(f"{start}(?:{body}){end}")
