"""Learns what a chat template takes, by rendering small chats with it. This runs in the sandbox process."""

import json
import re
from typing import Any

from bulkhead.chat_formats.reasoning import EFFORTS
from bulkhead.engine.inputs.chat.rendering import render

_NAME, _VALUE, _ID = "bulkhead_probe", "Probeville", "probe0001"
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Its name."}},
    "required": ["city"],
}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "Finds a city.", "parameters": _SCHEMA},
}
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"city": _VALUE}}}
_SYSTEM, _QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where is it?"}
_CALLED = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL], "reasoning": "Look it up."},
    {"role": "tool", "tool_call_id": _ID, "name": _NAME, "content": "North."},
]
_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
)


def probe(template: str, named_tokens: dict[str, str]) -> tuple[dict[str, Any], str]:
    """Some of `ChatTraits`, and a sample of the template's markup."""

    def rendered(messages: list[Any], tools: list[Any] | None = None, **variables: object) -> str | None:
        try:
            return render(
                template, json.dumps({"messages": messages, "tools": tools} | variables), named_tokens
            )
        except MemoryError:
            raise
        except Exception:  # A template that refuses a chat tells nothing by that.
            return None

    def asked(**variables: object) -> str | None:
        return rendered([_QUESTION], None, **variables)

    # A template may have the word and still not read the variable, or read it only in some chats.
    shown = [rendered(messages, [_TOOL]) for messages in ([_QUESTION], [_SYSTEM, _QUESTION])]
    called = rendered(_CALLED, [_TOOL])
    switches = (each for each in _SWITCHES if asked(**{each[0]: each[1]}) != asked(**{each[0]: each[2]}))
    efforts: list[str] = []
    if _VALUE in (asked(reasoning_effort=_VALUE) or ""):
        # It prints whatever it is given, as gpt-oss's does.
        efforts = ["low", "medium", "high"]
    elif "reasoning_effort" in template:
        named = [effort for effort in EFFORTS if re.search(f"['\"]{effort}['\"]", template)]
        efforts = [effort for effort in named if asked(reasoning_effort=effort) is not None]
    traits = {
        "shows_tools": bool(re.search(r"\btools\b", template)) and all(_NAME in (t or _NAME) for t in shown),
        "shows_calls": called is None or _VALUE in called,
        "thinking_switch": next(switches, None),
        "efforts": efforts,
        "takes_budget": asked(thinking_budget=512) != asked(),
    }
    return traits, "".join(text or "" for text in (*shown, called))[: 1 << 18]
