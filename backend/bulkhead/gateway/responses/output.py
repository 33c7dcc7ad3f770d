"""From a chat's events to a response's items and its stream of events."""

import json
import secrets
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Raw

from bulkhead.gateway.api_errors import CONTEXT_LENGTH_EXCEEDED, ApiError
from bulkhead.gateway.chat.events import Delta, Started
from bulkhead.gateway.fields import Body
from bulkhead.gateway.openai import logprobs
from bulkhead.gateway.replies import Usage, check_size, named_event
from bulkhead.gateway.responses.tools import CUSTOM_ARGUMENT, Toolset
from bulkhead.gateway.tools.pieces import CallStart, Piece, Reasoning, Text
from bulkhead.tool_calls import read_arguments


@dataclass(frozen=True, slots=True)
class _Kind:
    type: str
    id_prefix: str
    events: str
    """What the names of its text's events start with."""
    key: str
    """Where its text goes, in the item and in the last of those events."""
    part: str | None = None
    """The type of the content part that holds the text, if the item does not."""


_MESSAGE = _Kind("message", "msg", "response.output_text", "text", "output_text")
_REASONING = _Kind("reasoning", "rs", "response.reasoning_text", "text", "reasoning_text")
_FUNCTION = _Kind("function_call", "fc", "response.function_call_arguments", "arguments")
_CUSTOM = _Kind("custom_tool_call", "ctc", "response.custom_tool_call_input", "input")


class _Score(NamedTuple):
    """A token's logprobs. A content part has them with its bytes, and an event without."""

    in_part: Raw
    in_event: Raw


@dataclass(slots=True)
class _OpenItem:
    kind: _Kind
    head: Body
    """All of the item but its text and status."""
    place: Body
    """How an event names it."""
    texts: list[str] = field(default_factory=list)
    scores: list[_Score] = field(default_factory=list)

    def part(self, text: str) -> Body:
        more = (
            {"annotations": [], "logprobs": [each.in_part for each in self.scores]}
            if self.kind is _MESSAGE
            else {}
        )
        return {"type": self.kind.part, "text": text} | more

    def item(self, text: str | None, status: str) -> Body:
        if self.kind.part:
            return self.head | {"status": status, "content": [] if text is None else [self.part(text)]}
        return self.head | {self.kind.key: text or ""} | ({} if self.kind is _CUSTOM else {"status": status})


class ResponseOutput:
    def __init__(self, echo: Body, toolset: Toolset, top_logprobs: int | None) -> None:
        self._toolset, self._top = toolset, top_logprobs
        self._items: list[Body] = []
        self._response: Body = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
        }
        # Several events repeat it. A client's JSON may hold what only the standard encoder can write.
        self._response |= {key: Raw(json.dumps(value)) for key, value in echo.items()}
        self._open: _OpenItem | None = None
        self._events: list[bytes] = []
        self._sequence_number = self._held_bytes = 0
        self._scores: list[_Score] = []
        """Of the tokens that have not reached a message's text."""
        self._cut_short = False

    def start(self, started: Started) -> bytes:
        for name in ("response.created", "response.in_progress"):
            self._emit(name, response=self._response)
        return self._take_events()

    def advance(self, delta: Delta) -> bytes:
        if self._top is not None:
            scores, plain = (
                logprobs.encode_each(delta.sample.logprobs, self._top, each) for each in (True, False)
            )
            self._scores += map(_Score, scores, plain)
            self._held_bytes += sum(map(len, scores + plain))
        # The last event repeats the whole answer, so the limit on its size holds for a stream too.
        self._held_bytes += len(delta.sample.text)
        check_size(self._held_bytes)
        for piece in delta.pieces:
            self._add(piece)
        self._cut_short = delta.finish_reason == "length"
        return self._take_events()

    def end(self, usage: Usage) -> bytes:
        status = "incomplete" if self._cut_short else "completed"
        # An agent asks again if a response has neither a message nor a call.
        if not self._cut_short and (self._open is None or self._open.kind is _REASONING):
            self._begin(_MESSAGE, role="assistant")
        self._close(status)
        self._response |= {"status": status, "usage": _usage(usage)}
        if self._cut_short:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._response["completed_at"] = int(time.time())
        self._emit(f"response.{status}", response=self._response)
        return self._take_events()

    def whole(self) -> Body:
        return self._response

    def fail(self, error: ApiError) -> bytes:
        """Agents read `response.failed`. The official client raises only on an event with an `error`."""
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        if error.code == CONTEXT_LENGTH_EXCEEDED:
            code = error.code
        if not self._sequence_number:
            self._emit("response.created", response=self._response)
        details = error.details()
        failed = {"status": "failed", "error": {"code": code, "message": details["message"]}}
        self._emit("response.failed", response=self._response | failed)
        self._emit(
            "error", code=error.code, message=details["message"], param=details["param"], error=details
        )
        return self._take_events()

    def _add(self, piece: Piece) -> None:
        if isinstance(piece, CallStart):
            tool = self._toolset.find(piece.name)
            namespace = {} if tool.namespace is None else {"namespace": tool.namespace}
            self._begin(_CUSTOM if tool.custom else _FUNCTION, call_id=piece.id, name=tool.name, **namespace)
            return
        kind = self._open.kind if self._open else None
        if isinstance(piece, Text) and kind is not _MESSAGE:
            self._begin(_MESSAGE, role="assistant")
        elif isinstance(piece, Reasoning) and kind is not _REASONING:
            self._begin(_REASONING, summary=[])
        item = self._open
        assert item
        item.texts.append(piece.text)
        if item.kind is _MESSAGE:
            scores, self._scores = self._scores, []
            item.scores += scores
            self._emit(
                f"{item.kind.events}.delta",
                **item.place,
                delta=piece.text,
                logprobs=[each.in_event for each in scores],
            )
        elif item.kind is not _CUSTOM:
            self._emit(f"{item.kind.events}.delta", **item.place, delta=piece.text)

    def _begin(self, kind: _Kind, **head: object) -> None:
        self._close("completed")
        item_id, index = _new_id(kind.id_prefix), len(self._items)
        place = {"item_id": item_id, "output_index": index} | ({"content_index": 0} if kind.part else {})
        item = self._open = _OpenItem(kind, {"id": item_id, "type": kind.type} | head, place)
        self._emit("response.output_item.added", output_index=index, item=item.item(None, "in_progress"))
        if kind.part:
            self._emit("response.content_part.added", **place, part=item.part(""))

    def _close(self, status: str) -> None:
        item, self._open = self._open, None
        if item is None:
            return
        kind, text, more = item.kind, "".join(item.texts), {}
        if kind is _CUSTOM:
            # Its text is inside the JSON of the arguments, so it is known only now.
            text = found if isinstance(found := read_arguments(text).get(CUSTOM_ARGUMENT), str) else text
            text = text.encode(errors="replace").decode()
            self._emit(f"{kind.events}.delta", **item.place, delta=text)
        elif kind is _MESSAGE:
            item.scores += self._scores
            self._scores, more = [], {"logprobs": [each.in_event for each in item.scores]}
        self._emit(f"{kind.events}.done", **item.place, **{kind.key: text}, **more)
        if kind.part:
            self._emit("response.content_part.done", **item.place, part=item.part(text))
        self._items.append(item.item(text, status))
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _emit(self, name: str, /, **content: object) -> None:
        self._events.append(named_event({"type": name, "sequence_number": self._sequence_number, **content}))
        self._sequence_number += 1

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def _usage(usage: Usage) -> Body:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
