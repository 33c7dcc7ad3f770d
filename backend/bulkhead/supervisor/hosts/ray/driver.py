"""The stub's end of the child process that talks to Ray. Any call into Ray can hang, or end its process."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from typing import TypeVar

from bulkhead.errors import Unavailable
from bulkhead.supervisor.hosts.ray import wire
from bulkhead.supervisor.hosts.ray.lease import with_timeout

log = logging.getLogger("bulkhead")
Item = TypeVar("Item")
STOP = signal.SIGUSR1
_MARGIN_S = 3.0
"""Added to the driver's own deadlines, which give better errors. Ours are for a driver that is stuck."""
_STOP_S = 5.0


class RayDriver:
    """Use it from a thread that outlives it: the child ends with that thread."""

    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter | None = None

    def __init__(self, join: wire.JoinCluster) -> None:
        self._join = join
        self.secret, self.private = join.secret, join.address is None
        self._cluster = "the private Ray cluster" if self.private else f"the Ray cluster at {join.address}"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and not (self._reader.at_eof() or self._reader.exception())

    async def join(self, timeout_s: float) -> None:
        """Start a new child."""
        await self.stop()
        near, far = socket.socketpair()
        self._reader, self._writer = await asyncio.open_connection(sock=near)
        with far:
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.reaper", str(os.getpid())],
                    stdin=far.fileno(),
                    stdout=2,
                    # Ray puts a driver's folder first on the import path of its actors.
                    cwd="/",
                    env=os.environ
                    | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))}
                    | {"PYTHONUTF8": "1"},
                    # Ctrl-C in a terminal must not end the cluster under streams that are draining.
                    start_new_session=True,
                )
            except OSError as error:
                raise Unavailable(f"Ray's driver cannot be started: {error}") from error
        wire.send(self._writer, self._join)
        advice = "check RAY_ADDRESS, and that this machine is one of its nodes (ray start --address)"
        await self._expect(wire.Joined, timeout_s, "raise startup_timeout_s" if self.private else advice)

    async def place(self, command: wire.Reserve) -> list[wire.NodeAddress]:
        assert self._writer
        wire.send(self._writer, command)
        await self._expect(wire.Reserved, command.wait_s + _MARGIN_S, "check its head node")
        placed = await self._expect(wire.Placed, command.start_timeout_s + _MARGIN_S, "check its head node")
        return placed.nodes

    async def _expect(self, kind: type[Item], timeout_s: float, advice: str) -> Item:
        async def receive() -> object:
            while isinstance(item := (await wire.receive(self._reader, wire.DriverEvent)).item, wire.Waiting):
                log.info("Waiting, as %s %s", self._cluster, item.reason)
            return item

        try:
            item = await with_timeout(timeout_s, receive())
        except TimeoutError:
            item = wire.ErrorReply(f"is unreachable: it did not answer in {timeout_s:g} s; {advice}")
        except OSError:
            item = wire.ErrorReply("is unreachable: Ray's driver has ended; see what it wrote to the log")
        if isinstance(item, wire.ErrorReply):
            raise Unavailable(f"{self._cluster} {item.reason}")
        assert isinstance(item, kind)
        return item

    async def stop(self) -> None:
        """Ray takes back the nodes of a driver that has ended, and a private cluster ends with it."""
        if self._writer:
            self._writer.transport.abort()
        if process := self._process:

            async def ended() -> None:
                while process.poll() is None:
                    await asyncio.sleep(0.01)

            for how in (STOP, signal.SIGKILL):
                process.send_signal(how)
                with contextlib.suppress(TimeoutError):
                    await with_timeout(_STOP_S, ended())
