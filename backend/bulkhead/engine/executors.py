"""Threads for the work that must stay off the loop.

Each kind of work has its own threads, and so has each tier of cost within a kind. A job therefore waits
only for jobs that cost about as much as it does.
"""

import asyncio
import logging
import threading
import traceback
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, TypeVar, cast

from bulkhead.engine.inputs.sandbox import NeedsNextTier
from bulkhead.errors import BulkheadError, Unavailable
from bulkhead.limits import SANDBOX_CPU_S

log = logging.getLogger("bulkhead")
Result = TypeVar("Result")
WorkKind = Literal["text", "chat", "grammar", "mask", "image", "catch_up"]

TIER_BYTES = (32 << 10, 512 << 10)
"""The largest input of each tier but the last."""
TIER_CPU_S = (0.25, 0.5, SANDBOX_CPU_S)
"""What a call in each tier's sandbox may take. A small input can be costly too."""
LAST_TIER = len(TIER_BYTES)
# A second thread serves the others while the first finds out that its job is costly.
_THREADS: dict[WorkKind, tuple[int, ...]] = {
    "text": (1, 1, 1),
    "chat": (2, 1, 1),
    "grammar": (2, 1, 1),
    "mask": (1, 1),
    "image": (2, 2),
    "catch_up": (1, 1),
}


def tier_for(size: int) -> int:
    return bisect_left(TIER_BYTES, size)


def guarded(work: Callable[[], Result]) -> Result | BulkheadError:
    try:
        return work()
    except BulkheadError as error:
        # Its traceback and context would keep the request's prompt alive.
        error.__context__ = None
        return error.with_traceback(None)
    except BaseException as error:  # A panic in a Rust library is no `Exception`.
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
        except BaseException as error:
            # asyncio drops a `StopIteration`, and a `SystemExit` would end the loop.
            plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if plain else BulkheadError(f"{type(error).__name__}: {error}"))

    threading.Thread(target=run, name="bulkhead-fetch", daemon=True).start()
    return asyncio.wrap_future(future)


def _resolve(future: "asyncio.Future[Result]", result: Result) -> None:
    if not future.cancelled():
        future.set_result(result)


def _unwrap(result: Result | BulkheadError) -> Result:
    if isinstance(result, BulkheadError):
        raise result
    return result


class Executors:
    """Their queues hold at most one item for each request or sample. A thread starts when it is needed."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pools = {
            (kind, tier): ThreadPoolExecutor(threads, f"bulkhead-{kind}-{tier}")
            for kind, tiers in _THREADS.items()
            for tier, threads in enumerate(tiers)
        }
        self._closed = False

    def submit(
        self,
        kind: WorkKind,
        tier: int,
        work: Callable[[int], Result],
        then: Callable[[Result | BulkheadError], None],
    ) -> None:
        """`work` is told its tier, and moves up by raising `NeedsNextTier`. `then` runs once, on the loop."""

        def attempt() -> Result | NeedsNextTier:
            try:
                return work(tier)
            except NeedsNextTier:
                return NeedsNextTier()

        def attempted(result: Result | NeedsNextTier | BulkheadError) -> None:
            if isinstance(result, NeedsNextTier):
                self.submit(kind, tier + 1, work, then)
            else:
                then(result)

        if self._closed:
            return
        try:
            self._pools[kind, tier].submit(lambda: self._call_on_loop(attempted, guarded(attempt)))
        except RuntimeError as error:
            # Python stops all pools once the main thread ends, before it closes an engine that was left open.
            if "shutdown" not in str(error):
                raise
            self._call_on_loop(then, Unavailable("the program's main thread has ended"))

    async def run(self, kind: WorkKind, tier: int, work: Callable[[int], Result]) -> Result:
        """As `submit`. If this is cancelled, work that has not begun is skipped and freed at once."""
        wanted: Callable[[int], Result] | None = work
        done: asyncio.Future[Any] = self._loop.create_future()
        self.submit(kind, tier, lambda tier: (job := wanted) and job(tier), partial(_resolve, done))
        try:
            return cast(Result, _unwrap(await done))
        finally:
            wanted = None

    async def wait_for(self, future: Future[Result]) -> Result:
        """Cancelling this leaves `future` alone, since other requests may wait for it too."""
        done: asyncio.Future[Result | BulkheadError] = self._loop.create_future()
        # The callback must not refer to `future`, or the cycle would keep its result until a collection.
        future.add_done_callback(
            lambda ended: self._call_on_loop(partial(_resolve, done), guarded(ended.result))
        )
        return _unwrap(await done)

    def _call_on_loop(self, action: Callable[[Result], None], argument: Result) -> None:
        if not self._closed:
            self._loop.call_soon_threadsafe(action, argument)

    def close(self) -> None:
        self._closed = True
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
