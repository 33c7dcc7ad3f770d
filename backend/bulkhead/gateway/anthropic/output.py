"""From a chat's events to a message's content blocks and its stream of events."""

import json
import secrets
import time
from collections.abc import Collection

from msgspec import Raw

from bulkhead.gateway.anthropic.errors import error_event
from bulkhead.gateway.anthropic.signatures import sign
from bulkhead.gateway.api_errors import ApiError
from bulkhead.gateway.chat.events import Delta, Started
from bulkhead.gateway.fields import Body
from bulkhead.gateway.incoming import Incoming
from bulkhead.gateway.replies import Usage, named_event
from bulkhead.gateway.tools.pieces import CallStart, Piece, Reasoning, Text
from bulkhead.tool_calls import read_arguments

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_PING_S = 1.0


class MessageOutput:
    def __init__(
        self, incoming: Incoming, max_tokens: int, omits_thinking: bool, streamed_tools: Collection[str]
    ) -> None:
        """The input of other tools than `streamed_tools` is held until it is whole, and then checked."""
        self._omits_thinking, self._streamed_tools = omits_thinking, streamed_tools
        self._max_model_len, self._max_tokens = incoming.card.max_model_len, max_tokens
        self._blocks: list[Body] = []
        self._stop: Body = {"stop_reason": None, "stop_sequence": None}
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self._head["model"] = incoming.target.id
        self._usage = Usage()
        self._open: Body | None = None
        self._texts: list[str] = []
        self._held = False
        self._next_ping = 0.0
        self._events: list[bytes] = []

    def start(self, started: Started) -> bytes:
        self._usage = started.usage
        return named_event({"type": "message_start", "message": self.whole()})

    def advance(self, delta: Delta) -> bytes:
        if not self._max_tokens:
            self._usage.output_tokens, self._stop["stop_reason"] = 0, "max_tokens"
            return b""
        for piece in delta.pieces:
            self._add(piece)
        if delta.finish_reason:
            self._note_stop(_STOP_REASONS[delta.finish_reason], delta.sample.stop_reason)
        # A client gives up on a silent stream.
        if not self._events and (now := time.monotonic()) > self._next_ping:
            self._next_ping = now + _PING_S
            self._emit("ping")
        return self._take_events()

    def end(self, usage: Usage) -> bytes:
        self._close()
        self._emit("message_delta", delta=self._stop, usage=_usage(usage))
        self._emit("message_stop")
        return self._take_events()

    def whole(self) -> Body:
        return {**self._head, "content": self._blocks, **self._stop, "usage": _usage(self._usage)}

    def fail(self, error: ApiError) -> bytes:
        return error_event(error)

    def _note_stop(self, reason: str, stop_string: str | None) -> None:
        usage = self._usage
        full = usage.input_tokens + usage.output_tokens >= self._max_model_len
        if reason == "max_tokens" and full and usage.output_tokens != self._max_tokens:
            reason = "model_context_window_exceeded"
        elif reason == "end_turn" and stop_string:
            reason, self._stop["stop_sequence"] = "stop_sequence", stop_string
        self._stop["stop_reason"] = reason

    def _add(self, piece: Piece) -> None:
        if isinstance(piece, CallStart):
            block = {"type": "tool_use", "id": piece.id, "name": piece.name, "input": {}}
            return self._begin(block, held=piece.name not in self._streamed_tools)
        kind = self._open["type"] if self._open else None
        if isinstance(piece, Text) and kind != "text":
            self._begin({"type": "text", "text": ""}, held=False)
        elif isinstance(piece, Reasoning) and kind != "thinking":
            self._begin({"type": "thinking", "thinking": "", "signature": ""}, held=self._omits_thinking)
        self._texts.append(piece.text)
        if not self._held:
            self._emit_text(piece.text)

    def _begin(self, block: Body, held: bool) -> None:
        self._close()
        self._open, self._texts, self._held = block, [], held
        self._emit("content_block_start", index=len(self._blocks), content_block=block)

    def _close(self) -> None:
        if (block := self._open) is None:
            return
        text, index = "".join(self._texts), len(self._blocks)
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            block |= {"thinking": "" if self._held else text, "signature": sign(text, self._held)}
            delta = {"type": "signature_delta", "signature": block["signature"]}
            self._emit("content_block_delta", index=index, delta=delta)
        else:
            checked = _checked_input(text)
            block["input"] = Raw(checked)
            if self._held:
                self._emit_text(checked)
        self._emit("content_block_stop", index=index)
        self._blocks.append(block)
        self._open = None

    def _emit_text(self, text: str) -> None:
        assert self._open
        kind, key = _DELTAS[self._open["type"]]
        self._emit("content_block_delta", index=len(self._blocks), delta={"type": kind, key: text})

    def _emit(self, name: str, /, **content: object) -> None:
        self._events.append(named_event({"type": name, **content}))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _checked_input(arguments: str) -> str:
    """A tool's input must be an object. One that is empty lets the tool tell the model what is missing."""
    try:
        text = json.dumps(read_arguments(arguments), ensure_ascii=False, allow_nan=False)
        text.encode()
    except ValueError:
        return "{}"
    return text


def _usage(usage: Usage) -> Body:
    """Anthropic's `input_tokens` leaves out those from the cache."""
    found: Body = {
        "input_tokens": usage.input_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
    }
    if usage.reasoning_tokens:
        found["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
    return found
