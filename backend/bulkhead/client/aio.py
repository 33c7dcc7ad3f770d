"""The client for asyncio. Make it inside the loop that uses it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Coroutine, Sequence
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
from bulkhead.client.failover import Failover
from bulkhead.client.pooling import AsyncPoolingCalls
from bulkhead.client.replicas import RESUME_TIMEOUT_S, SILENCE_TIMEOUT_S, TICK_S, Replica, ReplicaTable
from bulkhead.client.request import Request
from bulkhead.client.wire import CHANNEL_OPTIONS, LARGE_BYTES, Connection, call_error, read_chunk
from bulkhead.errors import BulkheadError, Cancelled


class AsyncClient(AsyncPoolingCalls):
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
        self.monitor = Monitor(table)
        self.channel = self.monitor.connection(table.targets[0]).channel
        """To the first address. Good for Triton's other calls, through `GRPCInferenceServiceStub`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def stream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Closing the generator, or cancelling its task, cancels the request."""
        monitor = self.monitor
        failover = Failover(monitor.table, request, self.model, self.timeout_s, time.monotonic())
        try:
            while True:
                while (attempt := failover.next_attempt(time.monotonic())) is None:
                    await monitor.changed()
                address = attempt.replica.address
                call = monitor.connection(address).infer(attempt.payload, timeout=attempt.timeout_s)
                attempt.cancel = call.cancel
                monitor.keep_ticking()
                try:
                    async for message in call:
                        if message.error_message:
                            # Cancelling a call just as it ends can keep Triton from ever unloading its model.
                            await call.code()
                        large = message.ByteSize() > LARGE_BYTES
                        chunk = await asyncio.to_thread(read_chunk, message) if large else read_chunk(message)
                        yield failover.take(chunk)
                    return
                except (BulkheadError, grpc.RpcError) as cause:
                    call.cancel()
                    error = call_error(cause, address)
                except asyncio.CancelledError:
                    # gRPC raises the same for a call that was cancelled as asyncio does for a task.
                    if (task := asyncio.current_task()) is None or task.cancelling():
                        raise
                    error = Cancelled()
                if not failover.fail(error, time.monotonic()):
                    return
        finally:
            failover.close()

    async def generate(self, request: Request) -> Answer:
        answer = Answer()
        async for chunk in self.stream(request):
            answer.add(chunk)
        return answer

    async def close(self) -> None:
        await self.monitor.close()


class Monitor:
    """The connections, and the tasks that probe and resolve for the table while it is busy."""

    def __init__(self, table: ReplicaTable) -> None:
        self.table = table
        self._connections: dict[str, Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._ticking = False

    def connection(self, address: str) -> Connection:
        if address not in self._connections:
            self._connections[address] = Connection(grpc.aio.insecure_channel(address, CHANNEL_OPTIONS))
        return self._connections[address]

    async def changed(self) -> None:
        """Start what is due, and wait for the next report or tick."""
        if self.table.closed:
            raise Cancelled()
        self._start_due()
        self.keep_ticking(always=True)
        await self._changed.wait()

    def keep_ticking(self, always: bool = False) -> None:
        if not self._ticking and (always or self.table.is_busy):
            self._ticking = True
            self._spawn(self._tick())

    async def close(self) -> None:
        self.table.close()
        self._notify()
        for task in self._tasks:
            task.cancel()
        connections, self._connections = self._connections, {}
        await asyncio.gather(*(each.channel.close() for each in connections.values()))
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start_due(self) -> None:
        for replica in self.table.start_probes(time.monotonic()):
            self._spawn(self._probe(replica, self.connection(replica.address)))
        if self.table.start_lookup():
            self._spawn(self._look_up())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _tick(self) -> None:
        table = self.table
        while self._ticking:
            await asyncio.sleep(TICK_S)
            table.tick(time.monotonic())
            self._start_due()
            for address in self._connections.keys() - table.addresses_in_use - {table.targets[0]}:
                self._spawn(self._connections.pop(address).channel.close())
            self._ticking = table.is_busy
            self._notify()

    async def _probe(self, replica: Replica, connection: Connection) -> None:
        result: ModelCard | BulkheadError
        try:
            call = connection.infer((describe_request(replica.model), b""), timeout=PROBE_TIMEOUT_S)
            if shows_no_model(responses := [response async for response in call]):
                await connection.ping(PROBE_TIMEOUT_S)
            card = read_card(responses)
            result = replica.with_known_tensors(card, time.monotonic()) or with_tensors(
                card, await connection.metadata(replica.model, PROBE_TIMEOUT_S)
            )
        except Exception as cause:
            result = call_error(cause, replica.address)
        self.table.report(replica, result, time.monotonic())
        self._notify()

    async def _look_up(self) -> None:
        names = self.table.names
        found = await asyncio.gather(*(asyncio.to_thread(resolve, name) for name in names))
        self.table.report_lookup(dict(zip(names, found, strict=True)), time.monotonic())
        self._notify()
