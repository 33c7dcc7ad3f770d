"""All that a rank knows of a model. Each step of a load gives the object for the next.

registry.open_model → ModelDefinition.loader → ModelLoader.lay_out → ModelWeights.build → Model
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

from bulkhead.ipc.cache_spec import CacheSpec, StateSpec, keeping_everything
from bulkhead.ipc.messages import AdapterModule, ModelSizes
from bulkhead.ipc.pooling import PoolingSpec
from bulkhead.ipc.vision import ImageSpan, VisionSpec
from bulkhead.models.packed_texts import PackedTexts
from bulkhead.models.parallel import Communicator, Shard
from bulkhead_kernels.interface import ArgmaxIndex, Kernels
from bulkhead_kernels.operands import Allocate, Batch, KVCache, StateBatch

Tick = Callable[[], None]
"""Posts progress, so that long work is not taken for a hang."""


@dataclass(frozen=True)
class ImageInputs:
    """The image tokens of one forward pass. Such a pass is never recorded, so it may use any operation."""

    spans: Sequence[ImageSpan]
    indices: Tensor
    """Int64: those of the spans' tokens in the pass, rising."""
    features: Tensor | None
    """Their rows of `TileEncoding.features`. Only the first stage has them."""
    positions: Tensor | None = None
    """Under M-RoPE, int64 [tokens, 3]: the time, row and column of every token of the pass, text included."""
    last_seen: Tensor | None = None
    """Where an image's tokens see each other, int32 [tokens]: the last position that each token sees."""


@dataclass(frozen=True)
class ForwardBatch:
    """The inputs of one forward pass. Tensors are int32, with an entry for each token."""

    tokens: Tensor
    positions: Tensor
    cache_batches: Sequence[Batch]
    """For each of `ModelWeights.cache_specs`, where the tokens lie in that cache."""
    lora_slots: Tensor | None = None
    """None if no token has an adapter."""
    drop_tokens: Callable[[list[Tensor]], None] | None = None
    """The model may call this once no token affects another any more, with every [tokens, width] tensor
    that the rest of the pass reads. The runner can then drop the tokens whose states it has no use for."""
    state_batch: StateBatch | None = None
    """For all of `ModelWeights.state_specs`; None if this stage has none."""
    rope_positions: Tensor | None = None
    """Under M-RoPE, for a pass without images: where RoPE puts each token, in place of `positions`."""
    images: ImageInputs | None = None


@dataclass(frozen=True)
class ArgmaxHead:
    """Finds the largest logit without computing the others."""

    argmax_index: ArgmaxIndex
    firsts: tuple[int, ...]
    """The first token of each rank's part of the vocabulary."""


class TileEncoding(Protocol):
    """One tile on its way through a tower."""

    @property
    def features(self) -> Tensor:
        """[tokens, `VisionSpec.feature_size`], row by row of the tile. It is full after the last block."""

    def run_block(self, index: int) -> None:
        """Each in turn. Any other work may come between two."""


class VisionTower(Protocol):
    """Every stage has one, and only the first stage's can run."""

    @property
    def spec(self) -> VisionSpec: ...

    @property
    def warm_up_blocks(self) -> list[int]:
        """Blocks that between them launch every kernel that the others do."""

    def begin(self, pixels: Tensor) -> TileEncoding:
        """From normalized float32 [height, width, 3], in whole tokens."""


class Model(Protocol):
    """One rank's part of a model, ready to run."""

    @property
    def recordable(self) -> bool:
        """Whether `forward` calls only kernels and the communicator, on tensors that never move.

        A recording would skip anything else, so other models always run eagerly.
        """

    @property
    def argmax_head(self) -> ArgmaxHead | None: ...

    @property
    def tower(self) -> VisionTower | None:
        """None if the model takes no images."""

    @property
    def texts(self) -> PackedTexts | None:
        """An encoder's other inputs, which the runner writes before each pass."""

    def forward(self, batch: ForwardBatch) -> Tensor:
        """Each token's hidden state after this stage, in a buffer that the next call overwrites."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [rows, vocabulary], equal on all ranks, in a buffer that the next call overwrites."""

    def after_pooling(self, pooled: Tensor) -> Tensor:
        """From float32 [texts, hidden] to float32 [texts, `PoolingSpec.size`]. It holds no collective."""

    def load_adapter(self, slot: int, modules: list[AdapterModule]) -> None: ...


@runtime_checkable
class MtpModel(Model, Protocol):
    """A head for multi-token prediction."""

    @property
    def previous_hidden(self) -> Tensor:
        """[tokens, hidden], to be written before a pass: the final state that comes before each token."""


class ModelWeights(Protocol):
    """One rank's weights, each with its place in memory."""

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        """The caches that this stage's layers need, in the order of the layers."""

    @property
    def state_specs(self) -> Sequence[StateSpec]:
        """The same for recurrent states."""

    def fill(self, tick: Tick) -> None:
        """Read the checkpoint. A standby skips this, since its memory is full already."""

    def build(
        self,
        caches: Sequence[KVCache],
        communicator: Communicator,
        max_tokens: int,
        max_model_len: int,
        states: Sequence[Tensor] = (),
    ) -> Model:
        """A model with working memory of its own.

        `caches` has one for each of `cache_specs`, and `states` a [slots, size] for each of `state_specs`.
        """


@dataclass(frozen=True)
class DraftedWeights:
    """A model's weights and its drafter's. The drafter's caches follow the model's, as further layers."""

    target: ModelWeights
    drafter: ModelWeights
    drafter_sizes: ModelSizes

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """A drafter may lag far behind, so its blocks must never be freed behind a window."""
        return [*self.target.cache_specs, *map(keeping_everything, self.drafter.cache_specs)]

    @property
    def state_specs(self) -> Sequence[StateSpec]:
        return self.target.state_specs

    def fill(self, tick: Tick) -> None:
        self.target.fill(tick)
        self.drafter.fill(tick)

    def build(
        self,
        caches: Sequence[KVCache],
        communicator: Communicator,
        max_tokens: int,
        max_model_len: int,
        states: Sequence[Tensor] = (),
    ) -> Model:
        """The model alone."""
        own = caches[: len(self.target.cache_specs)]
        return self.target.build(own, communicator, max_tokens, max_model_len, states)


class ModelLoader(Protocol):
    """A checkpoint, opened for one rank."""

    @property
    def generates(self) -> bool:
        """False for an encoder, a classifier, or a base model with no head."""

    @property
    def pooling(self) -> PoolingSpec: ...

    @property
    def notes(self) -> Sequence[str]:
        """Lines for the log."""

    @property
    def kv_dtype(self) -> torch.dtype: ...

    def lay_out(self, allocate: Allocate) -> ModelWeights:
        """Check the checkpoint and place every weight, touching none. Each call allocates the same."""

    def manifest(self) -> bytes:
        """What a later loader needs to lay the weights out once the files are gone."""


class ModelDefinition(Protocol):
    """What is known from the configuration alone."""

    @property
    def implementation(self) -> Literal["native", "transformers"]:
        """Whose forward code runs: a family's, or that of the library."""

    @property
    def sizes(self) -> ModelSizes: ...

    @property
    def dtype(self) -> str: ...

    def loader(self, shard: Shard, kernels: Kernels, manifest: bytes = b"") -> ModelLoader:
        """With a `manifest` it reads no file, and its weights can be laid out but not filled."""
