"""Threads for the work that must stay off the loop. Each kind has its own, so that none delays another."""

import asyncio
import logging
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, TypeVar

from bulkhead.errors import BulkheadError

log = logging.getLogger("bulkhead")
Result = TypeVar("Result")
Lane = Literal["text", "long", "chat", "grammar", "mask"]
_THREADS: dict[Lane, int] = {"text": 1, "long": 1, "chat": 1, "grammar": 2, "mask": 1}


def guarded(work: Callable[[], Result]) -> Result | BulkheadError:
    try:
        return work()
    except BulkheadError as error:
        # The traceback would keep the request's prompt alive in a cycle.
        return error.with_traceback(None)
    except Exception as error:
        # The message is left out of the log, as it may quote a prompt.
        log.error(
            "%s in a request:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
        )
        return BulkheadError(f"{type(error).__name__}: {error}")


def in_background(work: Callable[[], Result]) -> "asyncio.Future[Result]":
    """For a download, which cannot be cancelled and must not hold up the exit."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="bulkhead-fetch", daemon=True).start()
    return asyncio.wrap_future(future)


class Lanes:
    """Their queues hold at most one item for each open request or sample."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pools = {
            lane: ThreadPoolExecutor(threads, f"bulkhead-{lane}") for lane, threads in _THREADS.items()
        }
        self._closed = False

    def run(
        self, lane: Lane, work: Callable[[], Result], then: Callable[[Result | BulkheadError], None]
    ) -> None:
        """`then` runs on the loop."""
        self._pools[lane].submit(lambda: self.call(then, guarded(work)))

    def call(self, action: Callable[[Result], None], argument: Result) -> None:
        if not self._closed:
            self._loop.call_soon_threadsafe(action, argument)

    def close(self) -> None:
        self._closed = True
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
