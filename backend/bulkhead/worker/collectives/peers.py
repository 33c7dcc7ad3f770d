"""The decoder's view of the other ranks. Every layer and collective is posted to the board."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bulkhead.board import ENTERED, LAYER, LEFT, OPERATION, OPERATIONS, Board
from bulkhead.worker.collectives.rendezvous import Rendezvous
from bulkhead.worker.collectives.shared_memory import SharedMemoryTransport
from bulkhead.worker.collectives.transport import TorchTransport, Transport
from bulkhead.worker.devices.base import Device
from bulkhead_kernels.interface import Kernels

_ALL_REDUCE, _ALL_GATHER, _SEND, _RECEIVE = map(
    OPERATIONS.index, ("all_reduce", "all_gather", "send", "receive")
)
_RECORDED = 16


class Collectives:
    def __init__(self, rendezvous: Rendezvous, device: Device, kernels: Kernels, board: Board) -> None:
        self.rendezvous, self.device, self.kernels, self.board = rendezvous, device, kernels, board
        self._cells = board.cells
        self._layer = torch.frombuffer(board.memory, dtype=torch.int64)[LAYER : LAYER + 1]
        self._recent: deque[tuple[int, int, int]] = deque(maxlen=_RECORDED)

        settings, place = device.settings, device.place
        team = settings.tensor_parallel_size
        # Until warm-up is over a peer may be compiling, and the supervisor's deadline should come first.
        patience_s = 2 * max(settings.startup_timeout_s, settings.collective_timeout_s)
        shared = None
        nearby = device.name == "cpu" and place.local_ranks == place.ranks
        if team > 1 and nearby and not settings.disable_custom_all_reduce:
            shared = SharedMemoryTransport.join(rendezvous, team, patience_s)
            if shared is None:
                device.notes.append("the ranks cannot share memory through /proc, so they use gloo")
        needs_torch = place.ranks > (team if shared else 1)
        self._torch = TorchTransport(rendezvous, device, patience_s) if needs_torch else None
        self._stage: Transport | None = shared or self._torch

    @property
    def digest(self) -> int:
        """Equal on all ranks of a stage as long as none has skipped a collective."""
        return self._cells[ENTERED] & 0xFFFFFFFF

    def recent(self) -> list[dict[str, Any]]:
        """The last collectives, in the terms of torch's flight recorder, which cannot see shared memory."""
        left = self._cells[LEFT]
        return [
            {
                "collective_seq_id": number,
                "profiling_name": f"bulkhead:{OPERATIONS[operation]}",
                "input_sizes": [[tokens]],
                "state": "completed" if number <= left else "started",
                "retired": number <= left,
            }
            for number, operation, tokens in self._recent.copy()
        ]

    def tighten_timeout(self) -> None:
        for transport in filter(None, (self._stage, self._torch)):
            transport.set_timeout(self.device.settings.collective_timeout_s)

    def enter_layer(self, index: int) -> None:
        self.kernels.post(self._layer, index + 1)

    def leave_layers(self) -> None:
        self.kernels.post(self._layer, 0)

    def all_reduce(self, x: Tensor) -> None:
        assert self._stage
        self._in_order(_ALL_REDUCE, self._stage.reducer(x), x)

    def all_gather(self, out: Tensor, part: Tensor, widths: list[int]) -> None:
        stage = self._stage
        assert stage
        self.perform(_ALL_GATHER, lambda _: stage.gather(out, part, widths), len(out))

    def send(self, x: Tensor) -> None:
        link = self._torch
        assert link
        self._in_order(_SEND, lambda tokens: link.send(x[:tokens]), x)

    def receive(self, x: Tensor) -> None:
        link = self._torch
        assert link
        self._in_order(_RECEIVE, lambda tokens: link.receive(x[:tokens]), x)

    def _in_order(self, operation: int, action: Callable[[int], None], x: Tensor) -> None:
        self.kernels.call_host(lambda tokens: self.perform(operation, action, tokens), len(x))

    def perform(self, operation: int, action: Callable[[int], None], tokens: int) -> None:
        """After an error the board still shows the rank inside the collective."""
        cells = self._cells
        cells[OPERATION] = operation
        cells[ENTERED] = number = cells[ENTERED] + 1
        self._recent.append((number, operation, tokens))
        action(tokens)
        cells[LEFT] += 1
