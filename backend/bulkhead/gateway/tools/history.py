"""Earlier calls and their results, in the form that a model's template needs."""

import hashlib
import re
from collections.abc import Iterator

from bulkhead import limits, values
from bulkhead.chat_formats.tools import FIELDS, ToolFormat, fill
from bulkhead.gateway.fields import Body
from bulkhead.gateway.tools.writer import write_calls
from bulkhead.tool_calls import read_arguments


def calls_of(key: str, message: Body) -> Iterator[tuple[str, str, Body]]:
    """The id, the function and the arguments of each."""
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list):
        raise values.wrong(f"{key}.tool_calls", "a list", calls)
    for call in calls:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict):
            raise values.wrong(f"each entry of {key}.tool_calls", "an object with a function", call)
        arguments = read_arguments(function.get("arguments"))
        yield str(call.get("id")), str(function.get("name")), arguments if isinstance(arguments, dict) else {}


def parts_of(key: str, message: Body) -> list[object]:
    content = message.get("content")
    if content is None and (message["role"] in ("assistant", "tool") or "tool_calls" in message):
        return []
    if not isinstance(content, str | list):
        raise values.wrong(f"{key}.content", "a string or a list of parts", content)
    return list(content) if isinstance(content, list) else [content] * bool(content)


def with_calls_as_text(key: str, message: Body, tool_format: ToolFormat) -> Body:
    if not (calls := [(name, arguments) for _, name, arguments in calls_of(key, message)]):
        return message
    limits.check_nesting([arguments for _, arguments in calls], "the chat")
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": [*parts_of(key, message), write_calls(tool_format, calls)]}


def with_native_ids(messages: list[Body], tool_format: ToolFormat) -> list[Body]:
    """Mistral's templates refuse an id of another form, and Kimi reads the function's name from it."""
    renamed: dict[str, str] = {}
    changed, count = [], 0
    for at, message in enumerate(messages):
        calls = []
        for index, (given, name, _) in enumerate(calls_of(f"messages[{at}]", message)):
            digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]
            short = given if re.fullmatch(FIELDS["$id"], given) else digest
            renamed[given] = fill(tool_format.call_id, id=short, index=count + index, name=name)
            calls.append(message["tool_calls"][index] | {"id": renamed[given]})
        count += len(calls)
        own: Body = {"tool_calls": calls} if calls else {}
        if (answered := str(message.get("tool_call_id"))) in renamed and message["role"] == "tool":
            own["tool_call_id"] = renamed[answered]
        changed.append(message | own)
    return changed
