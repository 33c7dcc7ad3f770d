"""How `serve` tells `bulkhead probe` that it is healing, even while no tritonserver runs.

The mark is an abstract socket. Like the port that it is named for, it belongs to one network namespace.
"""

import contextlib
import socket

from bulkhead import abstract_sockets


class HealingMark:
    def __init__(self, metrics_port: int) -> None:
        self._name = f"bulkhead-healing-{metrics_port}"
        self._holder: socket.socket | None = None

    def set(self, healing: bool) -> None:
        if healing and self._holder is None:
            # A server with the same port on another address may hold it.
            with contextlib.suppress(OSError):
                self._holder = abstract_sockets.bind(self._name)
        elif not healing and self._holder:
            self._holder.close()
            self._holder = None

    def is_set(self) -> bool:
        """By any process."""
        return bool(abstract_sockets.bound_names(self._name))
