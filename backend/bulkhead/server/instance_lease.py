"""Which of the stubs with a model's name is the current one.

After a reload or an unload, Triton keeps the old copy for as long as any gRPC stream that has used it
stays open, and does not tell it so. Stubs therefore announce themselves by abstract sockets.
"""

import contextlib
import hashlib
import os
import socket
import time
from collections.abc import Iterable

from bulkhead import abstract_sockets
from bulkhead.server.launcher_channel import GaugeKey, LauncherChannel


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]


def _bind(name: str) -> socket.socket | None:
    with contextlib.suppress(OSError):
        return abstract_sockets.bind(name)
    return None


class InstanceLease:
    def __init__(
        self, model: str, version: str, instance: str | None, launcher: LauncherChannel | None = None
    ) -> None:
        """`instance` tells a copy's instances apart, if it has several."""
        self.version, self.instance, self._launcher = version, instance, launcher
        self._model = f"bulkhead-{_digest(os.stat('/proc/self/ns/pid').st_ino, os.getppid(), model)}"
        self._version, self._instance = _digest(version), _digest(instance)
        self._name = f"{self._model}-{self._version}-{self._instance}"
        self._started_ns = 0
        self._announcement: socket.socket | None = None
        self._gauge_lock: socket.socket | None = None

    def begin(self) -> None:
        """Call this once the model is loaded."""
        self._started_ns = time.monotonic_ns()
        self._announcement = _bind(f"{self._name}-{self._started_ns}")

    def _stubs(self) -> list[tuple[str, str, int]]:
        """The version, instance and start of each live stub with this name."""
        names = abstract_sockets.bound_names(rf"{self._model}-(\w+)-(\w+)-(\d+)")
        return [(name[1], name[2], int(name[3])) for name in names]

    def _later(self) -> list[tuple[str, str]]:
        return [(version, instance) for version, instance, began in self._stubs() if began > self._started_ns]

    def count_older(self) -> int:
        """How many copies that this one has replaced are still draining."""
        return sum(
            (version, instance) == (self._version, self._instance) and began < self._started_ns
            for version, instance, began in self._stubs()
        )

    def is_superseded(self) -> bool:
        return (self._version, self._instance) in self._later()

    def has_later_version(self) -> bool:
        return any(version != self._version for version, _ in self._later())

    def try_lock_gauges(self) -> bool:
        """One stub at a time holds this lock, and only that one exports the model's gauges."""
        self._gauge_lock = self._gauge_lock or _bind(self._name)
        return self._gauge_lock is not None

    def note_gauges(self, keys: Iterable[GaugeKey]) -> None:
        """The holder of the lock says which series it has, since they stay on the page if it dies."""
        if self._launcher and self._gauge_lock:
            self._launcher.post_gauges(self._name, list(keys))

    def noted_gauges(self) -> list[GaugeKey]:
        return self._launcher.gauges(self._name) if self._launcher else []

    def unlock_gauges(self) -> None:
        if self._gauge_lock:
            self._gauge_lock.close()
            self._gauge_lock = None
