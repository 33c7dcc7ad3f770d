"""What the gateway and the engine both know of tool calls."""

from collections.abc import Collection, Mapping
from typing import Any

from bulkhead.errors import InvalidArgument
from bulkhead.limits import parse_json

HERMES_OPENER, HERMES_CLOSER, LLAMA3_OPENER = "<tool_call>", "</tool_call>", "<|python_tag|>"
SOURCE_KEY = "x-bulkhead-source"
"""In a schema from the gateway: whose it is, in the words of the gateway's client."""


def special_markers(added: Mapping[int, str], special_ids: Collection[int]) -> dict[str, int]:
    """The markers of calls that a tokenizer counts as special tokens. No text in a grammar matches those."""
    markers = (HERMES_OPENER, HERMES_CLOSER, LLAMA3_OPENER)
    return {text: token for token, text in added.items() if text in markers and token in special_ids}


def read_arguments(arguments: object) -> Any:
    """OpenAI's clients send an earlier call's arguments as JSON text, and templates expect an object.

    Text that holds none, as of a call that was cut short, must not fail every later turn of the chat.
    """
    if isinstance(arguments, str):
        try:
            parsed = parse_json(arguments, "arguments")
        except InvalidArgument:
            return {}
        return parsed if isinstance(parsed, dict) else {}
    return {} if arguments is None else arguments
