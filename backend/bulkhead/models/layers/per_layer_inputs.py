"""Per-layer embeddings: each block gets a small vector of its own for each token."""

from dataclasses import dataclass

from bulkhead.models.layers.base import Layer
from bulkhead.models.layers.context import Buffer, LoadContext
from bulkhead.models.layers.embedding import Embedding
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.layers.linear import ReplicatedLinear
from bulkhead_kernels.operands import Activation, Norm

_BUFFER = "per-layer inputs"


@dataclass(kw_only=True)
class PerLayerInputs(Layer):
    """For each block, a row of a table plus a normalized projection of the token's ordinary embedding."""

    hidden_size: int
    vocab_size: int
    layers: int
    size: int
    eps: float
    pad_token_id: int = 0
    """Its row of the table stands for the tokens of images."""

    table_module: str = "embed_tokens_per_layer"
    projection_module: str = "per_layer_model_projection"
    norm_module: str = "per_layer_projection_norm"

    def __post_init__(self) -> None:
        width = self.layers * self.size
        self.buffer = Buffer(_BUFFER, width)
        """Where all blocks' vectors stay for the whole pass, side by side."""
        self.table = Embedding(
            vocab_size=self.vocab_size,
            size=width,
            module=self.table_module,
            scale=self.size**0.5,
            buffer=_BUFFER,
        )
        self.projection = ReplicatedLinear(
            (self.projection_module,), self.hidden_size, (width,), buffer="expanded"
        )

    def load(self, context: LoadContext) -> None:
        super().load(context)
        name = f"{self.norm_module}.weight"
        weight = context.weights.parameter(name, (self.size,), lambda whole: whole.repeat(self.layers))
        # The projection is to be divided by the root of the hidden size, which to a norm is a larger epsilon.
        self._norm = Norm(weight, self.eps * self.hidden_size)

    def __call__(self, x: Hidden) -> Hidden:
        context, projected = x.context, self.projection(x).tensor
        context.kernels.group_norm(projected, projected, self._norm, self.size)
        tokens, images = context.batch.tokens, context.batch.images
        inputs = self.table.embed(
            context, tokens.index_fill(0, images.indices, self.pad_token_id) if images else None
        )
        context.kernels.add(inputs.tensor, projected)
        return inputs


@dataclass(kw_only=True)
class PerLayerGate(Layer):
    """out(f(gate(x)) * input / sqrt(2)), with one block's part of the `PerLayerInputs`.

    It is so narrow that every rank computes all of it, and spares a collective.
    """

    hidden_size: int
    size: int
    index: int
    activation: Activation

    gate_module: str = "per_layer_input_gate"
    out_module: str = "per_layer_projection"

    def __post_init__(self) -> None:
        self.gate = ReplicatedLinear((self.gate_module,), self.hidden_size, (self.size,), buffer="expanded")
        self.out = ReplicatedLinear((self.out_module,), self.size, (self.hidden_size,))

    def load(self, context: LoadContext) -> None:
        super().load(context)
        self._inner = context.add_buffer("inner", self.size)

    def __call__(self, x: Hidden) -> Hidden:
        context, gate = x.context, self.gate(x).tensor
        mine, inner = (
            context.contents[_BUFFER].narrow(1, self.index * self.size, self.size),
            Hidden(context, self._inner),
        )
        context.kernels.multiply(inner.tensor, mine, gate, self.activation, factor=0.5**0.5)
        return self.out(inner)
