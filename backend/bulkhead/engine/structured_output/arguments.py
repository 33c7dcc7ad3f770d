"""From a function's JSON schema to Lark rules for arguments that are not written as JSON.

This runs in the sandbox process. Whatever part of a value is JSON is left to llguidance.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from bulkhead.chat_formats.lark import ANY_TEXT, Lark, quote, regex
from bulkhead.chat_formats.tools import BARE_KEY, FIELDS, TOOL_FORMATS, Literals, Tags
from bulkhead.engine.structured_output.bare_strings import FORMATS, RULES, bare_string
from bulkhead.engine.structured_output.narrowing import ANNOTATIONS, Schema, target
from bulkhead.engine.structured_output.schemas import adapt, cannot_enforce
from bulkhead.tool_calls import SOURCE_KEY, SYNTAX_KEY

_TYPES = ("string", "number", "boolean", "null", "object", "array")
_NOT_ENFORCED = ("patternProperties", "minProperties", "maxProperties")
_DEFINITIONS = ("$defs", "definitions")
_MAX_DEPTH = 32
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""


def argument_rules(name: str, schema: Schema) -> str:
    """The rule `name`, and those that it uses."""
    syntax, source = schema.pop(SYNTAX_KEY), schema[SOURCE_KEY]
    lark = Lark(name, syntax["special_tokens"])
    rules = _Rules(lark, TOOL_FORMATS[syntax["format"]].arguments, adapt(schema), source)
    lark.define(name, lark.any_of(*(rules.members(each, "") for each in rules.branches(schema, ""))))
    return str(lark)


class _Rules:
    def __init__(self, lark: Lark, syntax: Tags | Literals | None, root: Schema, source: str) -> None:
        assert syntax
        self._lark, self._syntax, self._root, self._source = lark, syntax, root, source
        self._nested: dict[str, str] = {}

    def branches(self, node: Any, field: str, depth: int = 0) -> Iterator[Schema]:
        """Schemas with one type each and no reference or union, that together allow what `node` does."""
        if node is False or depth > _MAX_DEPTH:
            return
        node = node if isinstance(node, dict) else {}
        key = next((key for key in ("$ref", "allOf", "anyOf", "oneOf", "enum") if key in node), None)
        rest = {name: value for name, value in node.items() if name != key}
        if key:
            parts = [target(node[key], self._root)] if key == "$ref" else node[key]
            if key == "enum":
                parts = [{"const": value} for value in parts]
            elif key == "allOf":
                parts = [self._merge(field, *parts)]
            for part in parts:
                if part is not False:
                    yield from self.branches(self._merge(field, rest, part), field, depth + 1)
            return
        listed = node.get("type", _TYPES)
        kinds = [listed] if isinstance(listed, str) else listed
        if "const" not in node:
            yield from (node | {"type": kind} for kind in kinds)
        elif (kind := _type_of(node["const"])) in kinds or (kind == "number" and "integer" in kinds):
            yield {"type": kind, "const": node["const"]}

    def members(self, schema: Schema, field: str) -> str:
        """An object's keys and values, without what encloses them."""
        lark, syntax = self._lark, self._syntax
        if "const" in schema:
            named = {key: {"const": value} for key, value in schema["const"].items()}
            schema = {"properties": named, "required": list(named), "additionalProperties": False}
        for keyword in schema.keys() & _NOT_ENFORCED:
            self._pass_over(field, f"the keyword {keyword!r}")
        others, required = schema.get("additionalProperties", True), schema.get("required", [])
        named = schema.get("properties", {})
        named = named | {key: others for key in required if key not in named}
        key_form = FIELDS["$key"] if isinstance(syntax, Tags) else BARE_KEY
        separator = lark.marker(syntax.separator) if isinstance(syntax, Literals) else ""
        # `first` is for when no member has been written yet, and `rest` for after one.
        first = rest = ""
        if others is not False:
            key = regex(key_form) + (f" & ~({' | '.join(map(quote, named))})" if named else "")
            member = self._member(lark.rule(key, terminal=True), others, f"{field}.*".lstrip("."))
            rest = lark.rule(f"({separator} {member})*")
            first = lark.rule(f"({member} {rest})?")
        is_sorted = isinstance(syntax, Literals) and not syntax.pythonic
        for key in reversed(sorted(named, key=str.lower) if is_sorted else list(named)):
            inner = f"{field}.{key}".lstrip(".")
            if not re.fullmatch(key_form, key):
                self._pass_over(inner, "a name with signs that mark the arguments")
            elif member := self._member(quote(key), named[key], inner):
                optional = key not in required
                first = lark.any_of(f"{member} {rest}", *[first] * optional)
                rest = lark.rule(f"({separator} {member}){'?' * optional} {rest}")
        return first

    def _member(self, key: str, node: Any, field: str) -> str:
        """Empty if the schema allows no value."""
        lark, syntax = self._lark, self._syntax
        if isinstance(syntax, Tags):
            forms = [self._tagged(syntax, key, each, field) for each in self.branches(node, field)]
            return lark.rule(f"{lark.any_of(*forms)} {lark.marker(syntax.after)}") if forms else ""
        value = self._literals(syntax, node, field)
        return value and lark.rule(f"{key} {lark.marker(syntax.assign)} {value}")

    def _tagged(self, syntax: Tags, key: str, schema: Schema, field: str) -> str:
        lark, kind = self._lark, schema["type"]
        names = syntax.types[:1] if kind == "string" else syntax.types[1:]
        label = lark.any_of(*map(quote, names)) if names else ""
        opener = lark.marker(syntax.opener + syntax.padding, key=key, type=label)
        closer = lark.marker(syntax.padding + syntax.closer, key=key)
        if kind == "string":
            text = lark.until(self._string(schema, field), syntax.closer, syntax.padding, key=key)
            return f"{opener} {text}"
        if syntax.item and kind == "object":
            value = self._once(schema, partial(self.members, schema, field))
        elif syntax.item and kind == "array":
            item = partial(self._member, quote(syntax.item), field=f"{field}[]")
            value = self._once(schema, partial(self._items, schema, item, ""))
        else:
            # Some templates print Python's constants, and their models have learned those.
            value = self._json(schema, pythonic=not syntax.types)
        return f"{opener} {value} {closer}"

    def _literals(self, syntax: Literals, node: Any, field: str) -> str:
        forms = [self._literal(syntax, each, field) for each in self.branches(node, field)]
        return self._lark.any_of(*forms) if forms else ""

    def _literal(self, syntax: Literals, schema: Schema, field: str) -> str:
        lark, kind = self._lark, schema["type"]
        if syntax.pythonic and kind == "string":
            return lark.any_of(self._json(schema), *self._single_quoted(schema, field))
        if syntax.pythonic or kind not in ("string", "object", "array"):
            return self._json(schema, pythonic=True)
        if kind == "string":
            return (
                f"{lark.marker(syntax.quotes[0])} {lark.until(self._string(schema, field), syntax.quotes[0])}"
            )
        if kind == "object":
            return f'"{{" {self._once(schema, partial(self.members, schema, field))} "}}"'
        item = partial(self._literals, syntax, field=f"{field}[]")
        return f'"[" {self._once(schema, partial(self._items, schema, item, quote(syntax.separator)))} "]"'

    def _single_quoted(self, schema: Schema, field: str) -> list[str]:
        """With rules for its text, only a string that needs no escapes. Any other fits in double quotes."""
        if not schema.keys() & {"const", *RULES}:
            return [_SINGLE_QUOTED]
        if schema.get("format", "date") not in FORMATS or re.search(r"['\\\n]", schema.get("const", "")):
            return []
        body = rf"({self._string(schema, field)}) & /[^'\\\x00-\x1f]*/"
        return [self._lark.rule(f'"\'" ({body}) "\'"', terminal=True)]

    def _items(self, schema: Schema, item: Callable[[Any], str], separator: str) -> str:
        fixed, others = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(others, list):
            fixed, others = others, schema.get("additionalItems", True)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if "const" in schema:
            fixed, others = [{"const": value} for value in schema["const"]], False
            least = len(fixed)
        each = item(others)
        leading = [item(node) for node in fixed or [others] * bool(each)][:most]
        rules = ""
        if each and (most is None or most > len(leading)):
            top = "" if most is None else most - len(leading)
            rules = f"({separator} {each}){{{max(least - len(leading), 0)},{top}}}"
        for at in reversed(range(len(leading))):
            rules = self._lark.rule(f"({separator * bool(at)} {leading[at]} {rules}){'?' * (at >= least)}")
        return rules

    def _once(self, schema: Schema, body: Callable[[], str]) -> str:
        """A schema may hold itself."""
        key = json.dumps(schema)
        if key not in self._nested:
            self._nested[key] = name = self._lark.reserve()
            self._lark.define(name, body())
        return self._nested[key]

    def _string(self, schema: Schema, field: str) -> str:
        if "const" in schema:
            return quote(schema["const"])
        if schema.get("format", "date") not in FORMATS:
            self._pass_over(field, f"the format {schema['format']!r}")
        return bare_string(schema) if schema.keys() & RULES else ANY_TEXT

    def _json(self, schema: Schema, pythonic: bool = False) -> str:
        root = self._root
        document = {key: value for key, value in schema.items() if key not in (*ANNOTATIONS, *_DEFINITIONS)}
        if '"$ref"' in (text := json.dumps(document)):
            # A reference may lead anywhere in the function's schema, so all of that goes along.
            text = json.dumps(document | {"$defs": {"root": root}})
            text = text.replace('"$ref": "#', '"$ref": "#/$defs/root')
        rule = self._lark.rule(f"%json {json.dumps(json.loads(text) | {'x-guidance': root['x-guidance']})}")
        if not pythonic or schema["type"] not in _PYTHON_CONSTANTS:
            return rule
        constants = quote(repr(schema["const"])) if "const" in schema else _PYTHON_CONSTANTS[schema["type"]]
        return self._lark.any_of(rule, constants)

    def _merge(self, field: str, *parts: Any) -> Schema:
        """A schema with the rules of all."""
        merged: Schema = {}
        for part in parts:
            for key, value in part.items() if isinstance(part, dict) else ():
                old: Any = merged.get(key, value)
                if key == "required":
                    value = list(dict.fromkeys([*old, *value]))
                elif key == "properties":
                    both = {
                        k: {"allOf": [old[k], value[k]]} for k in value if old.get(k, value[k]) != value[k]
                    }
                    value = old | value | both
                elif key == "type" and old != value:
                    value = _shared_types(old, value)
                elif old != value and key not in ANNOTATIONS:
                    self._pass_over(field, f"two values for {key}")
                merged[key] = value
        return merged

    def _pass_over(self, field: str, what: str) -> None:
        if not self._root["x-guidance"]["lenient"]:
            raise cannot_enforce(self._source, field, what, "this model's calls are not JSON, so remove it")


def _type_of(value: object) -> str:
    kinds = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}
    return kinds.get(type(value), "number")


def _shared_types(*listed: str | list[str]) -> list[str]:
    first, second = ({kinds} if isinstance(kinds, str) else set(kinds) for kinds in listed)
    first, second = (kinds | {"integer"} if "number" in kinds else kinds for kinds in (first, second))
    return sorted(first & second)
