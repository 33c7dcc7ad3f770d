"""The CUDA set's attention for encoders."""

from torch import Tensor

from bulkhead_kernels.cuda.encoder import encoder_attention
from bulkhead_kernels.cuda.ops.base import CudaOps
from bulkhead_kernels.interface.encoder import EncoderKernels


class CudaEncoderOps(CudaOps, EncoderKernels):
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
        encoder_attention(self.chip, out, qkv, heads, kv_heads, firsts, ends, scale, angles)
