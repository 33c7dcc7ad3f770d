"""Attention for text and vision encoders, whose tokens see later ones too and keep no cache."""

from abc import ABC, abstractmethod

from torch import Tensor


class EncoderKernels(ABC):
    @abstractmethod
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
        """Token t attends to the tokens from `firsts[t]` up to `ends[t]`, which include itself.

        Both are int32 and never decrease, so they can describe packed inputs, windows and local attention.
        A padding token sees only itself. Not even NaN passes from one input to another.

        `qkv` is [queries | keys | values], and has no meaning afterwards. Adjacent query heads share a KV
        head. `angles` is float32 [tokens, head size], cosines and then sines; it turns element i of each
        query and key against element i + head size / 2.
        """
