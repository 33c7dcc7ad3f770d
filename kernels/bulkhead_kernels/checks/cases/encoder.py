"""Cases for the attention of encoders."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from bulkhead_kernels.checks.trial import Case, Trial


def packed(lengths: Sequence[int], reach: int | None = None) -> tuple[Tensor, Tensor]:
    """`firsts` and `ends` for inputs of these lengths, in which a token sees `reach` others on each side."""
    counts = torch.tensor(lengths)
    ends = counts.cumsum(0).repeat_interleave(counts)
    firsts, tokens = ends - counts.repeat_interleave(counts), torch.arange(len(ends))
    if reach is not None:
        firsts, ends = firsts.maximum(tokens - reach), ends.minimum(tokens + reach + 1)
    return firsts.int(), ends.int()


def encoder_attention(
    trial: Trial,
    lengths: Sequence[int] = (5, 1, 150, 17, 2, 64),
    heads: int = 3,
    kv_heads: int = 3,
    head_size: int = 32,
    reach: int | None = None,
    rotated: bool = False,
    spread: float = 1.5,
) -> list[Tensor]:
    """The second input is NaN, and is left out of the result."""
    tokens, poisoned = sum(lengths), slice(lengths[0], sum(lengths[:2]))
    qkv, out = trial.rows(tokens, (heads + 2 * kv_heads) * head_size), trial.blank(tokens, heads * head_size)
    qkv[poisoned] = math.nan
    firsts, ends = (trial.put(each, torch.int32) for each in packed(lengths, reach))
    turns = 3 * trial.normal(tokens, head_size // 2)
    angles = trial.put(torch.cat([turns.cos(), turns.sin()], 1), torch.float32) if rotated else None
    scale = spread / math.sqrt(head_size)
    trial.kernels.encoder_attention(out, qkv, heads, kv_heads, firsts, ends, scale, angles)
    return [torch.cat([out[: poisoned.start], out[poisoned.stop :]]).unflatten(1, (heads, -1))]


CASES: dict[str, Case] = {
    "encoder-packed": encoder_attention,
    "encoder-local-rotated": partial(encoder_attention, head_size=64, reach=20, rotated=True),
    "encoder-size72-grouped": partial(
        encoder_attention, lengths=(300,), heads=4, kv_heads=2, head_size=72, rotated=True, spread=3.0
    ),
}
