"""The operations that a device must supply. Each kind of layer has its own in a module of this package.

Activations are [tokens, width] tensors of `Kernels.dtype`. Their rows may be strided (a slice of
the columns of a wider tensor), but each row is contiguous. Kernels write into `out`, and never wait
for the host. No size need be a multiple of a tile.
"""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from bulkhead_kernels.interface.attention import AttentionKernels
from bulkhead_kernels.interface.encoder import EncoderKernels
from bulkhead_kernels.interface.experts import ExpertKernels
from bulkhead_kernels.interface.fp8 import Fp8Arithmetic
from bulkhead_kernels.interface.latent import LatentKernels
from bulkhead_kernels.interface.matrices import ArgmaxIndex, MatrixKernels
from bulkhead_kernels.interface.recurrent import RecurrentKernels
from bulkhead_kernels.interface.rowwise import RowwiseKernels
from bulkhead_kernels.operands import Adapters, Draws

__all__ = ["ArgmaxIndex", "CollectiveError", "Fp8Arithmetic", "HostAction", "Kernels", "Replay"]

Replay = Callable[[int], None]
"""Runs recorded work again, on this many tokens."""
HostAction = Callable[[int], int | None]


class CollectiveError(RuntimeError):
    """A collective timed out, lost a peer, or met a peer that was in another one."""


class Kernels(
    MatrixKernels,
    RowwiseKernels,
    AttentionKernels,
    EncoderKernels,
    LatentKernels,
    RecurrentKernels,
    ExpertKernels,
):
    device: torch.device
    dtype: torch.dtype
    fp8: Fp8Arithmetic | None = None
    """Where the device has it. It can be turned off after a model has loaded, so look it up in each pass."""

    @abstractmethod
    def lora(self, out: Tensor, x: Tensor, adapters: Adapters, slots: Tensor) -> None:
        """In each section, out[t] += (x[t] @ down[s, :r].T) @ up[s, :r], for s = slots[t] and r = ranks[s].

        `slots` is int32. A token whose slot is -1, or whose rank is 0, is left alone.
        """

    @abstractmethod
    def sample(self, out: Tensor, logits: Tensor, draws: Draws) -> None:
        """Write a token for each row of float32 `logits` to int32 `out`, leaving the logits alone.

        The order is temperature, min-p, top-k, top-p; tokens that tie at a cut are all kept. The token
        is the largest of score + Gumbel noise, with the noise that `reference.noise` defines.
        A row that holds NaN or +inf, or nothing but -inf, gives -1.
        """

    def record(self, work: Callable[[], None], tokens: int) -> Replay | None:
        """Record what `work` does with `tokens` tokens, or answer None if this set cannot.

        `work` may call only `call_host`, `post` and the kernels of a forward pass, on tensors
        that stay in place, and might not be run for effect. If `replays_any_batch`, the recording serves
        every batch of up to `tokens` tokens, and of a `Batch` reads only the positions, rows and block
        tables. Otherwise it serves exactly that many, and every `Batch` within the recorded one's bounds.
        """
        return None

    replays_any_batch = False

    def call_host(self, action: HostAction, tokens: int) -> None:
        """Run `action(tokens)` in order with the kernels, in a replay too: this is how collectives join.

        If `replays_any_batch`, the action may return a number, and that replay goes on with so many tokens.
        """
        action(tokens)

    def post(self, cell: Tensor, value: int) -> None:
        """Store `value` in the one int64 of host tensor `cell`, so that another process sees progress."""
        cell.fill_(value)
