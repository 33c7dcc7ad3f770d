"""From each kind of structured output to llguidance's grammar. This runs in the sandbox process."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from bulkhead.engine.structured_output.arguments import argument_rules
from bulkhead.engine.structured_output.narrowing import Schema
from bulkhead.engine.structured_output.schemas import adapt
from bulkhead.engine.structured_output.validation import LIMITS, compile_error
from bulkhead.errors import InvalidArgument
from bulkhead.tool_calls import SOURCE_KEY, SYNTAX_KEY

__all__ = ["LIMITS", "translate"]

# A rule that the gateway has written for a function's arguments, or for an answer.
_SCHEMA_RULE = re.compile(rf'^(\w+): %json (\{{"{SOURCE_KEY}".*)$', re.MULTILINE)
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
# Room for any indentation, but not for a model that would write blanks until its tokens run out.
_JSON_BLANKS = r"[ \t\r\n]{1,40}"
# With forcing, fixed text has to be spelled with one particular run of tokens, which bad_words or
# allowed_token_ids may forbid; and a long fixed text makes each mask take seconds.
_OPTIONS = '%llguidance {"no_forcing": true}'


def translate(kind: str, source: Any) -> str:
    """The grammar, once it has been seen to compile within the sandbox's limits."""
    grammar = _grammar(kind, source, _as_written)
    error = compile_error(grammar)
    if error and (adapted := _grammar(kind, source, adapt)) != grammar:
        grammar, error = adapted, compile_error(adapted)
    if error:
        brief = error if len(error) < 300 else f"{error[:150]} ... {error[-150:]}"
        raise InvalidArgument(f"cannot be used: {brief}")
    return grammar


def _as_written(schema: Schema) -> Schema:
    """Not lenient, since llguidance would then pass over keywords that `adapt` can enforce."""
    schema.pop(SOURCE_KEY, None)
    return schema | {"x-guidance": schema["x-guidance"] | {"lenient": False}}


def _grammar(kind: str, source: Any, prepare: Callable[[Schema], Schema]) -> str:
    try:
        return json.dumps({"grammars": [{"lark_grammar": f"{_lark(kind, source, prepare)}\n{_OPTIONS}\n"}]})
    except (MemoryError, InvalidArgument):
        raise
    except Exception as error:  # The GBNF parser raises plain exceptions.
        raise InvalidArgument(f"is not valid: {error}") from None


def _schema_rule(name: str, schema: Schema, prepare: Callable[[Schema], Schema]) -> str:
    return (
        argument_rules(name, schema)
        if SYNTAX_KEY in schema
        else f"{name}: %json {json.dumps(prepare(schema))}"
    )


def _lark(kind: str, source: Any, prepare: Callable[[Schema], Schema]) -> str:
    if kind == "regex":
        return f"start: /{regex_to_lark(source, 'd')}/"
    if kind == "choice":
        # As one terminal the choices cost the parser one item, however many they are.
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in source)
        return "start: CHOICE\nCHOICE: " + choices.replace("\x7f", "\\u007f")
    if kind == "grammar":
        if _GBNF_RULE.search(source):
            return str(gbnf_to_lark(source))
        return _SCHEMA_RULE.sub(lambda rule: _schema_rule(rule[1], json.loads(rule[2]), prepare), source)
    schema: dict[str, Any] = {"type": "object"} if kind == "json_object" else json.loads(source)
    schema["x-guidance"] = {"whitespace_pattern": _JSON_BLANKS} | schema.get("x-guidance", {})
    return f"start: %json {json.dumps(prepare(schema))}"
