"""A child process for work whose cost a client or a checkpoint decides: templates, grammars, images.

A thread can be neither stopped nor given a memory limit, and a crash in the stub is final.
"""

import importlib
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from msgspec import msgpack

from bulkhead.errors import BulkheadError, InvalidArgument, Unavailable, error_for
from bulkhead.limits import SANDBOX_BYTES, SANDBOX_CPU_S

_HEADER = struct.Struct("<I")
_PATIENCE_S = 60
# Less than any thread of the stub has, so that what passes here cannot overflow a stack there.
_STACK_BYTES = 1 << 20


class NeedsNextTier(Exception):
    """The job costs more than this try allows, and is to start over where it may take longer."""


class _Child:
    def __init__(self, memory: int) -> None:
        self.link, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(memory)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        self.link.settimeout(_PATIENCE_S)

    def stop(self) -> int | None:
        self.process.kill()
        try:
            return self.process.wait(5)
        except subprocess.TimeoutExpired:
            return None


class Sandbox:
    """Calls that overlap get a process each. One starts when none is idle, and is kept for later calls."""

    def __init__(
        self,
        cpu_s: float = SANDBOX_CPU_S,
        *,
        final: bool = True,
        memory: int = SANDBOX_BYTES,
        advice: str = "simplify it",
    ) -> None:
        """A call that passes `cpu_s` raises `NeedsNextTier`, or is refused if its tier is the `final` one."""
        self._cpu_s, self._final, self._memory, self._advice = cpu_s, final, memory, advice
        self._lock = threading.Lock()
        self._idle: list[_Child] = []
        self._busy: set[_Child] = set()
        self._closed = False

    def call(self, what: str, function: Callable[..., Any], *arguments: object) -> Any:
        """`function` is a module's own; arguments and result are plain data. `what` names it in errors."""
        job = msgpack.encode((function.__module__, function.__name__, self._cpu_s, arguments))
        child = None
        try:
            child = self._take()
            _send(child.link, job)
            code, result = msgpack.decode(_receive(child.link))
        except (OSError, EOFError):
            raise self._failure(what, self._discard(child) if child else None) from None
        self._give_back(child)
        if code:
            raise error_for(code, f"{what} {result}")
        return result

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle, self._idle, busy = self._idle, [], list(self._busy)
        for child in idle:
            self._discard(child)
        for child in busy:
            child.stop()

    def _failure(self, what: str, status: int | None) -> Exception:
        if status == -signal.SIGPROF and not self._final:
            return NeedsNextTier()
        if status not in (-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV):
            return Unavailable(f"{what} could not be completed; try again later")
        limit = f"{self._cpu_s:g} s" if status == -signal.SIGPROF else "the memory that it may use"
        return InvalidArgument(f"{what} takes more than {limit}; {self._advice}")

    def _take(self) -> _Child:
        with self._lock:
            if self._closed:
                raise EOFError
            while self._idle and self._idle[-1].process.poll() is not None:
                self._idle.pop().link.close()
            child = self._idle.pop() if self._idle else _Child(self._memory)
            self._busy.add(child)
            return child

    def _give_back(self, child: _Child) -> None:
        with self._lock:
            if not self._closed:
                self._busy.remove(child)
                return self._idle.append(child)
        self._discard(child)

    def _discard(self, child: _Child) -> int | None:
        with self._lock:
            self._busy.discard(child)
        with child.link:
            return child.stop()


def _send(link: socket.socket, data: bytes) -> None:
    link.sendall(_HEADER.pack(len(data)) + data, socket.MSG_NOSIGNAL)


def _receive(link: socket.socket) -> bytearray:
    return _exactly(link, _HEADER.unpack(_exactly(link, _HEADER.size))[0])


def _exactly(link: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (part := link.recv(min(size - len(data), 1 << 20))):
            raise EOFError
        data += part
    return data


def _serve() -> None:
    """The child's loop. It ends with its parent: at once if idle, else when the call's time is up."""
    link = socket.socket(fileno=0)
    while True:
        module, name, cpu_s, arguments = msgpack.decode(_receive(link))
        function = getattr(importlib.import_module(module), name)
        # The signal has no handler, so it also ends native code. CPU time is fair on a busy machine.
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        try:
            answer = msgpack.encode(("", function(*arguments)))
        except MemoryError:
            os.abort()
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            known = error if isinstance(error, BulkheadError) else InvalidArgument(f"failed: {error}")
            answer = msgpack.encode((known.code, _one_line(known.reason)))
        signal.setitimer(signal.ITIMER_PROF, 0)
        _send(link, answer)


def _one_line(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in " ".join(text[:2000].split()))[:400]


if __name__ == "__main__":
    inherited, allowed = resource.getrlimit(resource.RLIMIT_AS)[0], int(sys.argv[1])
    if inherited == resource.RLIM_INFINITY or inherited > allowed:
        resource.setrlimit(resource.RLIMIT_AS, (allowed, allowed))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    threading.stack_size(_STACK_BYTES)
    server = threading.Thread(target=_serve)
    server.start()
    server.join()
