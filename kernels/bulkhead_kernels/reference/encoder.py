"""The reference set's attention for encoders."""

import torch
from torch import Tensor

from bulkhead_kernels.interface.encoder import EncoderKernels
from bulkhead_kernels.reference.attention import rotate


class ReferenceEncoderOps(EncoderKernels):
    def encoder_attention(
        self,
        out: Tensor,
        qkv: Tensor,
        heads: int,
        kv_heads: int,
        firsts: Tensor,
        ends: Tensor,
        scale: float,
        angles: Tensor | None = None,
    ) -> None:
        by_head = qkv.float().unflatten(1, (heads + 2 * kv_heads, -1))
        queries, keys, values = by_head.split([heads, kv_heads, kv_heads], 1)
        if angles is not None:
            queries, keys = (
                rotate(x, angles, interleaved=False).to(qkv.dtype).float() for x in (queries, keys)
            )
        starts = [
            token for token, first in enumerate(firsts.tolist()) if not token or first >= ends[token - 1]
        ]
        for tokens in map(slice, starts, [*starts[1:], len(qkv)]):
            seen = torch.arange(tokens.start, tokens.stop, device=qkv.device)
            grouped = queries[tokens].unflatten(1, (kv_heads, -1))
            scores = torch.einsum("tkgd,skd->kgts", grouped, keys[tokens]) * scale
            scores.masked_fill_((seen < firsts[tokens, None]) | (seen >= ends[tokens, None]), -torch.inf)
            out[tokens] = torch.einsum("kgts,skd->tkgd", scores.softmax(-1), values[tokens]).flatten(1)
