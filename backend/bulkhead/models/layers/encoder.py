"""The layers in which a text encoder differs from a decoder."""

from dataclasses import dataclass

from torch import Tensor

from bulkhead.models.layers.attention import Attention
from bulkhead.models.layers.context import ForwardContext, LoadContext
from bulkhead.models.layers.embedding import Embedding
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.layers.norm import NormLayer
from bulkhead.models.layers.rope import Rope
from bulkhead.models.loader.weight_loader import WeightSlice
from bulkhead_kernels.operands import Matrix, Norm


@dataclass(kw_only=True)
class EncoderAttention(Attention):
    """Each token sees its whole text, so nothing is cached."""

    reach: int | None = None
    """Local attention: how many tokens it sees on either side."""

    def _load_cache(self, context: LoadContext, kv_heads: int) -> None:
        self._heads, self._kv_heads = len(context.shard.heads(self.heads, self.kv_heads)[0]), kv_heads
        self.kv_scales = None
        context.requirements.encoder_reaches.add(self.reach)

    def _attend(self, context: ForwardContext, qkv: Tensor, rope: Rope | None) -> Hidden:
        texts, tokens = context.texts, len(qkv)
        assert texts
        firsts, ends = texts.seen(self.reach, tokens)
        angles = texts.angles(rope.angles(context), tokens) if rope else None
        attended = Hidden(context, self._attended)
        context.kernels.encoder_attention(
            attended.tensor, qkv, self._heads, self._kv_heads, firsts, ends, self.scale, angles
        )
        return attended


@dataclass(kw_only=True)
class EncoderEmbedding(Embedding):
    """The norm of the token's vector, plus those of its position and its token type if the model has them."""

    norm: NormLayer
    num_positions: int = 0
    num_token_types: int = 0
    padding_id: int | None = None
    """RoBERTa gives this token the row of that number among the positions, and starts the others after it."""

    def load(self, context: LoadContext, tied: Matrix | None = None) -> None:
        super().load(context, tied)
        self._positions = self._table(context, "embeddings.position_embeddings", self.num_positions)
        self._token_types = self._table(context, "embeddings.token_type_embeddings", self.num_token_types)
        context.requirements.padding_id = self.padding_id

    def _table(self, context: LoadContext, module: str, rows: int) -> Matrix | None:
        piece = WeightSlice.of_rows(module, (rows, self.size), range(rows))
        return context.weights.stack([[context.weights.open(piece)]]) if rows else None

    def embed(self, context: ForwardContext, tokens: Tensor | None = None) -> Hidden:
        x, texts = super().embed(context, tokens), context.texts
        assert texts
        count = len(x.tensor)
        if self._token_types:
            types = texts.token_types if self.num_token_types > 1 else texts.zeros
            context.kernels.embed(x.tensor, self._token_types, types[:count], add=True)
        if self._positions:
            context.kernels.embed(x.tensor, self._positions, texts.positions[:count], add=True)
        return self.norm(x)


class BiaslessLayerNorm(NormLayer):
    def load(self, context: LoadContext) -> None:
        weight = context.weights.vector(context.scope + self.module, "weight", self.size)
        self.weights = Norm(weight, self.eps, True, None)
        self._out = context.add_buffer(self.buffer, self.size)


class NoNorm(NormLayer):
    """Stands in a block whose input has just been normalized."""

    def load(self, context: LoadContext) -> None:
        pass

    def __call__(self, x: Hidden) -> Hidden:
        return x
