"""The threads that send the engine's outputs to clients.

Each send is a round trip to Triton of about 0.25 ms. A stream's first and last responses go at once. Those
between go in rounds at a limited rate, and a stream's outputs are merged while they wait.

The main thread also polls for cancellation, because Triton frees a request at its final send, and a poll from
another thread could then read freed memory. A large output takes long to encode, so its stream is offloaded
to a second thread for that send.
"""

import logging
import threading
import time
from collections import deque

from bulkhead import limits
from bulkhead.answer_size import AnswerSize, held_answers, out_of_memory, too_far_behind
from bulkhead.errors import BulkheadError, Cancelled
from bulkhead.outputs import RequestOutput
from bulkhead.server.cancellation import SWEEP_S, CancellationPoller, abort_if_cancelled
from bulkhead.server.stream import Stream

log = logging.getLogger("bulkhead")

LARGE_BYTES = 128 << 10
_SMALL_SIZE = 512
"""Pending outputs below so many bytes and tokens are left out of the memory budget."""
_MAX_ROUND_S = 0.25
_SENDS_TO_START_A_ROUND = 2
"""A round wakes the stub, Triton and the client with cold caches, which costs as much as so many sends."""
_MAX_URGENT_IN_A_ROW = 16


class ResponseSender:
    def __init__(self, sends_per_s: float, max_running: int) -> None:
        """`max_running` is how many requests the engine runs at once."""
        self._sends_per_s = sends_per_s
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._large_work = threading.Condition(self._lock)
        self._emptied = threading.Condition(self._lock)
        self._open: dict[Stream, None] = {}
        """Oldest first."""
        self._urgent: deque[Stream] = deque()
        self._next_round: deque[Stream] = deque()
        self._large: list[Stream] = []
        self._budget = held_answers()
        self._stopping = False
        self._next_round_at = self._next_sweep_at = 0.0
        # These two belong to the main thread.
        self._round: deque[Stream] = deque()
        self._poller = CancellationPoller(max_running)
        self._threads = [
            threading.Thread(target=self._run, name="bulkhead-sender", daemon=True),
            threading.Thread(target=self._run_large, name="bulkhead-large-outputs", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def add(self, stream: Stream) -> None:
        """Track a stream that the engine has accepted. It may have ended already."""
        with self._lock:
            if not stream.closed:
                self._open[stream] = None
                self._charge_memory(stream)
                if len(self._open) == 1:
                    self._next_sweep_at = time.monotonic() + SWEEP_S
                    self._work.notify()

    def post(self, stream: Stream, item: RequestOutput | BulkheadError) -> None:
        """The engine's listener, which runs for every token."""
        with self._lock:
            if stream.closed or stream.error:
                return
            if isinstance(item, BulkheadError):
                stream.error = item
                return self._queue_urgent(stream)
            self._merge(stream, item)
            if stream.error:
                return
            if stream.started and not item.finished:
                if not stream.batched:
                    stream.batched = True
                    self._next_round.append(stream)
                    # Until the round is due, the thread has a timer for it.
                    if len(self._next_round) == 1 and time.monotonic() >= self._next_round_at:
                        self._work.notify()
            elif item.finished or _has_content(item, stream.connection.waits_for_text):
                stream.started = True
                self._queue_urgent(stream)

    def flush(self, timeout_s: float) -> bool:
        """Wait until every stream has had its last response. False if the time ran out."""
        with self._lock:
            return self._emptied.wait_for(lambda: not self._open, timeout_s)

    def close(self, timeout_s: float) -> None:
        self.flush(timeout_s)
        with self._lock:
            self._stopping = True
            self._work.notify()
            self._large_work.notify()
        for thread in self._threads:
            thread.join(timeout_s)

    # The callers of these four hold the lock.

    def _queue_urgent(self, stream: Stream) -> None:
        self._urgent.append(stream)
        self._work.notify()

    def _merge(self, stream: Stream, output: RequestOutput) -> None:
        size = stream.size.add_output(output)
        small = size.text_bytes + size.tokens < _SMALL_SIZE and not size.logprob_entries
        if stream.pending is None:
            stream.pending = output
        elif small or size.sent_bytes <= limits.MAX_ANSWER_BYTES:
            stream.pending.extend(output)
        else:
            return self._drop(stream, too_far_behind())
        if not small:
            self._charge_memory(stream)

    def _charge_memory(self, stream: Stream) -> None:
        for largest in self._budget.hold(stream, stream.connection.held_bytes + stream.size.held_bytes):
            self._drop(largest, out_of_memory())

    def _drop(self, stream: Stream, error: BulkheadError) -> None:
        """End a stream without its pending outputs."""
        stream.pending, stream.size, stream.error, stream.dropped = None, AnswerSize(), error, True
        self._budget.release(stream)
        if stream in self._large:
            self._large.remove(stream)
            stream.offloaded = False
        self._queue_urgent(stream)

    # The rest run on the two threads.

    def _run(self) -> None:
        while self._wait_for_work():
            for _ in range(min(len(self._urgent), _MAX_URGENT_IN_A_ROW)):
                self._send_or_offload(self._urgent.popleft())
            if self._round:
                self._send_or_offload(self._round.popleft())
            if self._poller.due:
                self._poller.poll_next()

    def _wait_for_work(self) -> bool:
        """Starts each round and sweep when its time has come. False once the sender is closed."""
        with self._lock:
            while not self._stopping:
                now = time.monotonic()
                if self._next_round and not self._round and now >= self._next_round_at:
                    self._round, self._next_round = self._next_round, self._round
                    cost = len(self._round) + _SENDS_TO_START_A_ROUND
                    self._next_round_at = now + min(cost / self._sends_per_s, _MAX_ROUND_S)
                if self._open and now >= self._next_sweep_at and not self._poller.due:
                    self._poller.start_sweep(self._open)
                    self._next_sweep_at = now + SWEEP_S
                if self._urgent or self._round or self._poller.due:
                    return True
                deadlines = [self._next_round_at] if self._next_round or now < self._next_round_at else []
                if self._open:
                    deadlines.append(self._next_sweep_at)
                else:
                    self._poller.clear()
                self._work.wait(min(deadlines) - now if deadlines else None)
            return False

    def _send_or_offload(self, stream: Stream) -> None:
        with self._lock:
            if stream.closed or stream.offloaded:
                return
            if stream.response_bytes() > LARGE_BYTES:
                stream.offloaded = True
                self._large.append(stream)
                return self._large_work.notify()
        self._send(stream)

    def _run_large(self) -> None:
        while True:
            with self._lock:
                self._large_work.wait_for(lambda: self._large or self._stopping)
                if self._stopping:
                    return
                stream = min(self._large, key=Stream.response_bytes)
                self._large.remove(stream)
            abort_if_cancelled(stream)
            with self._lock:
                if stream.cancelled:
                    self._drop(stream, Cancelled())
            self._send(stream)
            with self._lock:
                stream.offloaded = False
                if not stream.closed and (stream.pending or stream.error):
                    self._queue_urgent(stream)

    def _send(self, stream: Stream) -> None:
        with self._lock:
            output, error = stream.pending, stream.error
            stream.pending, stream.size, stream.batched = None, AnswerSize(), False
            stream.closed = error is not None or (output is not None and output.finished)
            self._budget.release(stream)
        try:
            if stream.dropped:
                stream.connection.abort()
            if output is not None and stream.started and (output.finished or not stream.cancelled):
                stream.connection.send(output)
            if error is not None:
                stream.connection.fail(error)
        except Exception as cause:
            self._end_after_failed_send(stream, cause)
        if stream.closed:
            with self._lock:
                self._open.pop(stream, None)
                self._budget.release(stream)
                if not self._open:
                    self._emptied.notify_all()

    def _end_after_failed_send(self, stream: Stream, cause: Exception) -> None:
        """A stream with a gap in it must not go on."""
        with self._lock:
            stream.closed = True
        try:
            stream.connection.abort()
            unexpected = BulkheadError(f"a response could not be sent: {cause}")
            stream.connection.fail(cause if isinstance(cause, BulkheadError) else unexpected)
        except Exception:
            log.error("A response could not be sent, nor an error in its place: %r", cause)


def _has_content(output: RequestOutput, text_only: bool) -> bool:
    return any(sample.text or (sample.token_ids and not text_only) for sample in output.outputs)
