"""Which requests are open, and whether the queue has room for another. Safe on any thread."""

import threading
from collections.abc import Callable

from bulkhead.engine.inputs.request_size import request_bytes
from bulkhead.engine.request import RequestState
from bulkhead.errors import InvalidArgument, Overloaded, Unavailable
from bulkhead.settings import Settings
from bulkhead.values import show

# These are shares of `max_queued_bytes`.
_SMALL_REQUEST = 1 / 1024
_KEPT_FOR_SMALL = 1 / 8
_ROOM_TO_GROW = 1 / 4
_FOR_PIXELS = 1 / 2


class AdmissionControl:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Condition()
        self._open: dict[str, RequestState] = {}
        self._queued: set[RequestState] = set()
        self._queued_tokens = self._answering = 0
        self._sizes: dict[RequestState, int] = {}
        """Of running requests too, since they hold no less than they did in the queue."""
        self._small_bytes = self._large_bytes = self._pixel_bytes = 0
        self._closed_with: Unavailable | None = None
        self.refused = 0

    def __len__(self) -> int:
        return len(self._open)

    @property
    def held_bytes(self) -> int:
        return self._small_bytes + self._large_bytes

    @property
    def has_room_for_pixels(self) -> bool:
        return self._pixel_bytes < _FOR_PIXELS * self._settings.max_queued_bytes

    def add_pixels(self, request: RequestState, size: int) -> None:
        """One of a queued request's images has been decoded."""
        with self._lock:
            request.pixel_bytes += size
            self._pixel_bytes += size
            self._hold(request, self._release(request) + size)

    def get(self, request_id: str) -> RequestState | None:
        return self._open.get(request_id)

    def open_requests(self) -> list[RequestState]:
        with self._lock:
            return list(self._open.values())

    def enter(self, request: RequestState, hand_over: Callable[[], object]) -> None:
        """`hand_over` runs before `close` can, so that every request that is let in gets an answer."""
        settings, size = self._settings, request_bytes(request)
        with self._lock:
            if self._closed_with:
                raise Unavailable(self._closed_with.reason)
            if request.id in self._open:
                raise InvalidArgument(f"the request id {show(request.id)} is in use by an open request")
            full = None
            if len(self._queued) >= settings.max_queued_requests:
                full = f"{len(self._queued):,} requests (max_queued_requests)"
            elif self._queued and self._queued_tokens + request.queued_tokens > settings.max_queued_tokens:
                full = f"{self._queued_tokens:,} tokens (max_queued_tokens)"
            elif not self._has_room(size, settings.max_queued_bytes):
                full = f"{self.held_bytes:,} bytes (max_queued_bytes)"
            if full:
                self.refused += 1
                raise _overloaded(full)
            self._hold(request, size)
            self._open[request.id] = request
            self._queued.add(request)
            self._queued_tokens += request.queued_tokens
            hand_over()

    def resize(self, request: RequestState, tokens: int, rules_bytes: int) -> None:
        """Replace a queued request's estimates with the counts. Raises if it no longer fits."""
        with self._lock:
            self._queued_tokens += tokens - request.queued_tokens
            request.queued_tokens = tokens
            size, estimate = request_bytes(request, rules_bytes), self._release(request)
            # A template can make a chat far longer than it came.
            fits = size <= estimate or self._has_room(
                size, self._settings.max_queued_bytes * (1 + _ROOM_TO_GROW)
            )
            self._hold(request, size)
            if not fits:
                raise _overloaded(f"{self.held_bytes:,} bytes (max_queued_bytes)")

    def _is_small(self, size: int) -> bool:
        return size <= _SMALL_REQUEST * self._settings.max_queued_bytes

    def _has_room(self, size: int, bound: float) -> bool:
        """Large requests leave room for small ones. One that is past the bound by itself is served alone."""
        kept = _KEPT_FOR_SMALL * bound
        if self._is_small(size):
            return self.held_bytes + size <= bound or self._small_bytes + size <= kept
        if size > bound - kept:
            return not self._large_bytes and self._small_bytes <= kept
        return self._large_bytes + size + max(self._small_bytes, kept) <= bound

    def _hold(self, request: RequestState, size: int) -> None:
        self._sizes[request] = size
        self._count(size, 1)

    def _release(self, request: RequestState) -> int:
        size = self._sizes.pop(request)
        self._count(size, -1)
        return size

    def _count(self, size: int, sign: int) -> None:
        if self._is_small(size):
            self._small_bytes += sign * size
        else:
            self._large_bytes += sign * size

    def dequeue(self, request: RequestState) -> None:
        with self._lock:
            if request in self._queued:
                self._queued.remove(request)
                self._queued_tokens -= request.queued_tokens

    def leave(self, request: RequestState, answer: Callable[[], None]) -> None:
        """Its id and its place are free before `answer` runs, and a drain ends only afterwards."""
        with self._lock:
            self.dequeue(request)
            self._release(request)
            self._pixel_bytes -= request.pixel_bytes
            del self._open[request.id]
            self._answering += 1
        answer()
        with self._lock:
            self._answering -= 1
            self._lock.notify_all()

    def close(self, error: Unavailable) -> list[RequestState]:
        """Refuse all further requests, and give those that are open."""
        with self._lock:
            self._closed_with = error
            return self.open_requests()

    def wait_until_empty(self, timeout_s: float) -> bool:
        with self._lock:
            return self._lock.wait_for(lambda: not self._open and not self._answering, timeout_s)


def _overloaded(full: str) -> Overloaded:
    return Overloaded(f"the queue is full, with {full}; try again later")
