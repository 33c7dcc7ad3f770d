"""All that the supervisor needs of the machines that its ranks run on."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from bulkhead.errors import Unavailable
from bulkhead.ipc.progress_board import Progress

Condition = Literal["running", "stopped", "exited", "unreachable"]


class SpawnFailed(Unavailable):
    """A rank's process could not be started. Another try may succeed."""


class DeviceId(NamedTuple):
    """What a rank and its standby run on: a GPU, or a share of a host's cores."""

    host: str
    name: str
    """For a GPU, as in CUDA_VISIBLE_DEVICES."""


class RankDump(NamedTuple):
    stack: str | None
    collectives: list[dict[str, Any]]
    device_failed: bool | None = None
    """None if the rank did not say."""
    aborted: bool = False
    """It got SIGABRT. That shows seconds before a process with a CUDA context has an exit code."""


class RankProcess(ABC):
    pid: int
    host: str
    device: DeviceId
    location_suffix = ""
    """Appended to error messages, to name the node of a remote rank."""
    channel: socket.socket
    """The command stream. The rank's `WorkerGroup` takes ownership of it."""

    @abstractmethod
    def progress(self) -> Progress:
        """The rank's progress board. Safe on any thread, and never blocks."""

    @abstractmethod
    def condition(self) -> Condition: ...

    @abstractmethod
    def exit_reason(self) -> str | None:
        """How it exited, in words, if it has."""

    async def refresh(self) -> None:  # noqa: B027
        """Update what the three methods above return, or find that the host is unreachable."""

    @abstractmethod
    async def retain_memory(self) -> None:
        """Have the host hold the weights and KV cache that this rank has just allocated."""

    @abstractmethod
    async def share_memory(self) -> None:
        """Have the host pass this rank the weights and KV cache that it holds for that rank number."""

    @abstractmethod
    async def dump(self, timeout_s: float) -> RankDump:
        """What it tells of itself in that time. A stopped rank is woken for this."""

    @abstractmethod
    async def kill(self, timeout_s: float) -> bool:
        """Kill and reap it. False if it is still there after that time."""


class Hosts(ABC):
    @abstractmethod
    async def start(self) -> list[RankProcess]:
        """Start a full set of ranks, each on the host that holds the memory for its rank number."""

    @abstractmethod
    async def release_memory(self) -> None:
        """Release all weights and KV caches."""

    @abstractmethod
    async def place(self, sizes: range, retired: Collection[DeviceId]) -> int:
        """While no memory is held, choose the devices of all later ranks, none of them `retired`.

        `sizes` are tensor parallel sizes, the largest first. Returns the first for which there are enough
        devices, spares included. Raises `Unavailable` if there is none.
        """

    def use_gpus(self) -> None:  # noqa: B027
        """The first ranks have turned out to run on GPUs."""

    @abstractmethod
    async def close(self) -> None: ...

    def abort(self) -> None:  # noqa: B027
        """As much of `close` as another thread can do while the loop is stuck."""
