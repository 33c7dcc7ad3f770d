"""Ranks as children of this process."""

import asyncio
import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys

import msgspec
import psutil

from bulkhead.board import Board, Progress
from bulkhead.errors import Unavailable
from bulkhead.messages import Birth, Place
from bulkhead.settings import Settings
from bulkhead.supervisor.hosts import Condition, Hosts, RankProcess, Testimony

_POLL_S = 0.002
_STACK_BYTES = 1 << 16


def _environment(interface: str) -> dict[str, str]:
    defaults = {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "TORCH_FR_BUFFER_SIZE": "64",
    }
    fixed = {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "PYTHONUTF8": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    return defaults | dict(os.environ) | fixed


class LocalRank(RankProcess):
    """Start it from a thread that outlives it: the kernel kills a rank when that thread ends."""

    host = socket.gethostname()

    def __init__(
        self,
        place: Place,
        worker_cls: str | None,
        held: dict[int, list[int]],
        interface: str = "lo",
        channel: socket.socket | None = None,
    ) -> None:
        """`held` is the host's memory, by rank. `channel` is the rank's end, if the other is elsewhere."""
        self._rank, self._held = place.rank, held
        self._resources = contextlib.ExitStack()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

            def pair(kind: socket.SocketKind) -> tuple[socket.socket, int]:
                near, far = socket.socketpair(type=kind)
                near.setblocking(False)
                return ours.enter_context(near), theirs.enter_context(far).fileno()

            if channel:
                commands = channel.fileno()
            else:
                self.channel, commands = pair(socket.SOCK_STREAM)
            self._lifeline, lifeline = pair(socket.SOCK_SEQPACKET)
            self._witness, witness = pair(socket.SOCK_SEQPACKET)
            board, self._stacks = os.memfd_create("bulkhead-board"), os.memfd_create("bulkhead-stacks")
            theirs.callback(os.close, board)
            ours.callback(os.close, self._stacks)
            self._board: Board | None = Board(board)
            inherited = (commands, lifeline, board, self._stacks, witness)
            birth = msgspec.to_builtins(Birth(place, os.getpid(), worker_cls, place.rank in held, *inherited))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "bulkhead.worker.main", json.dumps(birth)],
                stdin=subprocess.DEVNULL,
                # Standard output belongs to the program that made the engine.
                stdout=2,
                pass_fds=inherited,
                env=_environment(interface),
            )
            self._resources = ours.pop_all()
        self.pid = self._process.pid

    def progress(self) -> Progress:
        board = self._board
        return board.read() if board else Progress()

    def condition(self) -> Condition:
        if self._process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                status = psutil.Process(self.pid).status()
                if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                    return "stopped"
                if status != psutil.STATUS_ZOMBIE:
                    return "running"
        return "exited"

    def ending(self) -> str | None:
        code = self._process.poll()
        if code is None:
            return None
        return (
            f"exited with status {code}"
            if code >= 0
            else f"was ended by signal {-code} ({signal.strsignal(-code)})"
        )

    async def keep_memory(self) -> None:
        descriptors = socket.recv_fds(self._lifeline, 1, 2)[1]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._held[self._rank] = descriptors

    async def lend_memory(self) -> None:
        # If the rank has died, its channel tells.
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self._lifeline, [b"+"], self._held[self._rank])

    async def testify(self, timeout_s: float) -> Testimony:
        # A stopped rank takes the first signal as it wakes, so the stack shows where it stood.
        self._process.send_signal(signal.SIGUSR1)
        self._process.send_signal(signal.SIGCONT)
        loop, heard, collectives = asyncio.get_running_loop(), False, []
        deadline = loop.time() + timeout_s
        with contextlib.suppress(OSError, ValueError):
            async with asyncio.timeout_at(deadline):
                self._witness.send(b"?")
                collectives = json.loads(await loop.sock_recv(self._witness, 1 << 16))
                heard = True
                while b"Current thread" not in os.pread(self._stacks, _STACK_BYTES, 0):
                    await asyncio.sleep(_POLL_S)
        # A dying rank closes its sockets a moment before its exit status is there.
        while not heard and self._process.poll() is None and loop.time() < deadline:
            await asyncio.sleep(_POLL_S)
        stack = os.pread(self._stacks, _STACK_BYTES, 0).decode(errors="replace")
        return Testimony(stack or None, collectives)

    async def kill(self, timeout_s: float) -> bool:
        self._process.kill()
        # Polls are counted, not timed, so that a pause of the whole server uses up only one.
        for _ in range(math.ceil(timeout_s / _POLL_S / 1.5)):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(_POLL_S)
        self._resources.close()
        self._board = None
        return self._process.poll() is not None


def release(held: dict[int, list[int]]) -> None:
    while held:
        for descriptor in held.popitem()[1]:
            os.close(descriptor)


class LocalHost(Hosts):
    def __init__(self, settings: Settings) -> None:
        self._ranks, self._worker_cls = settings.ranks, settings.worker_cls
        self._held: dict[int, list[int]] = {}

    async def start(self) -> list[RankProcess]:
        started: list[RankProcess] = []
        try:
            for rank in range(self._ranks):
                started.append(
                    LocalRank(Place(rank, self._ranks, rank, self._ranks), self._worker_cls, self._held)
                )
        except OSError as error:
            await asyncio.gather(*(process.kill(1) for process in started))
            raise Unavailable(f"rank {len(started)} cannot be started: {error}") from error
        return started

    async def release_memory(self) -> None:
        release(self._held)

    async def close(self) -> None:
        release(self._held)
