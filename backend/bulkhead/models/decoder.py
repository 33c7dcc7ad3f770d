"""The `Model` of every family: an embedding, a stack of blocks and a head, or one stage's part of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from bulkhead.errors import InvalidArgument
from bulkhead.ipc.cache_spec import CacheSpec, StateSpec
from bulkhead.ipc.messages import AdapterModule
from bulkhead.models.layers.base import Layer
from bulkhead.models.layers.context import Buffer, ForwardContext, LoadContext
from bulkhead.models.layers.embedding import Embedding
from bulkhead.models.layers.head import LMHead
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.layers.lora import LoraWeights
from bulkhead.models.layers.pooled import Dense
from bulkhead.models.layers.vision.features import ImageFeatures
from bulkhead.models.layers.vision.tower import TowerWeights
from bulkhead.models.parallel import Communicator
from bulkhead.models.protocol import ForwardBatch, Tick
from bulkhead.settings import Settings
from bulkhead_kernels.operands import KVCache


@dataclass(frozen=True, kw_only=True)
class DecoderWeights:
    """Loaded layers. Only the first stage runs the embedding, and only the last what follows the blocks."""

    embedding: Embedding
    per_layer_inputs: Layer | None
    blocks: dict[int, Layer]
    """This stage's, by their index in the model."""
    final_layers: tuple[Layer, ...]
    head: LMHead
    pooled_layers: tuple[Dense, ...]
    received: Buffer
    """For the hidden states that the stage before sends."""
    passed_on: tuple[Buffer, ...]
    """What else goes from stage to stage."""
    tower: TowerWeights | None
    """Only the first stage's has memory."""
    context: LoadContext
    settings: Settings
    lora_prefix: str

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return self.context.requirements.cache_specs

    @property
    def state_specs(self) -> list[StateSpec]:
        return self.context.requirements.state_specs

    def fill(self, tick: Tick) -> None:
        self.context.weights.fill(tick)
        if self.tower and self.context.shard.stage == 0:
            self.tower.context.weights.fill(tick)

    def build(
        self,
        caches: Sequence[KVCache],
        communicator: Communicator,
        max_tokens: int,
        max_model_len: int,
        states: Sequence[Tensor] = (),
    ) -> "Decoder":
        requirements, shard, kernels = (
            self.context.requirements,
            self.context.shard,
            self.context.weights.kernels,
        )
        lora = None
        if self.settings.enable_lora:
            limits = (self.settings.max_loras, self.settings.max_lora_rank)
            lora = LoraWeights(kernels, requirements.lora_targets, self.lora_prefix, *limits)
        return Decoder(
            self,
            ForwardContext(
                requirements, kernels, shard, communicator, caches, states, lora, max_tokens, max_model_len
            ),
        )


class Decoder:
    recordable = True

    def __init__(self, weights: DecoderWeights, context: ForwardContext) -> None:
        self._weights, self._context = weights, context
        self.tower = weights.tower.build(context.communicator) if weights.tower else None
        self.argmax_head, self.texts = weights.head.argmax_head, context.texts

    def forward(self, batch: ForwardBatch) -> Tensor:
        weights, context, communicator = self._weights, self._context, self._context.communicator
        context.begin(batch)
        images = None
        if batch.images and weights.tower:
            images = ImageFeatures(context, batch.images, weights.tower.spec, weights.received.width)
        if context.shard.stage == 0:
            x = weights.embedding.embed(context)
            if images:
                images.embed(x)
            if weights.per_layer_inputs:
                weights.per_layer_inputs(x)
        else:
            x = Hidden(context, weights.received)
            communicator.receive(x.tensor)
            for buffer in weights.passed_on:
                communicator.receive(context.empty(buffer))
            if images:
                images.receive(min(weights.blocks))
        for index, block in weights.blocks.items():
            communicator.enter_layer(index)
            x = block(x)
            if images:
                images.after_block(index, x)
        if context.shard.last:
            for layer in weights.final_layers:
                x = layer(x)
        else:
            communicator.send(x.tensor)
            for buffer in weights.passed_on:
                communicator.send(context.contents[buffer.name])
            if images:
                images.send()
        return x.tensor

    def logits(self, hidden: Tensor) -> Tensor:
        return self._weights.head.logits(self._context, hidden)

    def after_pooling(self, pooled: Tensor) -> Tensor:
        for layer in self._weights.pooled_layers:
            pooled = layer.apply(self._context.kernels, pooled)
        return pooled

    def load_adapter(self, slot: int, modules: list[AdapterModule]) -> None:
        if self._context.lora is None:
            raise InvalidArgument("this model takes no adapters; set enable_lora to true")
        self._context.lora.load(slot, modules)
