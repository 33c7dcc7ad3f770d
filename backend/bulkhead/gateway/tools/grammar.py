"""The Lark grammar, in llguidance's dialect, that enforces a request's rules for tool calls."""

import json
import re
from collections.abc import Mapping

from bulkhead.chat_formats.lark import ANY_TEXT, Lark, quote, text_unlike, without
from bulkhead.chat_formats.reasoning import ReasoningFormat
from bulkhead.chat_formats.tools import TOOL_FORMATS, ToolFormat
from bulkhead.errors import InvalidArgument
from bulkhead.gateway.fields import Body, label_schema
from bulkhead.gateway.tools.definitions import Function, ToolDefinitions
from bulkhead.limits import MAX_GRAMMAR_BYTES
from bulkhead.tool_calls import SYNTAX_KEY
from bulkhead.values import show

# As chat templates write JSON. With fixed whitespace a model cannot waste its tokens on it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLAIN_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def tool_call_grammar(
    definitions: ToolDefinitions,
    tool_format: ToolFormat,
    reasoning: ReasoningFormat,
    answer_schema: Body | None,
    special_tokens: Mapping[str, int],
) -> str:
    """For what follows any reasoning. `answer_schema` is for an answer that is not a call."""
    lark = Lark("r", special_tokens)
    by_arguments: dict[str, list[str]] = {}
    for name, function in definitions.functions.items():
        schema = _schema(name, function, definitions.required)
        if tool_format.arguments:
            known_as = next(key for key, each in TOOL_FORMATS.items() if each is tool_format)
            schema[SYNTAX_KEY] = {"format": known_as, "special_tokens": special_tokens}
        by_arguments.setdefault(lark.rule(_json(schema)), []).append(name)
    calls = [
        f"{lark.marker(head, name=lark.any_of(*map(quote, names)))} {arguments}"
        for arguments, names in by_arguments.items()
        for head in tool_format.heads
    ]
    call = lark.rule(f"{lark.any_of(*calls)} {lark.any_of(*map(lark.marker, tool_format.tails))}")
    # Templates of one format differ in the line breaks between calls.
    between = tool_format.separator.lstrip("\n")
    breaks = '"\\n"{0,2}' * (between != tool_format.separator)
    more = f"({breaks} {lark.marker(between)} {call})*" * (definitions.parallel and tool_format.parallel)
    after_opener = lark.rule(
        f"{lark.marker(tool_format.lead)} {call} {more} {lark.marker(tool_format.closer)}"
    )

    opener = lark.marker(tool_format.opener)
    if opener and not tool_format.anywhere:
        # As one lexeme, since text may start as it does.
        opener = lark.any_of(lark.until('""', tool_format.opener), "")
    forms = [f"{opener} {after_opener}"]
    if not definitions.required:
        answer = lark.rule(_json(answer_schema)) if answer_schema is not None else _text(lark, tool_format)
        closer = lark.any_of(lark.marker(reasoning.answer_closer), "")
        forms.append(f"{lark.marker(reasoning.answer_opener)} {answer} {closer}")
        if answer_schema is None and tool_format.anywhere:
            forms[0] = f"{lark.until(ANY_TEXT, tool_format.opener)} {after_opener}"
    source = f"start: {' | '.join(forms)}\n{lark}"
    if len(source) > MAX_GRAMMAR_BYTES:
        raise InvalidArgument(
            f"the schemas that the model would be held to are over the limit of {MAX_GRAMMAR_BYTES:,} bytes; "
            "send fewer tools, or set tool_choice to auto and strict to false"
        )
    return source


def _text(lark: Lark, tool_format: ToolFormat) -> str:
    """An answer in which the parser finds no call."""
    if tool_format.anywhere:
        return lark.rule(without(tool_format.opener), terminal=True) + "?"
    if not tool_format.opener:
        return lark.rule(without(re.split(r"(?<=>)", tool_format.heads[0])[0]), terminal=True) + "?"
    starts = rf"/\s*/ ({quote(tool_format.opener)} | {quote(tool_format.heads[0][0])}) {ANY_TEXT}"
    return lark.rule(text_unlike(starts), terminal=True) + "?"


def _schema(name: str, function: Function, required: bool) -> Body:
    if not (function.strict or required):
        return label_schema({"type": "object"}, "a function", strict=False)
    # A plain list of parameters is meant to be complete, though as a schema it lets a model invent more.
    schema = function.schema
    named, needed = schema.get("properties"), schema.get("required", [])
    plain = schema.keys() <= _PLAIN_KEYS and isinstance(named, dict) and isinstance(needed, list)
    if plain and all(isinstance(key, str) and key in schema["properties"] for key in needed):
        schema = schema | {"additionalProperties": False}
    return label_schema(schema, f"the function {show(name)}", function.strict)


def _json(schema: Body) -> str:
    """Each schema is a document of its own, so that its `$ref`s keep their meaning."""
    return "%json " + json.dumps(
        schema | {"x-guidance": _LAYOUT | {"lenient": schema["x-guidance"]["lenient"]}}
    )
