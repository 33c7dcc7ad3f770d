"""The functions that a request lets the model call."""

import re
from dataclasses import dataclass

from bulkhead import values
from bulkhead.chat_formats.tools import NAME
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.gateway.fields import Body, flag, read_object

MAX_TOOLS = 512
_FUNCTION_KEYS = ("name", "description", "parameters", "strict", "return")
# They tell other servers how to cache or load a tool. Here every tool is shown in full.
_HINTS = ("cache_control", "defer_loading")


@dataclass(frozen=True, slots=True)
class Function:
    schema: Body
    strict: bool


@dataclass(frozen=True, slots=True)
class ToolDefinitions:
    functions: dict[str, Function]
    required: bool
    parallel: bool
    restricted: bool = False
    """The model is shown more functions than these."""

    @property
    def needs_grammar(self) -> bool:
        strict = any(function.strict for function in self.functions.values())
        return self.required or self.restricted or strict or not self.parallel


def read_tools(body: Body) -> ToolDefinitions | None:
    """None if the model may call nothing."""
    functions = _read_functions(body.get("tools", []))
    choice = body.get("tool_choice", "auto")
    parallel = flag(body, "parallel_tool_calls", True)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        return _read_allowed(choice, functions, parallel)
    if isinstance(choice, dict):
        return ToolDefinitions(_chosen("tool_choice", choice, functions), required=True, parallel=False)
    choice = values.one_of("none", "auto", "required")("tool_choice", choice)
    if choice == "required" and not functions:
        raise InvalidArgument("tool_choice is required and there are no tools; add one")
    return (
        ToolDefinitions(functions, choice == "required", parallel) if functions and choice != "none" else None
    )


def _read_allowed(choice: Body, functions: dict[str, Function], parallel: bool) -> ToolDefinitions | None:
    key = "tool_choice.allowed_tools"
    given = read_object("tool_choice", choice, "type", "allowed_tools").get("allowed_tools")
    given = read_object(key, given, "mode", "tools")
    required = values.one_of("auto", "required")(f"{key}.mode", given.get("mode", "auto")) == "required"
    if not isinstance(listed := given.get("tools"), list) or len(listed) > MAX_TOOLS:
        raise values.wrong(f"{key}.tools", f"a list of at most {MAX_TOOLS}", listed)
    allowed: dict[str, Function] = {}
    for at, tool in enumerate(listed):
        allowed |= _chosen(f"{key}.tools[{at}]", tool, functions)
    if required and not allowed:
        raise InvalidArgument(f"{key} requires a call and lists no tools; add one")
    return ToolDefinitions(allowed, required, parallel, len(allowed) < len(functions)) if allowed else None


def _chosen(key: str, value: object, functions: dict[str, Function]) -> dict[str, Function]:
    name = _function_of(key, value, *_FUNCTION_KEYS)["name"]
    if name not in functions:
        raise InvalidArgument(f"{key} names {values.show(name)}, which is not among tools")
    return {name: functions[name]}


def read_object_schema(key: str, schema: object) -> Body:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise values.wrong(key, "the JSON schema of an object", schema)
    return schema


def _read_functions(tools: object) -> dict[str, Function]:
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise values.wrong("tools", f"a list of at most {MAX_TOOLS}", tools)
    functions = {}
    for at, tool in enumerate(tools):
        given = _function_of(f"tools[{at}]", tool, *_FUNCTION_KEYS)
        if given["name"] in functions:
            raise InvalidArgument(f"tools has two functions named {values.show(given['name'])}; rename one")
        schema = given.get("parameters") or {"additionalProperties": False}
        schema = read_object_schema(f"tools[{at}].function.parameters", schema)
        functions[given["name"]] = Function(schema | {"type": "object"}, flag(given, "strict"))
    return functions


def _function_of(key: str, value: object, *known: str) -> Body:
    _check_type(key, value)
    function = read_object(key, value, "type", "function", *_HINTS).get("function")
    _check_type(f"{key}.function", function)
    function = read_object(f"{key}.function", function, "type", *_HINTS, *known)
    name = function.get("name")
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise values.wrong(f"{key}.function.name", "1 to 128 letters, digits and the signs _ . : / -", name)
    return function


def _check_type(key: str, value: object) -> None:
    if isinstance(value, dict) and value.get("type") not in ("function", None):
        raise Unsupported(f"{key} has the type {values.show(value['type'])}; only function is supported")
