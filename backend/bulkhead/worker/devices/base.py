"""What the one runner asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch import Tensor

from bulkhead.ipc.messages import RankInfo
from bulkhead.settings import Settings
from bulkhead_kernels.interface import Kernels


@dataclass
class Region:
    """A stretch of device memory, zero when new."""

    memory: Tensor
    """uint8, aligned to 256 bytes."""
    descriptor: int | None
    """Whoever holds this keeps the memory alive. None if it cannot be shared, and dies with the rank."""
    protect: Callable[[], None] = field(default=lambda: None)
    """Makes it read-only for this process, once all writes to it are done."""


class Device(ABC):
    """Making one checks that the settings can be met, and should be quick."""

    name: Literal["cpu", "cuda"]
    backend: Literal["gloo", "nccl"]
    label: str
    """What an error calls it."""
    torch_device: torch.device
    step_tokens: int
    """The default token budget of a step."""
    usual_state_bytes = 1 << 62
    """The most that a host's ranks give to recurrent states by default."""

    def __init__(self, settings: Settings, rank_info: RankInfo) -> None:
        self.settings = settings
        self.rank_info = rank_info
        self.notes: list[str] = []
        """Lines for the log, sent when loading is done."""

    @abstractmethod
    def kernels(self, dtype: str) -> Kernels:
        """The kernel set for a model of this type. Called once."""

    @abstractmethod
    def check_room(self, weight_bytes: int) -> None:
        """Refuse, with the numbers, if this rank's weights cannot fit."""

    @abstractmethod
    def kv_room(self, profile_run: Callable[[], None]) -> tuple[int, int]:
        """How many bytes this rank's KV cache should take by default, and how many it can take at most.

        The weights are in place. `profile_run` builds a runner on a private scratch block, runs the
        largest steps and drops it. It holds collectives: all ranks call it, or none.
        """

    @abstractmethod
    def create(self, size: int, purpose: Literal["weights", "kv"]) -> Region: ...

    @abstractmethod
    def attach(self, descriptor: int, size: int, purpose: Literal["weights", "kv"]) -> Region:
        """Map what `create` made in another process."""

    @abstractmethod
    def warm_up_batches(self, max_tokens: int, max_sequences: int) -> list[list[int]]:
        """Token counts of batches after which nothing is left to compile."""

    def warm_up_tiles(self, max_tokens: int) -> list[int]:
        """The same for a vision tower whose tiles have any size up to `max_tokens`."""
        return [min(64, max_tokens)]

    def graph_sizes(self, max_sequences: int) -> list[int]:
        """The batch sizes to record decode steps at, rising, if a recording serves only one size."""
        return []

    def mixed_graph_sizes(self, max_tokens: int) -> list[int]:
        """The token counts to record steps of any mix at, likewise."""
        return []

    def reserve_for_graphs(self, sizes: int, layers: int, largest_pass: Callable[[], None]) -> None:  # noqa: B027
        """From within `profile_run`: there will be graphs of so many sizes. The pass holds collectives."""

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Move an array that the caller is done with to the device, without waiting."""
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> Tensor:
        """Start moving a tensor that nothing will write again to the host. It is there at the next mark."""
        return tensor

    def mark(self) -> Callable[[], bool]:
        """A test of whether the device has done all that was launched so far."""
        return lambda: True

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the device. Only loading and speculation may."""

    def spoils_memory(self, error: Exception) -> bool:
        """Whether after this error the device's memory is not to be trusted."""
        return False
