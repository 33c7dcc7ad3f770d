"""Ranks on this machine."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import Collection
from functools import partial

import psutil

from bulkhead.errors import Unavailable
from bulkhead.ipc.messages import RankDescriptors, RankInfo, SpawnRequest
from bulkhead.ipc.progress_board import Progress, ProgressBoard
from bulkhead.settings import Settings
from bulkhead.supervisor.hosts.base import Condition, DeviceId, Hosts, RankDump, RankProcess, SpawnFailed
from bulkhead.supervisor.hosts.fork_server import ForkServer, wait_for
from bulkhead.supervisor.hosts.gpu_claims import GpuClaims

_STACK_BYTES = 1 << 16
_STACK_TIMEOUT_S = 0.15
"""For what only goes into the report, and so must not delay a recovery."""
_ABORTED = "Fatal Python error: Aborted"
"""How `faulthandler` begins the stacks that it writes at SIGABRT."""
_REAP_TIMEOUT_S = 0.05
"""For the fork server to reap a rank that has ended."""


class LocalRank(RankProcess):
    host = socket.gethostname()

    def __init__(self, spawn_request: SpawnRequest, memory_fds: dict[int, list[int]]) -> None:
        """`memory_fds` has the weights and KV cache that the host holds, by rank."""
        self._spawn_request, self._memory_fds = spawn_request, memory_fds
        self._rank = spawn_request.rank_info.rank

    async def start(self, fork_server: ForkServer, channel: socket.socket | None = None) -> None:
        """`channel` is the rank's end of the command stream, if the supervisor is on another node.

        If the start fails or is cancelled, the rank finds its channel closed.
        """
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

            def pair(kind: socket.SocketKind = socket.SOCK_SEQPACKET) -> tuple[socket.socket, int]:
                near, far = socket.socketpair(type=kind)
                near.setblocking(False)
                return ours.enter_context(near), theirs.enter_context(far).fileno()

            if channel:
                commands = channel.fileno()
            else:
                self.channel, commands = pair(socket.SOCK_STREAM)
            status_channel, status_fd = pair()
            self._memory_channel, memory_fd = pair()
            self._flight_recorder, recorder_fd = pair()
            board, self._stacks = os.memfd_create("bulkhead-board"), os.memfd_create("bulkhead-stacks")
            theirs.callback(os.close, board)
            ours.callback(os.close, self._stacks)
            files = RankDescriptors(status_fd, commands, memory_fd, board, self._stacks, recorder_fd)
            self._child = await fork_server.fork(self._spawn_request, files, status_channel)
            # Mapped last: a mapping holds a descriptor, which a cancelled start would leak until a GC.
            self._board: ProgressBoard | None = ProgressBoard(board)
            self._resources = ours.pop_all()
        self.pid = self._child.pid

    def progress(self) -> Progress:
        board = self._board
        return board.read() if board else Progress()

    def condition(self) -> Condition:
        status = self._child.status()
        if status in (None, psutil.STATUS_ZOMBIE):
            return "exited"
        return "stopped" if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) else "running"

    def exit_reason(self) -> str | None:
        code = self._child.exit_code()
        if code is None:
            return None
        return (
            f"exited with status {code}"
            if code >= 0
            else f"was ended by signal {-code} ({signal.strsignal(-code)})"
        )

    async def retain_memory(self) -> None:
        descriptors = socket.recv_fds(self._memory_channel, 1, 2)[1]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._memory_fds[self._rank] = descriptors

    async def share_memory(self) -> None:
        # If the rank has died, its command channel reports that.
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self._memory_channel, [b"+"], self._memory_fds[self._rank])

    async def dump(self, timeout_s: float) -> RankDump:
        # A stopped rank takes the first signal as it wakes, so the stack shows where it stopped.
        self._child.signal(signal.SIGUSR1)
        self._child.signal(signal.SIGCONT)
        collectives, device_failed, rest_s = [], None, min(timeout_s, _STACK_TIMEOUT_S)
        receive = partial(asyncio.get_running_loop().sock_recv, self._flight_recorder, 1 << 16)
        with contextlib.suppress(TimeoutError):
            try:
                self._flight_recorder.send(b"?")
                async with asyncio.timeout(timeout_s):
                    device_failed = bool(int(await receive()))
                async with asyncio.timeout(rest_s):
                    collectives = json.loads(await receive())
                    await wait_for(lambda: "Current thread" in self._stack(), rest_s)
            except (ConnectionError, ValueError):
                # A dying rank closes its sockets a moment before its exit code is there.
                await wait_for(self.exit_reason, rest_s)
        stack = self._stack()
        aborted = _ABORTED in stack or self._child.exit_code() == -signal.SIGABRT
        return RankDump(stack or None, collectives, device_failed, aborted)

    def _stack(self) -> str:
        return os.pread(self._stacks, _STACK_BYTES, 0).decode(errors="replace")

    async def kill(self, timeout_s: float) -> bool:
        self._child.signal(signal.SIGKILL)
        if gone := await wait_for(lambda: self._child.status() is None, timeout_s):
            await wait_for(self.exit_reason, _REAP_TIMEOUT_S)
        self._resources.close()
        self._board = None
        return gone


def close_memory_fds(memory_fds: dict[int, list[int]]) -> None:
    while memory_fds:
        for descriptor in memory_fds.popitem()[1]:
            os.close(descriptor)


def _device(number: int) -> DeviceId:
    """`number` counts among the GPUs that this process sees."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    return DeviceId(LocalRank.host, visible[number] if number < len(visible) else str(number))


