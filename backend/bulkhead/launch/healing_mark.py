"""How `serve` tells `bulkhead probe` that it is healing, even while no tritonserver runs.

The mark is a name in the abstract socket namespace. Like the port that it is named for, it belongs to one
network namespace and vanishes with its process.
"""

import contextlib
import socket
from pathlib import Path


class HealingMark:
    def __init__(self, metrics_port: int) -> None:
        self._name = f"bulkhead-healing-{metrics_port}"
        self._holder: socket.socket | None = None

    def set(self, healing: bool) -> None:
        if healing and self._holder is None:
            self._holder = socket.socket(socket.AF_UNIX)
            # A server with the same port on another address may hold it.
            with contextlib.suppress(OSError):
                self._holder.bind(f"\0{self._name}")
        elif not healing and self._holder:
            self._holder.close()
            self._holder = None

    def is_set(self) -> bool:
        """By any process."""
        return f"@{self._name}\n" in Path("/proc/net/unix").read_text("latin-1")
