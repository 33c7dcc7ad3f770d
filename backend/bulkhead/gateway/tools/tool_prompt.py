"""Tools, calls and results as plain messages, for a chat template that would leave them out.

Small models repeat whatever markup they are shown. So a result comes in words, with no tags, and the
example of a call is one that the grammar does not let them copy.
"""

import json

from bulkhead.chat_formats.tools import ToolFormat
from bulkhead.gateway.fields import Body
from bulkhead.gateway.tools.history import calls_of, parts_of, with_calls_as_text
from bulkhead.gateway.tools.writer import write_calls

_INSTRUCTIONS = """You can call these functions:
<tools>{tools}</tools>

When one of them helps with the user's request, reply with the call and nothing else. Take its arguments \
from the request. If the request has nothing to do with them, do not call any. A call has this form:
{example}"""
_RESULT = "The function {name} returned:"
# Any mention of a further call makes a small model repeat its last one.
_AFTER_RESULTS = "That step is over. If nothing is left to do, tell me the outcome in your own words."


def as_plain_messages(messages: list[Body], tools: list[Body] | None, tool_format: ToolFormat) -> list[Body]:
    """The instructions go into the first message, since not every template has a system role."""
    plain: list[Body] = []
    names: dict[str, str] = {}
    for at, message in enumerate(messages):
        key = f"messages[{at}]"
        names |= {call_id: name for call_id, name, _ in calls_of(key, message)}
        if message["role"] != "tool":
            message = with_calls_as_text(key, message, tool_format)
            plain.append(message | {"content": parts_of(key, message)})
            continue
        # Some templates insist that roles alternate.
        if not at or messages[at - 1]["role"] != "tool":
            plain.append({"role": "user", "content": []})
        name = names.get(str(message.get("tool_call_id")), "that you called")
        plain[-1]["content"] += [_RESULT.format(name=name), *(parts_of(key, message) or [""])]
        if at + 1 == len(messages) or messages[at + 1]["role"] != "tool":
            plain[-1]["content"].append(_AFTER_RESULTS)
    if tools:
        example = write_calls(tool_format, [("<its name>", {})]).replace("{}", "{<its arguments>}")
        text = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False), example=example)
        first = plain[0]["content"]
        first.insert(len(first) if plain[0]["role"] == "system" else 0, text)
    return plain
