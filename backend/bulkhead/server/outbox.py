"""The thread that talks to clients: it sends what the engine has made, and asks who has gone.

Each send and each question is a round trip to Triton, so both are rationed. They share one thread
because Triton frees a request's state at the final send, after which a question would read freed memory.
"""

import itertools
import logging
import threading
import time
from collections import deque
from typing import Protocol

from bulkhead.errors import BulkheadError
from bulkhead.outputs import RequestOutput

log = logging.getLogger("bulkhead")

LONGEST_HOLD_S = 0.25
SWEEP_S = 0.5
QUESTIONS_PER_SWEEP = 64
"""For the streams that are running or about to, and as many again for all the others."""
_QUESTIONS_PER_HIT = 4
"""Clients vanish in groups, so each one found earns more questions."""
_URGENT_IN_A_ROW = 16


class Line(Protocol):
    """One request's two ends."""

    waits_for_text: bool

    def send(self, output: RequestOutput) -> None: ...
    def fail(self, error: BulkheadError) -> None: ...
    def is_cancelled(self) -> bool: ...
    def abort(self) -> None: ...


class Stream:
    __slots__ = ("abandoned", "closed", "due", "error", "line", "pending", "started")

    def __init__(self, line: Line) -> None:
        self.line = line
        self.pending: RequestOutput | None = None
        self.error: BulkheadError | None = None
        self.started = self.due = self.closed = self.abandoned = False


class Outbox:
    """A stream's first and last outputs go at once. Those between go in rounds, merged while they wait."""

    def __init__(self, sends_per_s: float, running: int) -> None:
        """`running` is how many requests the engine runs at once."""
        self._sends_per_s = sends_per_s
        self._running = running
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._emptied = threading.Condition(self._lock)
        self._open: dict[Stream, None] = {}
        self._urgent: deque[Stream] = deque()
        self._due: deque[Stream] = deque()
        self._stopping = False
        # The rest belong to the thread.
        self._round: deque[Stream] = deque()
        self._front: deque[Stream] = deque()
        self._back: deque[Stream] = deque()
        self._questions: deque[Stream] = deque()
        self._next_round = self._next_sweep = 0.0
        self._thread = threading.Thread(target=self._run, name="bulkhead-outbox", daemon=True)
        self._thread.start()

    def watch(self, stream: Stream) -> None:
        """Follow a stream that the engine has accepted. It may have ended already."""
        with self._lock:
            if not stream.closed:
                self._open[stream] = None
                if len(self._open) == 1:
                    self._next_sweep = time.monotonic() + SWEEP_S
                    self._work.notify()

    def post(self, stream: Stream, item: RequestOutput | BulkheadError) -> None:
        """The engine's listener."""
        with self._lock:
            if stream.closed or stream.error:
                return
            if isinstance(item, BulkheadError):
                stream.error = item
            else:
                if stream.pending is None:
                    stream.pending = item
                else:
                    stream.pending.extend(item)
                if stream.started and not item.finished:
                    if not stream.due:
                        stream.due = True
                        self._due.append(stream)
                        if len(self._due) == 1:
                            self._work.notify()
                    return
                if not item.finished and not _has_news(item, stream.line.waits_for_text):
                    return
                stream.started = True
            self._urgent.append(stream)
            self._work.notify()

    def flush(self, timeout_s: float) -> bool:
        """Wait until every stream has had its last response, and answer whether that came about."""
        with self._lock:
            return self._emptied.wait_for(lambda: not self._open, timeout_s)

    def close(self, timeout_s: float) -> None:
        self.flush(timeout_s)
        with self._lock:
            self._stopping = True
            self._work.notify()
        self._thread.join(timeout_s)

    def _run(self) -> None:
        while self._await_work():
            for _ in range(min(len(self._urgent), _URGENT_IN_A_ROW)):
                self._send(self._urgent.popleft())
            if self._round:
                self._send(self._round.popleft())
            if self._questions:
                self._ask(self._questions.popleft())

    def _await_work(self) -> bool:
        with self._lock:
            while not self._stopping:
                now = time.monotonic()
                if self._due and not self._round and now >= self._next_round:
                    self._round, self._due = self._due, self._round
                    self._next_round = now + min(len(self._round) / self._sends_per_s, LONGEST_HOLD_S)
                if self._open and not self._questions and now >= self._next_sweep:
                    self._plan_sweep()
                    self._next_sweep = now + SWEEP_S
                if self._urgent or self._round or self._questions:
                    return True
                if not self._open:
                    self._front.clear()
                    self._back.clear()
                times = [self._next_round] * bool(self._due) + [self._next_sweep] * bool(self._open)
                self._work.wait(min(times) - now if times else None)
            return False

    def _plan_sweep(self) -> None:
        # A request that does not stream shows no sign of running, but the oldest are the ones that run.
        if not self._front:
            self._front.extend(itertools.islice(self._open, self._running))
            self._front.extend(s for s in itertools.islice(self._open, self._running, None) if s.started)
        if not self._back:
            self._back.extend(itertools.islice(self._open, self._running, None))
        self._plan_questions(QUESTIONS_PER_SWEEP)

    def _plan_questions(self, count: int) -> None:
        for rota in (self._front, self._back):
            wanted = len(self._questions) + count
            while rota and len(self._questions) < wanted:
                if not (stream := rota.popleft()).closed:
                    self._questions.append(stream)

    def _ask(self, stream: Stream) -> None:
        if stream.closed or stream.abandoned:
            return
        try:
            if stream.line.is_cancelled():
                stream.abandoned = True
                stream.line.abort()
                self._plan_questions(_QUESTIONS_PER_HIT)
        except Exception as error:
            log.warning("Could not tell whether a request was cancelled: %r", error)

    def _send(self, stream: Stream) -> None:
        with self._lock:
            if stream.closed:
                return
            output, error = stream.pending, stream.error
            stream.pending, stream.due = None, False
            stream.closed = error is not None or (output is not None and output.finished)
        try:
            if output is not None and stream.started and (output.finished or not stream.abandoned):
                stream.line.send(output)
            if error is not None:
                stream.line.fail(error)
        except Exception as cause:
            self._give_up(stream, cause)
        if stream.closed:
            with self._lock:
                self._open.pop(stream, None)
                if not self._open:
                    self._emptied.notify_all()

    def _give_up(self, stream: Stream, cause: Exception) -> None:
        """A stream with a gap in it must not go on."""
        with self._lock:
            stream.closed = True
        try:
            stream.line.abort()
            stream.line.fail(BulkheadError(f"a response could not be sent: {cause}"))
        except Exception:
            log.error("A response could not be sent, nor an error in its place: %r", cause)


def _has_news(output: RequestOutput, text_only: bool) -> bool:
    return any(sample.text or (sample.token_ids and not text_only) for sample in output.outputs)
