"""What surrounds the choices of a completion or a chat completion."""

import secrets
import time

from msgspec.json import encode

from bulkhead.gateway.fields import Body, flag, read_object
from bulkhead.gateway.replies import Usage


class Envelope:
    def __init__(self, id_prefix: str, kind: str, model: str, body: Body) -> None:
        known = ("include_usage", "continuous_usage_stats", "include_obfuscation")
        options = read_object("stream_options", body.get("stream_options", {}), *known)
        self._final_usage = flag(options, "include_usage")
        self._running_usage = flag(options, "continuous_usage_stats")
        response_id = f"{id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": response_id, "object": kind, "created": int(time.time()), "model": model}
        self._prefix = b"data: " + encode(self._head)[:-1] + b',"choices":['
        self._suffix = b',"usage":null}\n\n' if self._final_usage else b"}\n\n"

    def whole(self, choices: object, usage: Usage) -> Body:
        return self._head | {"choices": choices, "usage": _usage(usage)}

    def event(self, choice: bytes, usage: Usage, more: Body | None = None) -> bytes:
        """The hot path: all but the choice is encoded already."""
        suffix = _usage_suffix(usage) if self._running_usage else self._suffix
        return b"%b%b]%b%b" % (self._prefix, choice, b"," + encode(more)[1:-1] if more else b"", suffix)

    def last_events(self, usage: Usage) -> bytes:
        return (
            self._prefix + b"]" + _usage_suffix(usage) if self._final_usage else b""
        ) + b"data: [DONE]\n\n"


def _usage_suffix(usage: Usage) -> bytes:
    return b',"usage":%b}\n\n' % encode(_usage(usage))


def _usage(usage: Usage) -> Body:
    found: Body = {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    if usage.reasoning_tokens:
        found["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return found
