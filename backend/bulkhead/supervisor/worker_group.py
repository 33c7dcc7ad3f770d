"""One epoch's ranks and their ordered command stream. After its first fault a group ignores all replies."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from bulkhead.ipc.framing import CommandFrame, decode_reply, encode, take_frames
from bulkhead.ipc.messages import Command, Failed, Reply, StepOutput
from bulkhead.ipc.progress_board import Progress
from bulkhead.supervisor.health.faults import Cause, Fault
from bulkhead.supervisor.hosts.base import DeviceId, RankProcess

_CAUSES: dict[str, Cause] = {"collective": "collective", "device": "device"}
_MAX_ANSWER_BYTES = 1 << 30


@dataclass(slots=True)
class PendingCommand:
    number: int
    command: Command
    timeout_s: float
    """How long the ranks may show no progress while this is the oldest command."""
    on_answers: Callable[[list[Any]], None]
    answers: dict[int, Reply] = field(default_factory=dict)
    stall_s: float = 0.0
    """The longest time for which they have shown none so far."""


class _RankChannel(asyncio.Protocol):
    def __init__(self, group: "WorkerGroup", rank: int) -> None:
        self._group, self._rank = group, rank
        self._buffer = bytearray()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        self._group.received_bytes += len(data)
        for body in take_frames(self._buffer):
            self._group.on_reply(self._rank, body)
        if len(self._buffer) > _MAX_ANSWER_BYTES:
            self._buffer.clear()
            self._group.fail(Fault("exception", "sent an answer of more than 1 GiB", self._rank))

    def connection_lost(self, exc: Exception | None) -> None:
        self._group.fail(Fault("crash", "closed its connection", self._rank))


class WorkerGroup:
    def __init__(self, epoch: int, processes: list[RankProcess], tp_size: int) -> None:
        """Each run of `tp_size` consecutive ranks is a pipeline stage, whose answers must agree."""
        self.epoch, self.processes, self.tp_size = epoch, processes, tp_size
        self.sent = self.received_bytes = 0
        self.pending: deque[PendingCommand] = deque()
        self.last_stall_s = 0.0
        """The `stall_s` of the command that was answered last."""
        self.stall: tuple[float, list[Progress]] = (0.0, [])
        """At the last look with a command pending: how long the boards had stood still, and where."""
        self.fault: Fault | None = None
        self.on_fault: Callable[[Fault], None] | None = None
        self.loaded = False
        self._faulted = asyncio.Event()
        self._transports: list[asyncio.Transport] = []

    @property
    def devices(self) -> list[DeviceId]:
        return [process.device for process in self.processes]

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        for rank, process in enumerate(self.processes):
            transport, _ = await loop.create_connection(
                partial(_RankChannel, self, rank), sock=process.channel
            )
            self._transports.append(transport)

    def send(self, command: Command, timeout_s: float, on_answers: Callable[[list[Any]], None]) -> None:
        """Never blocks. Unread commands stay in a buffer, which is small as few are ever pending."""
        if self.fault:
            return
        self.sent += 1
        self.pending.append(PendingCommand(self.sent, command, timeout_s, on_answers))
        frame = encode(CommandFrame(self.epoch, self.sent, command))
        for transport in self._transports:
            if not transport.is_closing():
                transport.write(frame)

    async def call(self, command: Command, timeout_s: float) -> list[Any]:
        """Every rank's answer. Raises the group's `Fault`."""
        answered: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        self.send(command, timeout_s, answered.set_result)
        faulted = asyncio.ensure_future(self.faulted())
        either: list[asyncio.Future[Any]] = [answered, faulted]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            faulted.cancel()
        if self.fault:
            raise self.fault
        return answered.result()

    async def faulted(self) -> Fault:
        await self._faulted.wait()
        assert self.fault
        return self.fault

    def on_reply(self, rank: int, body: bytearray) -> None:
        if self.fault:
            return
        try:
            frame = decode_reply(body)
        except msgspec.DecodeError as error:
            return self.fail(Fault("exception", f"sent an answer that cannot be read: {error}", rank))
        if frame.epoch != self.epoch:
            return
        if isinstance(failure := frame.reply, Failed):
            detail = failure.reason + self.processes[rank].location_suffix
            return self.fail(Fault(_CAUSES.get(failure.kind, "exception"), detail, rank, failure))
        pending = next((p for p in self.pending if rank not in p.answers), None)
        if pending is None or pending.number != frame.number:
            return self.fail(Fault("disagreement", f"answered command {frame.number} out of turn", rank))
        pending.answers[rank] = frame.reply
        if len(pending.answers) == len(self.processes):
            self._commit(pending)

    def _commit(self, pending: PendingCommand) -> None:
        answers = [pending.answers[rank] for rank in range(len(self.processes))]
        digests = [answer.digest for answer in answers if isinstance(answer, StepOutput)]
        if any(digest != digests[rank - rank % self.tp_size] for rank, digest in enumerate(digests)):
            return self.fail(Fault("disagreement", "the ranks differ in their collectives or their tokens"))
        self.last_stall_s = self.pending.popleft().stall_s
        pending.on_answers(answers)

    def fail(self, fault: Fault) -> None:
        if not self.fault:
            self.fault = fault
            self._faulted.set()
            if self.on_fault:
                self.on_fault(fault)

    def progress(self) -> list[Progress]:
        return [process.progress() for process in self.processes]

    async def kill(self, timeout_s: float) -> list[int]:
        """Returns the ranks that are still alive after `timeout_s`."""
        self.on_fault = None
        self.fail(Fault("crash", "was retired"))
        for transport in self._transports:
            transport.abort()
        # The transports close their sockets on the loop's next turn.
        await asyncio.sleep(0)
        gone = await asyncio.gather(*(process.kill(timeout_s) for process in self.processes))
        return [rank for rank, dead in enumerate(gone) if not dead]
