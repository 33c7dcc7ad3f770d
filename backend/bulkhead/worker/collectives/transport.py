"""What carries a collective, and the carrier that torch supplies: NCCL on GPUs, gloo on the CPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor, distributed

from bulkhead.worker.collectives.rendezvous import Rendezvous
from bulkhead.worker.devices.base import Device


class CollectiveError(RuntimeError):
    """A collective timed out, lost a peer, or met a peer that was in another one."""


class Transport(ABC):
    @abstractmethod
    def reducer(self, x: Tensor) -> Callable[[int], None]:
        """An action that sums so many of `x`'s rows over the ranks, in place."""

    @abstractmethod
    def gather(self, out: Tensor, part: Tensor, widths: list[int]) -> None:
        """Put the ranks' columns side by side."""

    @abstractmethod
    def set_timeout(self, seconds: float) -> None: ...


class TorchTransport(Transport):
    def __init__(self, rendezvous: Rendezvous, device: Device, timeout_s: float) -> None:
        self._ranks = rendezvous.place.ranks
        self._ordered = device.backend == "gloo" and self._ranks > 2
        distributed.init_process_group(
            device.backend,
            store=rendezvous.store,
            rank=rendezvous.place.rank,
            world_size=self._ranks,
            timeout=timedelta(seconds=timeout_s),
            device_id=device.torch_device if device.backend == "nccl" else None,
        )
        assert distributed.group.WORLD is not None
        self._group = distributed.group.WORLD

    def _stack(self, part: Tensor) -> Tensor:
        parts = part.new_empty((self._ranks * len(part), part.shape[1]))
        self._checked(lambda: distributed.all_gather_into_tensor(parts, part, self._group))
        return parts.view(self._ranks, *part.shape)

    @staticmethod
    def _checked(collective: Callable[[], object]) -> None:
        try:
            collective()
        except RuntimeError as error:
            raise CollectiveError(str(error)) from error

    def reducer(self, x: Tensor) -> Callable[[int], None]:
        def reduce(tokens: int) -> None:
            self._checked(lambda: distributed.all_reduce(x[:tokens], group=self._group))

        def reduce_in_order(tokens: int) -> None:
            # Gloo's order of summing depends on the message's size, and so on the batch. With two
            # terms the order does not matter.
            first, second, *others = self._stack(x[:tokens])
            total = torch.add(first, second, out=x[:tokens])
            for other in others:
                total += other

        return reduce_in_order if self._ordered else reduce

    def gather(self, out: Tensor, part: Tensor, widths: list[int]) -> None:
        padded = torch.nn.functional.pad(part, (0, max(widths) - part.shape[1])).contiguous()
        for columns, theirs in zip(out.split(widths, 1), self._stack(padded), strict=True):
            columns.copy_(theirs[:, : columns.shape[1]])

    def set_timeout(self, seconds: float) -> None:
        self._group.set_timeout(timedelta(seconds=seconds))
