"""What the gateway and the engine both know of tool calls."""

from typing import Any

from bulkhead.errors import InvalidArgument
from bulkhead.limits import parse_json

SOURCE_KEY = "x-bulkhead-source"
"""In a schema from the gateway: whose it is, in the words of the gateway's client."""
SYNTAX_KEY = "x-bulkhead-syntax"
"""In the same: the format of arguments that are not written as JSON."""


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
