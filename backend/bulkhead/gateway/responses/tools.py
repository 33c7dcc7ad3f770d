"""The tools of a Responses request, each as a function of chat completions."""

import re
from dataclasses import dataclass

from bulkhead import values
from bulkhead.chat_formats.tools import NAME
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.gateway import fields
from bulkhead.gateway.fields import Body
from bulkhead.gateway.tools.definitions import read_object_schema

CUSTOM_ARGUMENT = "input"
"""A custom tool takes free text. The model sees a function with this one parameter."""


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    namespace: str | None
    custom: bool


def function_name(key: str, item: Body, namespace: object = None) -> str:
    """What the model calls the tool that `item` defines, calls or chooses."""
    name, namespace = fields.read_text(f"{key}.name", item.get("name")), item.get("namespace", namespace)
    return name if namespace is None else f"{fields.read_text(f'{key}.namespace', namespace)}.{name}"


class Toolset:
    def __init__(self) -> None:
        self._functions: list[Body] = []
        self._tools: dict[str, Tool] = {}

    def find(self, function: str) -> Tool:
        return self._tools.get(function) or Tool(function, None, custom=False)

    def add(self, key: str, tools: object, namespace: str | None = None) -> None:
        for where, tool in fields.read_objects(key, tools):
            kind = tool.get("type", "function")
            if kind == "namespace" and namespace is None:
                self.add(f"{where}.tools", tool.get("tools"), function_name(where, tool))
                continue
            if kind not in ("function", "custom"):
                raise _hosted(where, kind)
            if "function" in tool and "name" not in tool:
                raise InvalidArgument(
                    f"{where} has a chat completion's form; move the keys of its function up one level"
                )
            name = function_name(where, tool, namespace)
            if not re.fullmatch(NAME, name):
                raise values.wrong(f"{where}.name", "1 to 128 letters, digits and the signs _ . : / -", name)
            function = _as_function(where, tool) if kind == "custom" else tool
            read_object_schema(f"{where}.parameters", function.get("parameters", {}))
            kept = {
                each: function[each] for each in ("description", "parameters", "strict") if each in function
            }
            self._functions.append({"type": "function", "function": {"name": name} | kept})
            self._tools[name] = Tool(tool["name"], namespace, kind == "custom")

    def as_chat_fields(self, body: Body) -> Body:
        choice = body.get("tool_choice", "auto")
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            tools = [_chosen(*each) for each in fields.read_objects("tool_choice.tools", choice.get("tools"))]
            choice = {
                "type": "allowed_tools",
                "allowed_tools": {"mode": choice.get("mode", "auto"), "tools": tools},
            }
        elif isinstance(choice, dict):
            choice = _chosen("tool_choice", fields.as_object("tool_choice", choice))
        parallel = fields.flag(body, "parallel_tool_calls", True)
        return {"tools": self._functions, "tool_choice": choice, "parallel_tool_calls": parallel}


def _chosen(key: str, choice: Body) -> Body:
    if choice.get("type") not in ("function", "custom"):
        raise _hosted(key, choice.get("type"))
    return {"type": "function", "function": {"name": function_name(key, choice)}}


def _as_function(key: str, custom: Body) -> Body:
    form = fields.as_object(f"{key}.format", custom.get("format", {}))
    text = "The tool's whole input, as plain text."
    if form.get("type") == "grammar":
        text += f" It must follow this {form.get('syntax')} grammar:\n{form.get('definition')}"
    parameters = {
        "type": "object",
        "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": text}},
        "required": [CUSTOM_ARGUMENT],
    }
    return {"description": custom.get("description", ""), "parameters": parameters}


def _hosted(key: str, kind: object) -> Unsupported:
    return Unsupported(
        f"{key} has the type {values.show(kind)}, and hosted and built-in tools are not supported; "
        "remove it, or offer it as a function that your program runs"
    )
