"""Joins a request's Triton response sender to the engine that runs the request."""

import itertools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bulkhead import limits
from bulkhead.answer_size import AnswerSize, too_large
from bulkhead.errors import BulkheadError
from bulkhead.outputs import RequestOutput
from bulkhead.server import responses
from bulkhead.server.config import FIRST_RESPONSE_ONLY
from bulkhead.server.inputs import ECHO_ADVICE, ResponseFormat

if TYPE_CHECKING:
    from bulkhead.engine.engine import Engine

_numbers = itertools.count()
_BYTES_PER_TOKEN = 8


class TritonConnection:
    """It keeps the sender and not the request, whose tensors would hold on to shared memory."""

    __slots__ = ("_engine", "_response_format", "_sender", "held_bytes", "request_id", "waits_for_text")

    def __init__(self, sender: Any, engine: "Engine", response_format: ResponseFormat) -> None:
        self._sender, self._engine, self._response_format = sender, engine, response_format
        # Clients may leave out their own ids, or repeat them.
        self.request_id = f"triton-{next(_numbers)}"
        self.waits_for_text = response_format.waits_for_text
        self.held_bytes = len(response_format.echo_text or b"")

    def echo_bytes(self, output: RequestOutput) -> int:
        each = self.held_bytes or _BYTES_PER_TOKEN * len(output.prompt_token_ids)
        return each * len(output.outputs) if self._response_format.echo else 0

    def send(self, output: RequestOutput) -> None:
        if echo := self._echo(output):
            size = AnswerSize(len(echo) * len(output.outputs)).add_output(output)
            if size.sent_bytes > limits.MAX_ANSWER_BYTES:
                raise too_large(ECHO_ADVICE)
        responses.send_output(self._sender, output, self._response_format, echo)
        if not (output.finished or FIRST_RESPONSE_ONLY.isdisjoint(returns := self._response_format.returns)):
            later = tuple(name for name in returns if name not in FIRST_RESPONSE_ONLY)
            self._response_format = replace(self._response_format, returns=later)

    def fail(self, error: BulkheadError) -> None:
        responses.send_error(self._sender, error)

    def is_cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def abort(self) -> None:
        self._engine.abort(self.request_id)

    def _echo(self, output: RequestOutput) -> bytes:
        if not self._response_format.echo:
            return b""
        if self._response_format.echo_text is not None:
            return self._response_format.echo_text
        try:
            return self._engine.detokenize(output.prompt_token_ids).encode()
        except BulkheadError:
            # Dummy weights may come with no tokenizer, and then there is no text at all.
            return b""
