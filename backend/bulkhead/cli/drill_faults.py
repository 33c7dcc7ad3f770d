"""The faults of a drill or a soak. Each comes from outside, as a signal to a replica's processes."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM, Signals
from typing import Literal

import psutil

from bulkhead.cli.drill_replica import Replica
from bulkhead.errors import Unavailable, Unsupported

_PTRACE_SEIZE, _PTRACE_O_TRACEEXIT = 0x4206, 0x40


@dataclass(frozen=True)
class Fault:
    part: Literal["rank", "standby", "stub", "tritonserver", "replica"]
    effect: Literal["frozen", "killed", "stopped", "unkillable"]

    @property
    def name(self) -> str:
        return f"{self.part}-{self.effect}"

    @property
    def signal(self) -> Signals:
        return {"frozen": SIGSTOP, "killed": SIGKILL, "stopped": SIGTERM, "unkillable": SIGSTOP}[self.effect]

    def victims(self, replica: Replica, rank: int) -> list[psutil.Process]:
        """Of a replica that has settled."""
        if self.part == "replica":
            found = replica.whole()[:1] if self.effect == "stopped" else replica.whole()
        elif self.part in ("rank", "standby"):
            found = replica.ranks("active" if self.part == "rank" else "standby")[rank : rank + 1]
        else:
            process = replica.stub() if self.part == "stub" else replica.tritonserver()
            found = [process] if process else []
        if not found:
            raise Unavailable(f"the {self.part} ended before the drill's fault; see --incident-dir")
        return found

    @contextlib.contextmanager
    def injected(self, victims: list[psutil.Process]) -> Iterator[None]:
        """On leaving, a frozen replica thaws and an unkillable rank may die. The rest is left to `serve`."""
        with contextlib.ExitStack() as undo:
            _send(self.signal, victims)
            if self.effect == "unkillable":
                undo.enter_context(_kept_from_exiting(victims[0]))
            elif (self.part, self.effect) == ("replica", "frozen"):
                undo.callback(_send, SIGCONT, victims[::-1])
            yield


FAULTS = {
    fault.name: fault
    for fault in (
        Fault("rank", "frozen"),
        Fault("rank", "killed"),
        Fault("stub", "killed"),
        Fault("tritonserver", "killed"),
        Fault("replica", "killed"),
        Fault("replica", "frozen"),
        Fault("replica", "stopped"),
        Fault("rank", "unkillable"),
    )
}
"""In the order of a drill. The last leaves the model with fewer ranks."""


def _send(signal: Signals, processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal)


@contextlib.contextmanager
def _kept_from_exiting(process: psutil.Process) -> Iterator[None]:
    """As under a debugger: SIGKILL stops it short of its exit, with its memory and descriptors.

    That is how a rank that is stuck in a driver looks to its supervisor. Tracing a descendant takes no
    privilege, and ends with the thread that began it.
    """

    def trace() -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.ptrace(_PTRACE_SEIZE, process.pid, None, ctypes.c_void_p(_PTRACE_O_TRACEEXIT)):
            cause = os.strerror(ctypes.get_errno())
            raise Unsupported(
                f"rank-unkillable needs ptrace, which failed: {cause}; leave it out of --faults"
            )

    with ThreadPoolExecutor(1) as tracer:
        tracer.submit(trace).result()
        yield
