"""Attention among a tile's patches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bulkhead.models.layers.attention import Attention
from bulkhead.models.layers.context import LoadContext
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.layers.rope import Rope
from bulkhead.models.layers.vision.context import Patches, tower_context


@dataclass(frozen=True)
class AxialRope:
    """Half of a head's pairs turn by the patch's row, and the others by its column."""

    head_size: int
    theta: float

    def angles(self, patches: Patches) -> Tensor:
        half = self.head_size // 2
        steps = torch.arange(0, half, 2, dtype=torch.float32, device=patches.rows.device)
        frequencies = 1 / self.theta ** (steps / half)
        angles = torch.cat([at[:, None] * frequencies for at in (patches.rows, patches.columns)], dim=1)
        return torch.cat([angles.cos(), angles.sin()], dim=1)


@dataclass(kw_only=True)
class PatchAttention(Attention):
    """Each patch sees the whole tile, or if `windowed` its window. Nothing is cached."""

    windowed: bool = False

    def _load_cache(self, context: LoadContext, kv_heads: int) -> None:
        self._own_heads = self._attended.width // self.head_size, kv_heads

    def __call__(self, x: Hidden, rope: Rope | None = None) -> Hidden:
        context, qkv = tower_context(x), self.qkv(x).tensor
        runs = context.patches.windows if self.windowed else context.patches.whole
        attended = Hidden(context, self._attended)
        context.kernels.encoder_attention(
            attended.tensor, qkv, *self._own_heads, *runs, self.scale, context.angles
        )
        return self.out(attended)
