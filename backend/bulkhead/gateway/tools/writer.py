"""Writes calls as the model would, for a template that does not render them."""

import json
from collections.abc import Iterable

from bulkhead.chat_formats.tools import Literals, Tags, ToolFormat, fill
from bulkhead.gateway.fields import Body


def write_calls(tool_format: ToolFormat, calls: Iterable[tuple[str, Body]]) -> str:
    written = (
        fill(tool_format.heads[0], index=index, name=name)
        + _arguments(tool_format.arguments, arguments)
        + tool_format.tails[0]
        for index, (name, arguments) in enumerate(calls)
    )
    return tool_format.opener + tool_format.lead + tool_format.separator.join(written) + tool_format.closer


def _arguments(syntax: Tags | Literals | None, arguments: Body) -> str:
    if isinstance(syntax, Tags):
        return "".join(_tagged(syntax, key, value) for key, value in arguments.items())
    if isinstance(syntax, Literals):
        return syntax.separator.join(
            key + syntax.assign + _literal(syntax, v) for key, v in arguments.items()
        )
    return _json(arguments)


def _tagged(syntax: Tags, key: str, value: object) -> str:
    if syntax.item and isinstance(value, dict):
        text = _arguments(syntax, value)
    elif syntax.item and isinstance(value, list):
        text = "".join(_tagged(syntax, syntax.item, item) for item in value)
    else:
        text = value if isinstance(value, str) else _json(value)
    kinds = {str: 0, bool: 2, type(None): 3, dict: 4, list: 5}
    label = syntax.types[min(kinds.get(type(value), 1), len(syntax.types) - 1)] if syntax.types else ""
    opener, closer = (fill(marker, type=label, key=key) for marker in (syntax.opener, syntax.closer))
    return opener + syntax.padding + text + syntax.padding + closer + syntax.after


def _literal(syntax: Literals, value: object) -> str:
    if syntax.pythonic:
        return repr(value) if isinstance(value, bool | None) else _json(value)
    if isinstance(value, dict):
        return f"{{{_arguments(syntax, value)}}}"
    if isinstance(value, list):
        return f"[{syntax.separator.join(_literal(syntax, item) for item in value)}]"
    return syntax.quotes[0] + value + syntax.quotes[0] if isinstance(value, str) else _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