class LocalHost(Hosts):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._owned = [_device(settings.first_gpu + rank) for rank in range(settings.ranks)]
        """Those that the settings give the model, and then the spares that it has taken."""
        self._devices = self._owned[:]
        """By rank."""
        self._spares: list[DeviceId] = []
        self._claims: GpuClaims | None = None
        self._visible_gpus: tuple[str, ...] = ()
        self._memory_fds: dict[int, list[int]] = {}
        self._fork_server = ForkServer()

    async def start(self) -> list[RankProcess]:
        started: list[RankProcess] = []
        ranks = len(self._devices)
        try:
            for rank, device in enumerate(self._devices):
                rank_info = RankInfo(rank, ranks, rank, ranks, gpus=self._visible_gpus)
                process = LocalRank(SpawnRequest(rank_info, self._settings.worker_cls), self._memory_fds)
                process.device = device
                await process.start(self._fork_server)
                started.append(process)
        except BaseException as error:
            await asyncio.gather(*(process.kill(1) for process in started))
            if isinstance(error, OSError):
                raise SpawnFailed(f"rank {len(started)} cannot be started: {error}") from error
            raise
        return started

    async def release_memory(self) -> None:
        close_memory_fds(self._memory_fds)

    def use_gpus(self) -> None:
        self._spares = [_device(number) for number in self._settings.spare_gpus or ()]
        self._claims = self._claims or GpuClaims()
        for device in self._owned:
            self._claims.claim(device.name)

    async def place(self, sizes: range, retired: Collection[DeviceId]) -> int:
        stages = self._settings.pipeline_parallel_size
        usable = [device for device in self._owned if device not in retired]
        for spare in self._spares:
            wanted = len(usable) < stages * sizes[0] and spare not in self._owned
            if wanted and self._claims and self._claims.claim_spare(spare.name):
                self._owned.append(spare)
                usable.append(spare)
        size = min(sizes[0], len(usable) // stages)
        if size < sizes[-1]:
            taken = [spare.name for spare in self._spares if spare not in self._owned]
            raise Unavailable(
                f"there are devices for {len(usable)} of the {stages * sizes[-1]} ranks that "
                f"min_tensor_parallel_size ({sizes[-1]}) calls for"
                + (f", and another model has the spare GPU {', '.join(taken)}" if taken else "")
            )
        self._devices = usable[: stages * size]
        if retired and self._claims:
            self._visible_gpus = tuple(device.name for device in self._devices)
        return size

    async def close(self) -> None:
        close_memory_fds(self._memory_fds)
        await self._fork_server.close()
        if self._claims:
            self._claims.close()

    def abort(self) -> None:
        self._fork_server.kill()
        close_memory_fds(self._memory_fds)
