"""A child process for work whose cost a client or a checkpoint decides: templates, grammars, patterns.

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


class Sandbox:
    """Runs one call at a time. The process starts on first use, and again after a call has ended it."""

    def __init__(self, cpu_s: float = SANDBOX_CPU_S) -> None:
        self._cpu_s = cpu_s
        self._turn = threading.Lock()
        self._life = threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._closed = False

    def call(self, what: str, function: Callable[..., Any], *arguments: object) -> Any:
        """`function` is a module's own; arguments and result are plain data. `what` names it in errors."""
        job = msgpack.encode((function.__module__, function.__name__, self._cpu_s, arguments))
        if not self._turn.acquire(timeout=_PATIENCE_S):
            raise Unavailable(f"{what} waited {_PATIENCE_S} s behind other requests; try again later")
        try:
            link = self._link()
            _send(link, job)
            code, result = msgpack.decode(_receive(link))
        except (OSError, EOFError):
            status = self._stop()
            if status not in (-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV):
                raise Unavailable(f"{what} could not be completed; try again later") from None
            limit = f"{self._cpu_s:g} s" if status == -signal.SIGPROF else "the memory that it may use"
            raise InvalidArgument(f"{what} takes more than {limit}; simplify it") from None
        finally:
            self._turn.release()
        if code:
            raise error_for(code, f"{what} {result}")
        return result

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _link(self) -> socket.socket:
        if self._child and self._child[0].poll() is not None:
            self._stop()
        with self._life:
            if self._closed:
                raise EOFError
            if self._child is None:
                ours, theirs = socket.socketpair()
                with theirs:
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__],
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                        start_new_session=True,
                    )
                ours.settimeout(_PATIENCE_S)
                self._child = process, ours
            return self._child[1]

    def _stop(self) -> int | None:
        with self._life:
            if self._child is None:
                return None
            (process, link), self._child = self._child, None
            with link:
                process.kill()
                try:
                    return process.wait(5)
                except subprocess.TimeoutExpired:
                    return None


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
        except Exception as error:
            known = error if isinstance(error, BulkheadError) else InvalidArgument(f"failed: {error}")
            answer = msgpack.encode((known.code, _one_line(known.reason)))
        signal.setitimer(signal.ITIMER_PROF, 0)
        _send(link, answer)


def _one_line(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in " ".join(text[:2000].split()))[:400]


if __name__ == "__main__":
    inherited = resource.getrlimit(resource.RLIMIT_AS)[0]
    if inherited == resource.RLIM_INFINITY or inherited > SANDBOX_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (SANDBOX_BYTES, SANDBOX_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    threading.stack_size(_STACK_BYTES)
    server = threading.Thread(target=_serve)
    server.start()
    server.join()
