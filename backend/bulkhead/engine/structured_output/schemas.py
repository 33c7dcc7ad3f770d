"""A JSON schema that llguidance refuses, made into one that it takes. This runs in the sandbox process.

llguidance does not say where in a schema it fails, so it is asked about one keyword at a time.
"""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from bulkhead.engine.structured_output.narrowing import ANNOTATIONS, Schema, as_any_of, narrow, target
from bulkhead.engine.structured_output.validation import schema_error
from bulkhead.errors import InvalidArgument
from bulkhead.tool_calls import SOURCE_KEY
from bulkhead.values import show

_BRANCHES = ("anyOf", "oneOf", "allOf")
_NESTED = {*_BRANCHES, "$ref", "$defs", "definitions", "properties", "additionalProperties"}
_NESTED |= {"items", "prefixItems", "additionalItems"}
# To pass over one of these would hide a mistake in the schema, not a gap in llguidance.
_ESSENTIAL = {"type", "enum", "const", "required"}
# Most fields of a large schema are alike.
_probe = lru_cache(maxsize=128)(schema_error)
_REMEDIES = {
    "uniqueItems": "use a list in place of a set",
    "pattern": "write it in Rust's regex syntax, with no look-around, \\b or back-reference",
    "patternProperties": "use patterns that do not overlap and have no look-around",
    "propertyNames": "list the keys as properties",
    "format": "use a pattern in its place",
    "oneOf": "write anyOf, or give each branch a tag of its own",
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), "use a nearer bound"),
}


@dataclass(frozen=True, slots=True)
class _Fault:
    field: str
    problem: str
    passable: bool = False


def adapt(schema: Schema) -> Schema:
    """Changes `schema` in place. If its options say `lenient`, what cannot be enforced is passed over."""
    options = schema["x-guidance"]
    source = schema.pop(SOURCE_KEY, None)
    lenient = options.get("lenient") is True
    if not _error(schema | {"x-guidance": options | {"lenient": False}}):
        return schema
    faults: list[_Fault] = []
    unions = []
    for field, node in _walk(schema):
        if isinstance(node, dict):
            narrow(node, schema)
            faults += _check(field, node, schema, lenient)
            if "oneOf" in node:
                unions.append((field, node))
        elif not isinstance(node, bool):
            faults.append(_Fault(field, f"is {show(node)}, not a schema; write an object with a type"))
    if lenient:
        for _, node in unions:
            as_any_of(node)
    if not (error := _error(schema)):
        return schema
    faults.sort(key=lambda fault: not fault.passable)
    raise _refusal(source, faults[0] if faults else _union_fault(unions, schema, error))


def _walk(root: Schema) -> Iterator[tuple[str, object]]:
    """Each part that is used, under the first field that leads to it. A part may change when it is given."""
    queue: deque[tuple[str, object]] = deque([("", root)])
    seen = set()
    while queue:
        field, node = queue.popleft()
        if id(node) in seen:
            continue
        yield field, node
        if isinstance(node, dict):
            seen.add(id(node))
            queue += _parts(field[-200:], node, root)


def _parts(field: str, node: Schema, root: Schema) -> Iterator[tuple[str, object]]:
    inside = f"{field}." if field else ""
    if (referred := target(node.get("$ref"), root)) is not None:
        yield field, referred
    for keyword, part in node.items():
        if keyword in ("properties", "patternProperties") and isinstance(part, dict):
            for name, each in part.items():
                yield inside + (name if keyword == "properties" else "*"), each
        elif keyword == "additionalProperties":
            yield f"{inside}*", part
        elif keyword in (*_BRANCHES, "items", "prefixItems", "additionalItems"):
            for each in part if isinstance(part, list) else [part]:
                yield field if keyword in _BRANCHES else f"{field}[]", each


def _check(field: str, node: Schema, root: Schema, lenient: bool) -> Iterator[_Fault]:
    """The faults of one level. If `lenient`, it loses the keywords that may be passed over."""
    if str(reference := node.get("$ref")).startswith("#/") and target(reference, root) is None:
        yield _Fault(field, f"refers to {show(reference)}, which does not exist; define it")
    own = {key: value for key, value in node.items() if key not in _NESTED and key not in ANNOTATIONS}
    own = {key: value for key, value in own.items() if not key.startswith(("$", "x-"))}
    for keyword in ("properties", "patternProperties"):
        if isinstance(node.get(keyword), dict):
            own[keyword] = dict.fromkeys(node[keyword], True)
    if not _probe(json.dumps(own)):
        return
    # In this order a keyword is tried together with those that decide what it means.
    kept: Schema = {}
    for keyword in sorted(own, key=lambda key: (key != "type", key not in _ESSENTIAL, key != "properties")):
        error = _probe(json.dumps(kept | {keyword: own[keyword]}))
        if not error:
            kept[keyword] = own[keyword]
        elif "Unsatisfiable" in error:
            # It may stand where another choice is left, and then it is no fault at all.
            if own[keyword] != []:
                rules = ", ".join([*kept, keyword])[:80]
                yield _Fault(field, f"has rules that leave it no value ({rules}); loosen them")
        elif keyword in _ESSENTIAL:
            yield _Fault(field, f"has a wrong value for {keyword} ({error[:80]}); correct it")
        elif lenient:
            del node[keyword]
            if keyword == "patternProperties":
                node.pop("additionalProperties", None)
        else:
            what = (
                f"the format {show(own[keyword])}" if keyword == "format" else f"the keyword {show(keyword)}"
            )
            yield _unenforceable(field, what, _REMEDIES.get(keyword, "remove it"))


def cannot_enforce(source: str, field: str, what: str, remedy: str) -> InvalidArgument:
    return _refusal(source, _unenforceable(field, what, remedy))


def _unenforceable(field: str, what: str, remedy: str) -> _Fault:
    return _Fault(field, f"has {what}, which cannot be enforced; {remedy}", passable=True)


def _union_fault(unions: list[tuple[str, Schema]], root: Schema, error: str) -> _Fault:
    """The first `oneOf`, from the innermost, without which the schema compiles."""
    for field, node in reversed(unions):
        if "oneOf" in node:
            as_any_of(node)
            if not _error(root):
                return _unenforceable(field, "a oneOf whose branches may overlap", _REMEDIES["oneOf"])
    return _Fault("", f"does not compile ({error[:150]}); simplify it")


def _refusal(source: object, fault: _Fault) -> InvalidArgument:
    place = f"the field {fault.field[-80:]!r}" if fault.field else "the schema"
    if isinstance(source, str):
        place += f" of {source[:100]}"
    advice = ", or set strict to false" if source and fault.passable else ""
    return InvalidArgument(f"cannot be used: {place} {fault.problem}{advice}")


def _error(schema: Schema) -> str:
    return schema_error(json.dumps(schema))
