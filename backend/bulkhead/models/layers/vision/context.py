"""Where a tile's patches lie, and a tower's working memory."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bulkhead.models.layers.context import Buffer, ForwardContext
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.protocol import ForwardBatch


class Runs(NamedTuple):
    """For each patch, the run of patches that it sees, as `Kernels.encoder_attention` takes it."""

    firsts: Tensor
    ends: Tensor

    @staticmethod
    def of(groups: Tensor) -> "Runs":
        """Patches see those of their group. The groups' numbers rise."""
        firsts, ends = (torch.searchsorted(groups, groups, right=right) for right in (False, True))
        return Runs(firsts.int(), ends.int())


@dataclass(frozen=True)
class Patches:
    """A tile's patches in the tower's order: window by window, then token by token, then row by row.

    Attention does not depend on the order. In this one a window is a run, and merging patches is a view.
    """

    height: int
    width: int
    """In patches."""
    rows: Tensor
    columns: Tensor
    """Int64 [patches]: each one's place in the tile."""
    tokens: Tensor
    """Int64 [tokens]: each one's index when the tile's tokens go row by row."""
    whole: Runs
    windows: Runs

    @staticmethod
    def of(height: int, width: int, merge: int, window: int, device: torch.device) -> "Patches":
        """`window` is a window's side in tokens, or 0. Nothing here waits for the device."""
        across, each = width // merge, merge * merge
        tokens = torch.arange(height // merge * across, device=device)
        side = window or max(height, width)
        windows, tokens = (tokens // across // side * across + tokens % across // side).sort(stable=True)
        within = torch.arange(each, device=device)
        rows = (tokens // across * merge)[:, None] + within // merge
        columns = (tokens % across * merge)[:, None] + within % merge
        windows = windows[:, None].expand(-1, each).flatten().contiguous()
        whole = Runs.of(torch.zeros_like(windows))
        return Patches(height, width, rows.flatten(), columns.flatten(), tokens, whole, Runs.of(windows))


class TowerContext(ForwardContext):
    """A tower is never recorded, and its tiles differ in size. So its buffers grow as they are needed."""

    patches: Patches
    angles: Tensor | None
    """Float32 [patches, head size], by which queries and keys turn."""

    def enter(self, patches: Patches, angles: Tensor | None) -> None:
        self.patches, self.angles = patches, angles
        self.begin(ForwardBatch(patches.rows, patches.rows, ()))

    def empty(self, buffer: Buffer) -> Tensor:
        if len(self._memory[buffer.name]) < (size := self._num_tokens * buffer.width):
            self._memory[buffer.name] = self._memory[buffer.name].new_empty(size)
        return super().empty(buffer)

    def wrap(self, tensor: Tensor) -> Hidden:
        """A contiguous tensor as the input of layers, whose results then have as many rows as it has."""
        self._num_tokens, self._memory["wrapped"] = len(tensor), tensor.view(-1)
        return Hidden(self, Buffer("wrapped", tensor.shape[1]))


def tower_context(x: Hidden) -> TowerContext:
    assert isinstance(x.context, TowerContext), "this layer belongs in a vision tower"
    return x.context
