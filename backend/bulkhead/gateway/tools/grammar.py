"""The Lark grammar, in llguidance's dialect, that enforces a request's rules for tool calls."""

import json
import re
from collections.abc import Mapping

from bulkhead.chat_formats.lark import ANY_TEXT, Lark, quote, text_unlike, without
from bulkhead.chat_formats.reasoning import ReasoningFormat
from bulkhead.chat_formats.tools import PROMPTED, TOOL_FORMATS, ToolFormat
from bulkhead.errors import InvalidArgument
from bulkhead.gateway.fields import Body, label_schema
from bulkhead.gateway.tools.definitions import Function, ToolDefinitions
from bulkhead.limits import MAX_GRAMMAR_BYTES
from bulkhead.tool_calls import SYNTAX_KEY
from bulkhead.values import show

# As chat templates write JSON. With fixed whitespace a model cannot waste its tokens on it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLAIN_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_TYPES = ("string", "integer", "number", "boolean", "array", "object")
# So many outlines of this size stay within the limit of a grammar.
_MAX_OUTLINES, _MAX_OUTLINE_CHARS = 64, 1024


def tool_call_grammar(
    definitions: ToolDefinitions,
    tool_format: ToolFormat,
    reasoning: ReasoningFormat,
    answer_schema: Body | None,
    special_tokens: Mapping[str, int],
) -> str:
    """For what follows any reasoning. `answer_schema` is for an answer that is not a call."""
    lark = Lark("r", special_tokens)
    outlines = tool_format is PROMPTED and len(definitions.functions) <= _MAX_OUTLINES
    by_arguments: dict[str, list[str]] = {}
    for name, function in definitions.functions.items():
        schema = _schema(name, function, definitions.required, outlines)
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
    # Some put one after the last call too. If only another call could follow it, a model would never stop.
    closer = lark.marker(tool_format.closer) if tool_format.closer else breaks
    space = '" "?' * tool_format.may_space
    after_opener = lark.rule(f"{space} {lark.marker(tool_format.lead)} {call} {more} {closer}")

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
            if tool_format.lead == "[":
                # This is how some models say that no function fits. A forced call would do harm.
                after_opener = lark.any_of(after_opener, lark.marker(tool_format.lead + tool_format.closer))
            forms[0] = f"{lark.until(_free_text(tool_format), tool_format.opener)} {after_opener}"
    source = f"start: {' | '.join(forms)}\n{lark}"
    if len(source) > MAX_GRAMMAR_BYTES:
        raise InvalidArgument(
            f"the schemas that the model would be held to are over the limit of {MAX_GRAMMAR_BYTES:,} bytes; "
            "send fewer tools, or set tool_choice to auto and strict to false"
        )
    return source


def _free_text(tool_format: ToolFormat) -> str:
    """A small model would repeat the tags of our own tool prompt."""
    return " & ".join(map(without, ("<tools", "</tool", "<tool_r"))) if tool_format is PROMPTED else ANY_TEXT


def _text(lark: Lark, tool_format: ToolFormat) -> str:
    """An answer in which the parser finds no call."""
    if tool_format.anywhere:
        return lark.rule(f"{_free_text(tool_format)} & {without(tool_format.opener)}", terminal=True) + "?"
    if not tool_format.opener:
        return lark.rule(without(re.split(r"(?<=>)", tool_format.heads[0])[0]), terminal=True) + "?"
    starts = rf"/\s*/ ({quote(tool_format.opener)} | {quote(tool_format.heads[0][0])}) {ANY_TEXT}"
    return lark.rule(text_unlike(starts), terminal=True) + "?"


def _schema(name: str, function: Function, required: bool, outlines: bool) -> Body:
    schema = function.schema
    if not (function.strict or required):
        return label_schema(_outline(schema) if outlines else {"type": "object"}, "a function", strict=False)
    # A plain list of parameters is meant to be complete, though as a schema it lets a model invent more.
    if _is_plain(schema):
        schema = schema | {"additionalProperties": False}
    return label_schema(schema, f"the function {show(name)}", function.strict)


def _outline(schema: Body) -> Body:
    """Only the parameters' names and types, which keep a small model from copying the schema into its call.

    The client has not asked for its schema to be enforced, so nothing in it may cause a refusal.
    """
    if (
        not _is_plain(schema)
        or sum(len(json.dumps(key)) + 16 for key in schema["properties"]) > _MAX_OUTLINE_CHARS
    ):
        return {"type": "object"}
    kinds = {key: isinstance(part, dict) and part.get("type") for key, part in schema["properties"].items()}
    named = {key: {"type": kind} if kind in _TYPES else {} for key, kind in kinds.items()}
    required = [key for key in named if key in schema.get("required", [])]
    return {"type": "object", "properties": named, "required": required, "additionalProperties": False}


def _is_plain(schema: Body) -> bool:
    named, needed = schema.get("properties"), schema.get("required", [])
    keys = schema.keys() - (
        {"additionalProperties"} if schema.get("additionalProperties") is False else set()
    )
    plain = keys <= _PLAIN_KEYS and isinstance(named, dict) and isinstance(needed, list)
    return plain and all(isinstance(key, str) and key in schema["properties"] for key in needed)


def _json(schema: Body) -> str:
    """Each schema is a document of its own, so that its `$ref`s keep their meaning."""
    return "%json " + json.dumps(
        schema | {"x-guidance": _LAYOUT | {"lenient": schema["x-guidance"]["lenient"]}}
    )
