"""What layers are given while they load, and in a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from bulkhead.ipc.cache_spec import CacheSpec, StateSpec
from bulkhead.models.layers.lora import LoraWeights
from bulkhead.models.loader.weight_loader import WeightLoader, WeightSlice
from bulkhead.models.packed_texts import PackedTexts
from bulkhead.models.parallel import Communicator, Shard
from bulkhead.models.protocol import ForwardBatch
from bulkhead_kernels.interface import Fp8Arithmetic, Kernels
from bulkhead_kernels.operands import KVCache, Matrix


class Buffer(NamedTuple):
    """Room for [tokens, width] activations. Buffers with one name are the same memory."""

    name: str
    width: int


class PositionTable(Protocol):
    """Constants for each position, such as RoPE's angles. Equal ones are built once."""

    def table(self, positions: int) -> Tensor: ...


@dataclass
class Requirements:
    """What a stage's layers need besides their weights."""

    buffer_widths: dict[str, int] = field(default_factory=dict)
    cache_specs: list[CacheSpec] = field(default_factory=list)
    state_specs: list[StateSpec] = field(default_factory=list)
    last_mixer: tuple[str, int] | None = None
    """The last cache or state. Tokens affect each other only by writing those, so some can stop after it."""
    shared_caches: dict[str, tuple[int, Tensor | None]] = field(default_factory=dict)
    """The index and the scales of each cache that later layers may read, by its name."""
    position_tables: list[PositionTable] = field(default_factory=list)
    lora_targets: list[list[WeightSlice]] = field(default_factory=list)
    """The modules of each linear layer that takes adapters."""
    encoder_reaches: set[int | None] = field(default_factory=set)
    padding_id: int | None = None
    """These two are for `PackedTexts`."""
    fp8_inputs: bool = False
    """Some layer takes its input in fp8, where the kernels can multiply that."""


@dataclass(frozen=True)
class LoadContext:
    weights: WeightLoader
    shard: Shard
    requirements: Requirements = field(default_factory=Requirements)
    scope: str = ""
    """What stands before the module names of the block that is loading, such as "layers.3."."""

    def add_buffer(self, name: str, width: int) -> Buffer:
        widths = self.requirements.buffer_widths
        widths[name] = max(width, widths.get(name, 0))
        return Buffer(name, width)

    def add_cache(self, spec: CacheSpec) -> int:
        """Gives its index in `ForwardContext.caches` and `ForwardBatch.cache_batches`."""
        specs = self.requirements.cache_specs
        self.requirements.last_mixer = ("cache", len(specs))
        specs.append(spec)
        return len(specs) - 1

    def add_state(self, spec: StateSpec) -> int:
        """Gives its index in `ForwardContext.states`."""
        specs = self.requirements.state_specs
        self.requirements.last_mixer = ("state", len(specs))
        specs.append(spec)
        return len(specs) - 1

    def add_position_table(self, table: PositionTable) -> int:
        """Gives its index in `ForwardContext.position_tables`."""
        tables = self.requirements.position_tables
        if table not in tables:
            tables.append(table)
        return tables.index(table)

    def add_fp8_input(self, *matrices: Matrix) -> bool:
        """Whether these may multiply fp8 activations, which they then do if `ForwardContext.fp8` is set."""
        takes = self.weights.fp8_activations and all(map(Fp8Arithmetic.takes, matrices))
        self.requirements.fp8_inputs |= takes
        return takes


class ForwardContext:
    """A model's working memory, and the batch of the pass that is under way."""

    batch: ForwardBatch
    fp8: Fp8Arithmetic | None
    """The kernels' own, unless no layer has a use for it."""

    def __init__(
        self,
        requirements: Requirements,
        kernels: Kernels,
        shard: Shard,
        communicator: Communicator,
        caches: Sequence[KVCache],
        states: Sequence[Tensor],
        lora: LoraWeights | None,
        max_tokens: int,
        max_model_len: int,
    ) -> None:
        self.kernels, self.shard, self.communicator = kernels, shard, communicator
        self.caches, self.states, self.lora = caches, states, lora
        self._fp8_inputs, self._last_mixer = requirements.fp8_inputs, requirements.last_mixer
        self.position_tables = [
            each.table(max_model_len).to(kernels.device) for each in requirements.position_tables
        ]
        self.texts = None
        if reaches := requirements.encoder_reaches:
            tables, padding_id = self.position_tables, requirements.padding_id
            self.texts = PackedTexts(reaches, padding_id, tables, max_tokens, kernels.device)
        self._memory = {
            name: torch.zeros(max_tokens * width, dtype=kernels.dtype, device=kernels.device)
            for name, width in requirements.buffer_widths.items()
        }
        self._scratch: dict[str, Tensor] = {}
        self.contents: dict[str, Tensor] = {}
        """The tensor that each buffer holds at this point of the pass."""

    def begin(self, batch: ForwardBatch) -> None:
        self.batch, self._num_tokens = batch, len(batch.tokens)
        self.fp8 = self.kernels.fp8 if self._fp8_inputs else None
        self.contents.clear()

    def empty(self, buffer: Buffer) -> Tensor:
        """A tensor to write into, in place of what the buffer held."""
        name, width = buffer
        self.contents[name] = tensor = self._memory[name].as_strided((self._num_tokens, width), (width, 1))
        return tensor

    def scratch(self, name: str, rows: int, width: int) -> Tensor:
        """Float32 memory that grows as needed, and so is only for work that is not recorded."""
        if name not in self._scratch or len(self._scratch[name]) < rows:
            self._scratch.pop(name, None)
            self._scratch[name] = torch.empty(rows, width, dtype=torch.float32, device=self.kernels.device)
        return self._scratch[name][:rows]

    def all_reduce(self, x: Tensor) -> None:
        if self.shard.ranks > 1:
            self.communicator.all_reduce(x)

    def done_with_cache(self, index: int) -> None:
        self._done_with(("cache", index))

    def done_with_state(self, index: int) -> None:
        self._done_with(("state", index))

    def _done_with(self, mixer: tuple[str, int]) -> None:
        if mixer == self._last_mixer and self.batch.drop_tokens:
            self.batch.drop_tokens(list(self.contents.values()))
