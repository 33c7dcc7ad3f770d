"""A model's MTP head as a `Model` of its own, with a cache and working memory of its own."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor

from bulkhead.errors import InvalidArgument
from bulkhead.ipc.cache_spec import StateSpec
from bulkhead.ipc.messages import AdapterModule
from bulkhead.models.decoder import DecoderWeights
from bulkhead.models.layers.context import ForwardContext, LoadContext
from bulkhead.models.layers.mtp import MtpHead
from bulkhead.models.parallel import Communicator
from bulkhead.models.protocol import ForwardBatch, Tick
from bulkhead_kernels.operands import KVCache


class MtpWeights:
    state_specs: Sequence[StateSpec] = ()

    def __init__(self, head: MtpHead, target: DecoderWeights) -> None:
        self.head, self.target = deepcopy(head), target
        self._context = context = LoadContext(target.context.weights, target.context.shard)
        if not context.weights.is_dummy and not context.weights.has(head.scope + head.projection_module):
            raise InvalidArgument(
                "speculative_config asks for mtp, but the checkpoint has no weights for such a head "
                f"({head.projection_module} is missing); use one that has kept them, or another method"
            )
        context.add_buffer(target.embedding.buffer, target.embedding.size)
        self.head.load(context)
        self.cache_specs = context.requirements.cache_specs

    def fill(self, tick: Tick) -> None:
        """The target's weight loader has placed the head's weights, and fills them with its own."""

    def build(
        self,
        caches: Sequence[KVCache],
        communicator: Communicator,
        max_tokens: int,
        max_model_len: int,
        states: Sequence[Tensor] = (),
    ) -> "MtpDecoder":
        needs, shard, kernels = self._context.requirements, self._context.shard, self._context.weights.kernels
        context = ForwardContext(
            needs, kernels, shard, communicator, caches, (), None, max_tokens, max_model_len
        )
        previous = torch.zeros(max_tokens, self.head.norm.size, dtype=kernels.dtype, device=kernels.device)
        return MtpDecoder(self, context, previous)


class MtpDecoder:
    recordable = True
    tower = None
    texts = None

    def __init__(self, weights: MtpWeights, context: ForwardContext, previous_hidden: Tensor) -> None:
        self._head, self._target, self._context = weights.head, weights.target, context
        self.previous_hidden, self.argmax_head = previous_hidden, weights.target.head.argmax_head

    def forward(self, batch: ForwardBatch) -> Tensor:
        self._context.begin(batch)
        self._context.communicator.enter_layer(len(self._target.blocks))
        embedded = self._target.embedding.embed(self._context)
        return self._head.predict(embedded, self.previous_hidden[: len(batch.tokens)]).tensor

    def logits(self, hidden: Tensor) -> Tensor:
        return self._target.head.logits(self._context, hidden)

    def after_pooling(self, pooled: Tensor) -> Tensor:
        return pooled

    def load_adapter(self, slot: int, modules: list[AdapterModule]) -> None:
        """The head drafts for every adapter as it does for the base model."""
