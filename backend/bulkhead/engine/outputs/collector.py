"""Two ways to wait for a listener's items: many requests on a thread, or one stream in a coroutine.

Neither wait needs a deadline of its own. The engine gives every request a last item, whatever fails.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from tqdm import tqdm

from bulkhead import limits
from bulkhead.answer_size import AnswerSize, too_far_behind
from bulkhead.engine.request import Listener
from bulkhead.errors import BulkheadError, Overloaded
from bulkhead.outputs import RequestOutput


def collect(
    total: int,
    start: Callable[[int, Listener], str],
    abort: Callable[[str], None],
    window: int,
    progress: bool,
    return_errors: bool,
) -> list[Any]:
    """Run `total` requests, at most `window` at a time and no faster than the queue takes them."""
    results: list[Any] = [None] * total
    arrivals: SimpleQueue[tuple[int, RequestOutput | BulkheadError]] = SimpleQueue()
    open_ids: dict[int, str] = {}
    started = tokens = 0

    def arrive(index: int, item: RequestOutput | BulkheadError) -> None:
        arrivals.put((index, item))

    try:
        with tqdm(total=total, unit="prompt", disable=not progress) as bar:
            for _ in range(total):
                while started < total and len(open_ids) < window and arrivals.empty():
                    try:
                        open_ids[started] = start(started, partial(arrive, started))
                    except BulkheadError as error:
                        if isinstance(error, Overloaded) and open_ids:
                            break
                        arrive(started, error)
                    started += 1
                index, item = arrivals.get()
                open_ids.pop(index, None)
                results[index] = item
                if isinstance(item, RequestOutput):
                    tokens += sum(len(sample.token_ids) for sample in item.outputs)
                    bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
                elif not return_errors:
                    raise item if total == 1 else type(item)(f"prompt {index}: {item.reason}")
                bar.update()
    finally:
        for request_id in open_ids.values():
            abort(request_id)
    return results


class OutputCollector:
    """Holds one output at most: a later one is merged into it, up to the limit on an answer's size."""

    def __init__(self, abort: Callable[[str], None] | None = None) -> None:
        """`abort` stops the work for a reader that has fallen too far behind."""
        self._abort = abort
        self._size = AnswerSize()
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._filled = asyncio.Event()
        self._output: RequestOutput | None = None
        self._error: BulkheadError | None = None
        self.ended = False

    def put(self, item: RequestOutput | BulkheadError) -> None:
        with self._lock:
            self.ended = isinstance(item, BulkheadError) or item.finished
            if self._error:
                return
            if isinstance(item, BulkheadError):
                self._error = item
            elif self._output is None:
                self._output, self._size = item, AnswerSize().add_output(item)
            elif self._size.add_output(item).sent_bytes <= limits.MAX_ANSWER_BYTES:
                return self._output.extend(item)
            else:
                self._error = too_far_behind()
                if self._abort:
                    self._abort(item.request_id)
        # The reader's loop may be gone.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._filled.set)

    async def get(self) -> RequestOutput:
        while True:
            self._filled.clear()
            with self._lock:
                output, self._output, error = self._output, None, self._error
            if output:
                return output
            if error:
                raise error
            await self._filled.wait()
