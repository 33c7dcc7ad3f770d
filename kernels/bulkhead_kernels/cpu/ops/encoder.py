"""The CPU set's attention for encoders."""

import torch
from torch import Tensor

from bulkhead_kernels.cpu import encoder
from bulkhead_kernels.cpu.ops.base import CpuOps
from bulkhead_kernels.cpu.shapes import expect
from bulkhead_kernels.interface.encoder import EncoderKernels


class CpuEncoderOps(CpuOps, EncoderKernels):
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
        tokens, size = len(out), out.shape[1] // heads
        if heads % kv_heads:
            raise ValueError(f"{heads} query heads cannot share {kv_heads} KV heads")
        expect((tokens, heads * size), out)
        expect((tokens, (heads + 2 * kv_heads) * size), qkv)
        expect((tokens,), firsts, ends, dtype=torch.int32)
        expect((tokens, size), angles)
        if angles is not None:
            self._launch(encoder.rotate, tokens, qkv, angles, heads + kv_heads, head_size=size)
        arguments = (out, qkv, firsts, ends, heads, kv_heads, float(scale))
        self._launch(encoder.attention, tokens, *arguments, head_size=size)
