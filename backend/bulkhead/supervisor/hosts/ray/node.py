"""The agent on one node: it holds memory, and starts, watches and kills ranks, for one supervisor.

It serves one control connection, once. When that closes or its lease runs out, it kills its ranks and
ends. So a node that comes back after a partition cannot affect the ranks that replaced its own.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Coroutine
from typing import Any

import psutil

from bulkhead.ipc.messages import SpawnRequest
from bulkhead.supervisor.hosts.fork_server import ForkServer
from bulkhead.supervisor.hosts.local import LocalRank, close_memory_fds
from bulkhead.supervisor.hosts.ray import handshake, wire
from bulkhead.supervisor.hosts.ray.lease import LEASE_S, TICK_S, Lease, with_timeout

_MAX_HANDSHAKES = 64
_LAST_KILL_S = 5.0


def _interface_of(address: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            return name
    raise OSError(f"no interface has the address {address}; check ray start's --node-ip-address")


class Node:
    def __init__(self, host: str, secret: bytes, lease_s: float = LEASE_S) -> None:
        self.address = socket.gethostbyname(host)
        self._fork_server = ForkServer(_interface_of(self.address))
        self._forking = asyncio.Lock()
        self._listener = socket.create_server((self.address, 0))
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._secret = secret
        self._lease = Lease(lease_s, time.monotonic())
        self._has_supervisor = self._disconnected = False
        self._writer: asyncio.StreamWriter | None = None
        self._channels: dict[int, socket.socket] = {}
        self._ranks: dict[int, LocalRank] = {}
        self._unkillable: set[int] = set()
        """These are waited for only once."""
        self._memory_fds: dict[int, list[int]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        """Returns once the supervisor is gone, and so are the ranks and their memory."""
        self._create_task(self._accept_connections())
        try:
            while not (self._disconnected or self._lease.expired(time.monotonic())):
                self._report()
                await asyncio.sleep(TICK_S)
        finally:
            for task in self._tasks:
                task.cancel()
            await self._release()
            await self._fork_server.close()
            self._listener.close()
            if self._writer:
                self._writer.transport.abort()

    def _create_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _accept_connections(self) -> None:
        handshakes: list[asyncio.Task[None]] = []
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:
                await asyncio.sleep(TICK_S)
                continue
            handshakes = [task for task in handshakes if not task.done()]
            # Drop the oldest, so that idle connections cannot keep the supervisor out.
            if len(handshakes) >= _MAX_HANDSHAKES:
                handshakes.pop(0).cancel()
            handshakes.append(self._create_task(self._handshake(sock)))
            await asyncio.sleep(0)

    def _claim_connection(self, number: int) -> bool:
        if number != handshake.CONTROL:
            return self._has_supervisor and number not in self._channels
        first, self._has_supervisor = not self._has_supervisor, True
        return first

    async def _handshake(self, sock: socket.socket) -> None:
        async def accept() -> None:
            number = await handshake.accept(sock, self._secret, self._claim_connection)
            if number == handshake.CONTROL:
                self._create_task(self._read_commands(sock.dup()))
            else:
                self._channels[number] = sock.dup()

        with sock, contextlib.suppress(OSError):
            await with_timeout(handshake.TIMEOUT_S, accept())

    async def _read_commands(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError):
            reader, self._writer = await asyncio.open_connection(sock=sock)
            while True:
                call = await wire.receive(reader, wire.NodeCall)
                self._lease.renew()
                if call.command:
                    self._create_task(self._reply(call.call_id, call.command))
        self._disconnected = True

    def _report(self, call_id: int = 0, result: wire.Result = None) -> None:
        if self._writer:
            states = {
                number: wire.RankStatus(rank.condition(), rank.exit_reason(), rank.progress())
                for number, rank in self._ranks.items()
            }
            wire.send(self._writer, wire.NodeReport(states, call_id, result))

    async def _reply(self, call_id: int, command: wire.NodeCommand) -> None:
        try:
            result = await self._execute(command)
        except Exception as error:
            result = wire.ErrorReply(f"{type(error).__name__}: {error}")
        self._report(call_id, result)

    async def _execute(self, command: wire.NodeCommand) -> wire.Result:
        match command:
            case wire.Start(number, rank_info, worker_cls):
                return await self._start(number, SpawnRequest(rank_info, worker_cls))
            case wire.RetainMemory(number):
                await self._ranks[number].retain_memory()
            case wire.ShareMemory(number):
                await self._ranks[number].share_memory()
            case wire.Dump(number, timeout_s):
                return wire.Dumped(*await self._ranks[number].dump(timeout_s))
            case wire.Kill(number, timeout_s):
                if not await self._kill(number, timeout_s):
                    return wire.ErrorReply("it is still there")
            case wire.Release():
                await self._release()
        return None

    async def _start(self, number: int, spawn_request: SpawnRequest) -> wire.Result:
        rank = LocalRank(spawn_request, self._memory_fds)
        async with self._forking:
            with self._channels[number].dup() as sock:
                await rank.start(self._fork_server, sock)
        self._ranks[number] = rank
        # A kill that arrived during the start has removed the channel.
        if channel := self._channels.pop(number, None):
            channel.close()
            return wire.Started(rank.pid)
        await self._kill(number, _LAST_KILL_S)
        return wire.ErrorReply("it was killed as it started")

    async def _kill(self, number: int, timeout_s: float) -> bool:
        if channel := self._channels.pop(number, None):
            channel.close()
        timeout_s = 0 if number in self._unkillable else timeout_s
        if (rank := self._ranks.get(number)) and not await rank.kill(timeout_s):
            self._unkillable.add(number)
            return False
        self._ranks.pop(number, None)
        return True

    async def _release(self) -> None:
        await asyncio.gather(
            *(self._kill(number, _LAST_KILL_S) for number in {*self._ranks, *self._channels})
        )
        # Freeing a large model takes seconds, in which the heartbeats must go on.
        await asyncio.to_thread(close_memory_fds, self._memory_fds)
