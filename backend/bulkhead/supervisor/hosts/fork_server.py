"""Starts the fork server, asks it for ranks, and keeps a handle on each rank's process."""

import asyncio
import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

import msgspec
import psutil

from bulkhead.ipc.messages import RankDescriptors, SpawnRequest

_POLL_S = 0.002
IMPORT_TIMEOUT_S = 300.0
_FORK_TIMEOUT_S = 10.0


async def wait_for(condition: Callable[[], object], timeout_s: float, poll_s: float = _POLL_S) -> bool:
    """Counts polls and not wall time, so that a pause of the whole server counts as one poll."""
    # The loop's sleeps run up to a millisecond over.
    for _ in range(math.ceil(timeout_s / (poll_s + 0.001))):
        if condition():
            return True
        await asyncio.sleep(poll_s)
    return bool(condition())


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


class ForkedProcess:
    """A rank's process. Signalling it and seeing it end need no help from the fork server."""

    def __init__(self, pid: int, status_channel: socket.socket) -> None:
        self.pid, self._status_channel = pid, status_channel
        self._code: int | None = None
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid)

    def exit_code(self) -> int | None:
        """Known once the fork server has reaped it. Negative if a signal ended it."""
        if self._code is None:
            with contextlib.suppress(OSError, ValueError):
                self._code = int(self._status_channel.recv(32))
        return self._code

    def status(self) -> str | None:
        """Its psutil status, or None once it is gone."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.exit_code() is None and self._process and self._process.is_running():
                status = self._process.status()
                # A process shows as a zombie as soon as its first thread has ended.
                if status != psutil.STATUS_ZOMBIE or self._process.num_threads() > 1:
                    return status
        return None

    def signal(self, number: int) -> None:
        # psutil makes sure that the id has not passed to another process.
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process:
                self._process.send_signal(number)


class ForkServer:
    """Use it from a thread that outlives it: the kernel kills the process when that thread ends."""

    def __init__(self, interface: str = "lo") -> None:
        self._interface = interface
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._warm = False

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        requests.setblocking(False)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "bulkhead.worker.main", str(os.getpid()), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                # Standard output belongs to the program that made the engine.
                stdout=2,
                pass_fds=[theirs.fileno()],
                env=_environment(self._interface),
            )
        self._warm = False
        return process, requests

    async def fork(
        self, spawn_request: SpawnRequest, files: RankDescriptors, status_channel: socket.socket
    ) -> ForkedProcess:
        """`status_channel` is the other end of `files.status_channel`. Raises `OSError`."""
        if self._warm:
            with contextlib.suppress(OSError):
                return await self._request_fork(spawn_request, files, status_channel, _FORK_TIMEOUT_S)
            await self.close()
            # It may have woken up and answered just before it was killed, along with that rank.
            with contextlib.suppress(BlockingIOError):
                while status_channel.recv(32):
                    pass
        try:
            return await self._request_fork(spawn_request, files, status_channel, IMPORT_TIMEOUT_S)
        except OSError:
            await self.close()
            raise

    async def _request_fork(
        self,
        spawn_request: SpawnRequest,
        files: RankDescriptors,
        status_channel: socket.socket,
        timeout_s: float,
    ) -> ForkedProcess:
        process, requests = self._running = self._running or self._start()
        process.send_signal(signal.SIGCONT)
        socket.send_fds(requests, [msgspec.json.encode(spawn_request)], files)
        pids: list[int] = []

        def answered() -> bool:
            with contextlib.suppress(BlockingIOError):
                pids.append(int(status_channel.recv(32)))
            return bool(pids) or process.poll() is not None

        await wait_for(answered, timeout_s, _POLL_S if self._warm else 10 * _POLL_S)
        if pids:
            self._warm = True
            return ForkedProcess(pids[0], status_channel)
        if process.poll() is None:
            raise TimeoutError(f"the process that forks ranks did not answer within {timeout_s:g} s")
        raise ChildProcessError(
            f"the process that forks ranks ended with status {process.returncode}; see the log"
        )

    def kill(self) -> None:
        """From any thread. The ranks die with it."""
        if running := self._running:
            running[0].kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                running[0].wait(2)

    async def close(self) -> None:
        """Any ranks that are left die with it."""
        if self._running:
            (process, requests), self._running = self._running, None
            requests.close()
            # Give it a moment to reap the last ranks: a container may have no init process that would.
            await wait_for(lambda: process.poll() is not None, 0.5 if self._warm else 0)
            process.kill()
            await wait_for(lambda: process.poll() is not None, 2)
        self._warm = False
