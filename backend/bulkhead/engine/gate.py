"""The door: which requests are open, and whether the queue has room for another. Safe on any thread."""

import threading
from collections.abc import Callable

from bulkhead.engine.request import Request
from bulkhead.errors import InvalidArgument, Overloaded, Unavailable
from bulkhead.settings import Settings
from bulkhead.values import show


class Gate:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Condition()
        self._open: dict[str, Request] = {}
        self._queued: set[Request] = set()
        self._queued_tokens = self._answering = 0
        self._refusal: Unavailable | None = None
        self.refused = 0

    def __len__(self) -> int:
        return len(self._open)

    def get(self, request_id: str) -> Request | None:
        return self._open.get(request_id)

    def enter(self, request: Request, hand_over: Callable[[], object]) -> None:
        """`hand_over` runs before the gate can shut, so a request that is let in is never stranded."""
        settings = self._settings
        with self._lock:
            if self._refusal:
                raise Unavailable(self._refusal.reason)
            if request.id in self._open:
                raise InvalidArgument(f"the request id {show(request.id)} is in use by an open request")
            full = None
            if len(self._queued) >= settings.max_queued_requests:
                full = f"{len(self._queued):,} requests (max_queued_requests)"
            elif self._queued and self._queued_tokens + request.queued_tokens > settings.max_queued_tokens:
                full = f"{self._queued_tokens:,} tokens (max_queued_tokens)"
            if full:
                self.refused += 1
                raise Overloaded(f"the queue is full, with {full}; try again later")
            self._open[request.id] = request
            self._queued.add(request)
            self._queued_tokens += request.queued_tokens
            hand_over()

    def weigh(self, request: Request, tokens: int) -> None:
        """Replace the estimate of a queued request's tokens with the count."""
        with self._lock:
            self._queued_tokens += tokens - request.queued_tokens
            request.queued_tokens = tokens

    def dequeue(self, request: Request) -> None:
        with self._lock:
            if request in self._queued:
                self._queued.remove(request)
                self._queued_tokens -= request.queued_tokens

    def leave(self, request: Request, answer: Callable[[], None]) -> None:
        """Its id and its place are free before `answer` runs, and a drain ends only afterwards."""
        with self._lock:
            self.dequeue(request)
            del self._open[request.id]
            self._answering += 1
        answer()
        with self._lock:
            self._answering -= 1
            self._lock.notify_all()

    def shut(self, refusal: Unavailable) -> list[Request]:
        """Refuse all further requests, and give those that are open."""
        with self._lock:
            self._refusal = refusal
            return list(self._open.values())

    def wait_until_empty(self, timeout_s: float) -> bool:
        with self._lock:
            return self._lock.wait_for(lambda: not self._open and not self._answering, timeout_s)
