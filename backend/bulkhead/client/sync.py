"""The client for threads. Each open call has a thread; for many thousands use `AsyncClient`."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

import grpc

from bulkhead.client.addresses import resolve
from bulkhead.client.answer import Answer, Chunk
from bulkhead.client.cards import (
    PROBE_TIMEOUT_S,
    ModelCard,
    describe_request,
    read_card,
    shows_no_model,
    with_tensors,
)
from bulkhead.client.failover import Attempt, Failover
from bulkhead.client.pooling import PoolingCalls
from bulkhead.client.replicas import RESUME_TIMEOUT_S, SILENCE_TIMEOUT_S, TICK_S, Replica, ReplicaTable
from bulkhead.client.request import Request
from bulkhead.client.wire import CHANNEL_OPTIONS, Connection, call_error, read_chunk
from bulkhead.errors import BulkheadError


class Call:
    """A request on its way. Every wait ends by the client's timeout, which is the call's deadline."""

    def __init__(self, start: Callable[[], Any], address: str) -> None:
        self.answer = Answer()
        """What has come so far."""
        self.error: BulkheadError | None = None
        self.done = False
        self._changed = threading.Condition()
        self._responses = start()
        _spawn(self._receive, address)

    def __iter__(self) -> Iterator[Chunk]:
        seen = 0
        while True:
            with self._changed:
                while len(self.answer.chunks) == seen and not self.done:
                    self._changed.wait()
                new = self.answer.chunks[seen:]
            if not new:
                self.result()
                return
            seen += len(new)
            yield from new

    def wait_for_tokens(self, count: int = 1) -> None:
        """Return once that many have come, or the call has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self.done or self.answer.num_tokens >= count)

    def wait(self) -> BulkheadError | None:
        """Wait for the end, and return the error if there was one."""
        with self._changed:
            self._changed.wait_for(lambda: self.done)
        return self.error

    def result(self) -> Answer:
        if error := self.wait():
            raise error
        return self.answer

    def cancel(self) -> None:
        self._responses.cancel()

    def _receive(self, address: str) -> None:
        try:
            for response in self._responses:
                chunk = response if isinstance(response, Chunk) else read_chunk(response)
                with self._changed:
                    self.answer.add(chunk)
                    self._changed.notify_all()
        except Exception as cause:
            self.error = call_error(cause, address)
        with self._changed:
            self.done = True
            self._changed.notify_all()


class Client(PoolingCalls):
    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:8001",
        model: str = "llm",
        timeout_s: float = 600.0,
        *,
        resume: bool = True,
        resume_timeout_s: float = RESUME_TIMEOUT_S,
        silence_timeout_s: float = SILENCE_TIMEOUT_S,
    ) -> None:
        """Each address is a replica, or a name for several. Without `resume`, a request is sent only once."""
        table = ReplicaTable(address, resume, resume_timeout_s, silence_timeout_s)
        self.address, self.model, self.timeout_s = ",".join(table.targets), model, timeout_s
        self._monitor = _Monitor(table)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def submit(self, request: Request) -> Call:
        """Send the request and return at once."""
        failover = Failover(self._monitor.table, request, self.model, self.timeout_s, time.monotonic())
        return Call(lambda: _Responses(self._monitor, failover), self.address)

    def generate(self, request: Request) -> Answer:
        return self.submit(request).result()

    def close(self) -> None:
        """Open calls are cancelled."""
        self._monitor.close()


class _Responses:
    """A request's chunks, from all its attempts."""

    def __init__(self, monitor: "_Monitor", failover: Failover) -> None:
        self._monitor, self._failover = monitor, failover
        self._sent: tuple[Attempt, Any] | None = None
        # An error comes again when the responses are read.
        with monitor.changed, suppress(BulkheadError):
            self._send()

    def __iter__(self) -> Iterator[Chunk]:
        failover, changed = self._failover, self._monitor.changed
        try:
            while True:
                with changed:
                    while not (sent := self._sent or self._send()):
                        changed.wait(TICK_S)
                (attempt, call), self._sent = sent, None
                try:
                    for message in call:
                        if message.error_message:
                            # Cancelling a call just as it ends can keep Triton from ever unloading its model.
                            with suppress(grpc.RpcError, grpc.FutureCancelledError):
                                next(call, None)
                        yield failover.take(read_chunk(message))
                    return
                except (BulkheadError, grpc.RpcError, grpc.FutureCancelledError) as cause:
                    call.cancel()
                    error = call_error(cause, attempt.replica.address)
                with changed:
                    if not failover.fail(error, time.monotonic()):
                        return
        finally:
            with changed:
                failover.close()

    def cancel(self) -> None:
        with self._monitor.changed:
            self._failover.cancel()

    def _send(self) -> tuple[Attempt, Any] | None:
        attempt = self._failover.next_attempt(time.monotonic())
        if attempt:
            connection = self._monitor.connection(attempt.replica.address)
            call = connection.infer(attempt.payload, timeout=attempt.timeout_s)
            attempt.cancel, self._sent = call.cancel, (attempt, call)
        self._monitor.wake(urgent=attempt is None)
        return self._sent


class _Monitor:
    """The connections, and the threads that probe and resolve for the table while it is busy."""

    def __init__(self, table: ReplicaTable) -> None:
        self.table = table
        self.changed = threading.Condition()
        """Guards the table and its requests."""
        self._connections: dict[str, Connection] = {}
        self._ticking = False

    def connection(self, address: str) -> Connection:
        if address not in self._connections:
            self._connections[address] = Connection(grpc.insecure_channel(address, CHANNEL_OPTIONS))
        return self._connections[address]

    def wake(self, urgent: bool) -> None:
        """With `urgent`, what is due does not wait for the next tick."""
        if self.table.closed:
            return
        if urgent:
            for replica in self.table.start_probes(time.monotonic()):
                _spawn(self._probe, replica, self.connection(replica.address))
            if self.table.start_lookup():
                _spawn(self._look_up)
        if not self._ticking and self.table.is_busy:
            self._ticking = True
            _spawn(self._tick)

    def close(self) -> None:
        with self.changed:
            self.table.close()
            self.changed.notify_all()
            connections, self._connections = self._connections, {}
        for connection in connections.values():
            connection.channel.close()

    def _tick(self) -> None:
        while True:
            time.sleep(TICK_S)
            with self.changed:
                self.table.tick(time.monotonic())
                self.wake(urgent=True)
                for address in self._connections.keys() - self.table.addresses_in_use:
                    _spawn(self._connections.pop(address).channel.close)
                if not self.table.is_busy:
                    self._ticking = False
                    return

    def _probe(self, replica: Replica, connection: Connection) -> None:
        result: ModelCard | BulkheadError
        try:
            call = connection.infer((describe_request(replica.model), b""), timeout=PROBE_TIMEOUT_S)
            if shows_no_model(responses := list(call)):
                connection.ping(PROBE_TIMEOUT_S)
            card = read_card(responses)
            result = replica.with_known_tensors(card, time.monotonic()) or with_tensors(
                card, connection.metadata(replica.model, PROBE_TIMEOUT_S)
            )
        except Exception as cause:
            result = call_error(cause, replica.address)
        with self.changed:
            self.table.report(replica, result, time.monotonic())
            self.changed.notify_all()

    def _look_up(self) -> None:
        found = {name: resolve(name) for name in self.table.names}
        with self.changed:
            self.table.report_lookup(found, time.monotonic())
            self.changed.notify_all()


def _spawn(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="bulkhead-client", daemon=True).start()
