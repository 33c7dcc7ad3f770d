"""Which of this machine's GPUs belong to a model, so that none takes another's as a spare.

A GPU that looks idle may belong to a model that is loading or replaying. So each model announces its GPUs
by abstract sockets.
"""

import secrets
import socket
from hashlib import blake2b

from bulkhead import abstract_sockets


def _prefix(gpu: str) -> str:
    return f"bulkhead-gpu-{blake2b(gpu.encode(), digest_size=8).hexdigest()}-"


class GpuClaims:
    def __init__(self) -> None:
        self._held: dict[str, socket.socket] = {}

    def claim(self, gpu: str) -> None:
        """Models may share a GPU that their settings give them."""
        if gpu not in self._held:
            self._held[gpu] = abstract_sockets.bind(_prefix(gpu) + secrets.token_hex(8))

    def claim_spare(self, gpu: str) -> bool:
        """False if another model has it. The claim comes first, so two that try at once cannot both win."""
        self.claim(gpu)
        if len(abstract_sockets.bound_names(rf"{_prefix(gpu)}\w+")) == 1:
            return True
        self._held.pop(gpu).close()
        return False

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()
