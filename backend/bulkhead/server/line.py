"""One request's two ends: Triton's sender and the engine that works on it."""

import itertools
from typing import TYPE_CHECKING, Any

from bulkhead.errors import BulkheadError
from bulkhead.outputs import RequestOutput
from bulkhead.server import responses
from bulkhead.server.inputs import Form

if TYPE_CHECKING:
    from bulkhead.engine.engine import Engine

_numbers = itertools.count()


class TritonLine:
    """It keeps the sender and not the request, whose tensors would hold on to shared memory."""

    __slots__ = ("_engine", "_form", "_sender", "request_id", "waits_for_text")

    def __init__(self, sender: Any, engine: "Engine", form: Form) -> None:
        self._sender, self._engine, self._form = sender, engine, form
        # Clients may leave out their own ids, or repeat them.
        self.request_id = f"triton-{next(_numbers)}"
        self.waits_for_text = form.waits_for_text

    def send(self, output: RequestOutput) -> None:
        responses.send_output(self._sender, output, self._form, self._echo(output))

    def fail(self, error: BulkheadError) -> None:
        responses.send_error(self._sender, error)

    def is_cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def abort(self) -> None:
        self._engine.abort(self.request_id)

    def _echo(self, output: RequestOutput) -> str:
        if not self._form.echo:
            return ""
        if self._form.echo_text is not None:
            return self._form.echo_text
        try:
            return self._engine.detokenize(output.prompt_token_ids)
        except BulkheadError:
            # Dummy weights may come with no tokenizer, and then there is no text at all.
            return ""
