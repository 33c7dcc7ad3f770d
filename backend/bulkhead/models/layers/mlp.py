"""The dense feed-forward layer."""

from dataclasses import dataclass

from bulkhead.models.layers.base import Layer
from bulkhead.models.layers.context import LoadContext
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear
from bulkhead_kernels.operands import Activation


@dataclass(kw_only=True)
class MLP(Layer):
    """down(f(gate(x)) * up(x)), or down(f(up(x))) if it is not gated. Ranks split its inner units."""

    hidden_size: int
    inner_size: int
    activation: Activation
    gated: bool = True
    output_size: int = 0
    """If not `hidden_size`."""

    up_modules: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """One, or the gate and then the other."""
    down_module: str = "mlp.down_proj"
    bias: bool = False
    transposed: bool = False

    def __post_init__(self) -> None:
        hidden, inner = self.hidden_size, self.inner_size
        sections = (inner, inner) if self.gated else (inner,)
        self.up = ColumnParallelLinear(
            self.up_modules, hidden, sections, bias=self.bias, transposed=self.transposed, buffer="expanded"
        )
        self.down = RowParallelLinear(
            (self.down_module,),
            inner,
            (self.output_size or hidden,),
            bias=self.bias,
            transposed=self.transposed,
        )

    def split_limits(self) -> dict[str, int]:
        return {"units in an MLP": self.inner_size}

    def load(self, context: LoadContext) -> None:
        super().load(context)
        self._inner = context.add_buffer("inner", len(context.shard.of(self.inner_size)))

    def __call__(self, x: Hidden) -> Hidden:
        return self.down(self._activated(x))

    def partial(self, x: Hidden) -> Hidden:
        """This rank's part of the result, for a caller that has more to add before the all-reduce."""
        return Linear.__call__(self.down, self._activated(x))

    def _activated(self, x: Hidden) -> Hidden:
        context, up = x.context, self.up(x)
        inner = Hidden(context, self._inner)
        if context.fp8 and self.down.takes_fp8:
            # Only LoRA reads the unrounded values.
            out = inner.tensor if context.lora else None
            inner.fp8_copy = context.fp8.activate(up.tensor, self.activation, self.gated, out)
        else:
            context.kernels.activate(inner.tensor, up.tensor, self.activation)
        return inner
