"""From token ids to the first hidden states."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bulkhead.models.layers.base import Layer
from bulkhead.models.layers.context import ForwardContext, LoadContext
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.layers.linear import Linear
from bulkhead.models.loader.weight_loader import WeightSlice
from bulkhead_kernels.operands import Matrix


@dataclass
class PositionEmbedding(Layer):
    """Adds a learned vector for each position, in place. Every rank holds them all."""

    module: str
    length: int
    size: int
    offset: int = 0
    """The row of position 0."""

    def load(self, context: LoadContext) -> None:
        rows = self.offset + self.length
        piece = WeightSlice.of_rows(self.module, (rows, self.size), range(rows))
        self._matrix = context.weights.stack([[context.weights.open(piece)]])

    def __call__(self, x: Hidden) -> Hidden:
        x.context.kernels.embed(x.tensor, self._matrix, x.context.batch.positions, -self.offset, add=True)
        return x


@dataclass(kw_only=True)
class Embedding(Layer):
    """Ranks split the vocabulary. Each gives zeros for the tokens that it lacks, and they sum."""

    vocab_size: int
    size: int
    module: str = "embed_tokens"
    scale: float = 1.0
    projection: Linear | None = None
    """To the hidden size. It comes before the sum over ranks, so it must have no bias."""
    positions: PositionEmbedding | None = None
    buffer: str = "residual"

    def load(self, context: LoadContext, tied: Matrix | None = None) -> None:
        """`tied` is the head's matrix, if the two share it."""
        tokens, weights = context.shard.of(self.vocab_size), context.weights
        piece = WeightSlice.of_rows(self.module, (self.vocab_size, self.size), tokens)
        self.matrix, self._first = tied or weights.stack([[weights.open(piece)]]), tokens.start
        # transformers rounds the scale to the activations' type, and so did training.
        self._scale = float(torch.tensor(self.scale, dtype=weights.kernels.dtype))
        self._out = context.add_buffer(self.buffer, self.size)
        super().load(context)

    def embed(self, context: ForwardContext, tokens: Tensor | None = None) -> Hidden:
        """Of the batch's tokens, or of these in their place."""
        tokens = context.batch.tokens if tokens is None else tokens
        x = Hidden(context, self._out)
        context.kernels.embed(x.tensor, self.matrix, tokens, self._first, self._scale)
        if self.projection:
            x = self.projection(x)
        context.all_reduce(x.tensor)
        return self.positions(x) if self.positions else x
