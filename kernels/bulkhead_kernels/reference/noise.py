"""Counter-based Gumbel noise. Every kernel set draws these same bits."""

import torch
from torch import Tensor

_MASK = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, on values held in int64."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _MASK
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _MASK
    return x ^ (x >> 16)


def gumbel(key: int, tokens: int) -> Tensor:
    """The noise for each token id under one 64-bit key."""
    low, high = key & _MASK, (key >> 32) & _MASK
    bits = _mix((_mix(torch.arange(tokens) ^ low) + high) & _MASK)
    # Winners come from the smallest values of `tail`, where float32 is densest. Its top is cut off
    # so that it never rounds to 1.
    tail = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-tail))
