"""The decoder's view of the other ranks. Every layer and collective is posted to the board."""

from collections.abc import Callable

import torch
from torch import Tensor

from bulkhead.board import ENTERED, LAYER, LEFT, OPERATION, OPERATIONS, Board
from bulkhead.worker.collectives.rendezvous import Rendezvous
from bulkhead.worker.collectives.shared_memory import SharedMemoryTransport
from bulkhead.worker.collectives.transport import TorchTransport, Transport
from bulkhead.worker.devices.base import Device
from bulkhead_kernels.interface import Kernels

_ALL_REDUCE, _ALL_GATHER = OPERATIONS.index("all_reduce"), OPERATIONS.index("all_gather")


def _connect(rendezvous: Rendezvous, device: Device) -> Transport:
    settings, place = device.settings, device.place
    # Until warm-up is over a peer may be compiling, and the supervisor's deadline should come first.
    patience_s = 2 * max(settings.startup_timeout_s, settings.collective_timeout_s)
    if device.name == "cpu" and place.local_ranks == place.ranks and not settings.disable_custom_all_reduce:
        if transport := SharedMemoryTransport.join(rendezvous, patience_s):
            return transport
        device.notes.append("the ranks cannot share memory through /proc, so their collectives use gloo")
    rendezvous.gather(0)
    return TorchTransport(rendezvous, device, patience_s)


class Collectives:
    def __init__(self, rendezvous: Rendezvous, device: Device, kernels: Kernels, board: Board) -> None:
        self.rendezvous, self.device, self.kernels, self.board = rendezvous, device, kernels, board
        self._transport = _connect(rendezvous, device) if device.place.ranks > 1 else None
        self._cells = board.cells
        self._layer = torch.frombuffer(board.memory, dtype=torch.int64)[LAYER : LAYER + 1]

    @property
    def digest(self) -> int:
        """Equal on all ranks as long as none has skipped a collective."""
        return self._cells[ENTERED] & 0xFFFFFFFF

    def tighten_timeout(self) -> None:
        if self._transport:
            self._transport.set_timeout(self.device.settings.collective_timeout_s)

    def enter_layer(self, index: int) -> None:
        self.kernels.post(self._layer, index + 1)

    def leave_layers(self) -> None:
        self.kernels.post(self._layer, 0)

    def all_reduce(self, x: Tensor) -> None:
        if self._transport:
            reduce = self._transport.reducer(x)
            self.kernels.call_host(lambda tokens: self.perform(_ALL_REDUCE, reduce, tokens), len(x))

    def all_gather(self, out: Tensor, part: Tensor, widths: list[int]) -> None:
        if transport := self._transport:
            self.perform(_ALL_GATHER, lambda _: transport.gather(out, part, widths), len(out))
        else:
            out.copy_(part)

    def perform(self, operation: int, action: Callable[[int], None], tokens: int) -> None:
        """After an error the board still shows the rank inside the collective."""
        cells = self._cells
        cells[OPERATION] = operation
        cells[ENTERED] += 1
        action(tokens)
        cells[LEFT] += 1
