"""From the gate to the scheduler: a request's tokens, grammar and adapter are got ready off the loop."""

from collections.abc import Callable
from concurrent.futures import Future

from bulkhead.engine.adapter_files import AdapterFile
from bulkhead.engine.intake import Intake, Prepared
from bulkhead.engine.lanes import Lane, Lanes, guarded
from bulkhead.engine.request import Request
from bulkhead.errors import BulkheadError, Cancelled
from bulkhead.prompts import Chat

_LONG_PROMPT = 1 << 16


def _lane(request: Request) -> Lane:
    if request.params.structured_outputs:
        return "grammar"
    if isinstance(request.prompt, Chat):
        return "chat"
    return "long" if len(request.prompt) > _LONG_PROMPT or request.params.bad_words else "text"


class Reception:
    def __init__(
        self,
        intake: Intake,
        lanes: Lanes,
        ready: Callable[[Request, Prepared, AdapterFile | None], None],
        failed: Callable[[Request, BulkheadError], None],
    ) -> None:
        self._intake, self._lanes, self._ready, self._failed = intake, lanes, ready, failed

    def receive(self, request: Request, reading: Future[AdapterFile] | None) -> None:
        def prepared(result: Prepared | BulkheadError) -> None:
            if isinstance(result, BulkheadError):
                self._failed(request, result)
            elif reading is None:
                self._ready(request, result, None)
            else:
                reading.add_done_callback(
                    lambda read: self._lanes.call(adapted, (result, guarded(read.result)))
                )

        def adapted(results: tuple[Prepared, AdapterFile | BulkheadError]) -> None:
            if isinstance(results[1], BulkheadError):
                self._failed(request, results[1])
            else:
                self._ready(request, results[0], results[1])

        self._lanes.run(_lane(request), lambda: self._prepare(request), prepared)

    def _prepare(self, request: Request) -> Prepared:
        prompt = request.prompt
        if request.ended:
            raise Cancelled
        if request.embeds:
            return Prepared(self._intake.prepare_embedding(prompt), 1, frozenset(), [])
        return self._intake.prepare(prompt, request.params)
