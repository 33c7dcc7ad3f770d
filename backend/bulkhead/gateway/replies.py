"""What every API's answers share: one JSON object or server-sent events, and the limit on their size."""

from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bulkhead import limits
from bulkhead.answer_size import answer_bytes, too_large
from bulkhead.client import Chunk
from bulkhead.errors import BulkheadError, Unavailable
from bulkhead.gateway.api_errors import ApiError, api_error_for
from bulkhead.gateway.fields import Body

STREAM_START = {
    "type": "http.response.start",
    "status": 200,
    "headers": [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
    ],
}


@dataclass(slots=True)
class Usage:
    input_tokens: int = 0
    cached_tokens: int = 0
    """A part of `input_tokens`."""
    output_tokens: int = 0
    reasoning_tokens: int = 0
    """A part of `output_tokens`. It is known only at the end."""

    def add_prompt(self, first: Chunk) -> None:
        self.input_tokens += first.num_input_tokens
        self.cached_tokens += first.num_cached_tokens


def json_response(content: object, status: int = 200) -> Response:
    return Response(encode(content), status, media_type="application/json")


def named_event(event: Body) -> bytes:
    """As Responses and Messages send it: its `type` is also its name."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


class EventStream(Response):
    """The status waits for the first write, even an empty one, so that a refused request never gets a 200.

    An error after that reaches `Middleware`, which sends what `error_event` makes of it. So does a refusal
    whose code is among `streamed_refusals`.
    """

    def __init__(
        self,
        writes: AsyncGenerator[bytes, None],
        error_event: Callable[[ApiError], bytes],
        streamed_refusals: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._writes, self._error_event, self._streamed_refusals = writes, error_event, streamed_refusals

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["open_request"].error_event = self._error_event
        started = False
        try:
            async with aclosing(self._writes) as writes:
                async for data in writes:
                    if not started:
                        started = True
                        await send(dict(STREAM_START))
                    if data:
                        await send({"type": "http.response.body", "body": data, "more_body": True})
        except BulkheadError as error:
            if not started and api_error_for(error).code in self._streamed_refusals:
                await send(dict(STREAM_START))
            raise
        await send({"type": "http.response.body", "body": b""})


def check_size(size: int) -> None:
    """The model's own check sees one prompt at a time, and counts an echoed prompt only once."""
    if size > limits.MAX_ANSWER_BYTES:
        raise too_large("ask for fewer prompts, samples or logprobs at a time")


def chunk_size(chunk: Chunk) -> int:
    text = tokens = entries = 0
    for sample in chunk.samples:
        text += len(sample.text)
        tokens += sample.num_tokens
        if sample.logprobs:
            entries += len(sample.logprobs) * len(sample.logprobs[0])
    # Each sample may repeat what follows.
    if scored := chunk.prompt_logprobs:
        entries += len(chunk.samples) * len(scored) * len(scored[-1] or ())
    if chunk.input_token_ids:
        tokens += len(chunk.samples) * len(chunk.input_token_ids)
    return answer_bytes(text, tokens, entries)


def ended_early() -> Unavailable:
    return Unavailable("the server ended the request before its last token; try again")
