"""What a chat yields, streamed or not: `Started`, a `Delta` for each advance of a sample, and `Usage`."""

from dataclasses import dataclass
from typing import Literal, Protocol

from bulkhead.client import Sample
from bulkhead.gateway.api_errors import ApiError
from bulkhead.gateway.fields import Body
from bulkhead.gateway.replies import Usage
from bulkhead.gateway.tools.pieces import Piece

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Started:
    usage: Usage
    """The pipeline keeps it up to date."""
    prompt_token_ids: list[int] | None


@dataclass(slots=True)
class Delta:
    index: int
    pieces: list[Piece]
    """Reasoning, text and calls, in the order of the model's text."""
    finish_reason: FinishReason | None
    sample: Sample
    """The tokens, logprobs and stop string behind them."""


class Translation(Protocol):
    """One API's form of one answer. The first three return server-sent events, which only a stream sends."""

    def start(self, started: Started) -> bytes: ...

    def advance(self, delta: Delta) -> bytes: ...

    def end(self, usage: Usage) -> bytes: ...

    def whole(self) -> Body:
        """After `end`, if it does not stream."""

    def fail(self, error: ApiError) -> bytes:
        """The last events of a stream that has begun."""
