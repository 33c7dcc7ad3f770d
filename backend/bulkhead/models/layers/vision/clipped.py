"""The attention and MLP of Gemma 4's tower. Each product may clip its own input, so none are fused."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bulkhead.models.layers.attention import TokenMixer
from bulkhead.models.layers.base import Layer
from bulkhead.models.layers.context import Buffer, LoadContext
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from bulkhead.models.layers.rope import Rope
from bulkhead.models.layers.vision.context import tower_context
from bulkhead.models.parallel import scaled
from bulkhead_kernels.operands import Activation, Norm

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


@dataclass
class ClippedLinear(Layer):
    """If `clipped`, it clamps its input and its output to learned bounds."""

    kind: type[ColumnParallelLinear] | type[RowParallelLinear]
    module: str
    inputs: int
    outputs: int
    clipped: bool

    def __post_init__(self) -> None:
        self.linear = self.kind((f"{self.module}.linear",), self.inputs, (self.outputs,))

    def load(self, context: LoadContext, part: Any = None) -> None:
        """`part` is what the linear layer's own `load` takes."""
        self.linear.load(context, part)
        names = [f"{context.scope}{self.module}.{bound}" for bound in _BOUNDS if self.clipped]
        self._bounds = [context.weights.parameter(name, (), Tensor.flatten) for name in names]
        if self.clipped:
            context.add_buffer("clipped", self.inputs)

    def __call__(self, x: Hidden) -> Hidden:
        if not self.clipped:
            return self.linear(x)
        low, high, lowest, highest = (bound[0] for bound in self._bounds)
        inputs = Hidden(x.context, Buffer("clipped", x.tensor.shape[1]))
        torch.clamp(x.tensor, low, high, out=inputs.tensor)
        result = self.linear(inputs)
        result.tensor.clamp_(lowest, highest)
        return result


@dataclass(kw_only=True)
class ClippedAttention(TokenMixer):
    """Queries, keys and values are normalized by head. Each half of a head has a RoPE of its own."""

    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    clipped: bool

    def __post_init__(self) -> None:
        hidden, size, clipped = self.hidden_size, self.head_size, self.clipped
        self.q, self.k, self.v = (
            ClippedLinear(ColumnParallelLinear, f"self_attn.{name}_proj", hidden, heads * size, clipped)
            for name, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads))
        )
        self.out = ClippedLinear(RowParallelLinear, "self_attn.o_proj", self.heads * size, hidden, clipped)

    def split_limits(self) -> dict[str, int]:
        return {"attention heads": self.heads}

    def load(self, context: LoadContext) -> None:
        heads, kv_heads = context.shard.heads(self.heads, self.kv_heads)
        self._own_heads, size, weights = (len(heads), len(kv_heads)), self.head_size, context.weights
        for linear, own in ((self.q, heads), (self.k, kv_heads), (self.v, kv_heads)):
            linear.load(context, [scaled(own, size)])
        self.out.load(context, scaled(heads, size))
        gains = [
            weights.parameter(
                f"{context.scope}self_attn.{name}.weight", (size,), partial(torch.tile, dims=(count,))
            )
            for name, count in zip(("q_norm", "k_norm"), self._own_heads, strict=True)
        ]
        gains.append(weights.constant(torch.ones(len(kv_heads) * size)))
        self._norms = [Norm(gain, self.eps) for gain in gains]
        self._qkv = context.add_buffer("expanded", sum(map(len, gains)))
        self._attended = context.add_buffer("inner", len(gains[0]))

    def __call__(self, x: Hidden, rope: Rope | None = None) -> Hidden:
        context = tower_context(x)
        kernels, qkv = context.kernels, context.empty(self._qkv)
        parts = qkv.split([len(norm.weight) for norm in self._norms], dim=1)
        for part, linear, norm in zip(parts, (self.q, self.k, self.v), self._norms, strict=True):
            kernels.group_norm(part, linear(x).tensor, norm, self.head_size)
        # A head is [column or row, first or second of a pair, pairs]. `AxialRope` turns [first or second,
        # row or column, pairs], and scores do not depend on the order.
        turned = qkv[:, : -parts[2].shape[1]].unflatten(1, (-1, 2, 2, self.head_size // 4))
        turned.copy_(turned.flip(2).transpose(2, 3))
        attended = Hidden(context, self._attended)
        kernels.encoder_attention(
            attended.tensor, qkv, *self._own_heads, *context.patches.whole, 1.0, context.angles
        )
        return self.out(attended)


@dataclass(kw_only=True)
class ClippedMLP(Layer):
    hidden_size: int
    inner_size: int
    activation: Activation
    clipped: bool

    def __post_init__(self) -> None:
        hidden, inner = self.hidden_size, self.inner_size
        self.gate = ClippedLinear(ColumnParallelLinear, "mlp.gate_proj", hidden, inner, self.clipped)
        self.up = ClippedLinear(ColumnParallelLinear, "mlp.up_proj", hidden, inner, self.clipped)
        self.down = ClippedLinear(RowParallelLinear, "mlp.down_proj", inner, hidden, self.clipped)

    def split_limits(self) -> dict[str, int]:
        return {"units in an MLP": self.inner_size}

    def __call__(self, x: Hidden) -> Hidden:
        gate, up = self.gate(x), self.up(x)
        x.context.kernels.multiply(up.tensor, up.tensor, gate.tensor, self.activation)
        return self.down(up)
