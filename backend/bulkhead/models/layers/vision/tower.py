"""A whole vision tower: its description, its loading, and one tile's way through it."""

import re
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from bulkhead.errors import NotFound
from bulkhead.ipc.vision import Processor, VisionSpec
from bulkhead.models.layers.base import Layer
from bulkhead.models.layers.context import LoadContext
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.layers.vision.attention import AxialRope
from bulkhead.models.layers.vision.context import Patches, TowerContext
from bulkhead.models.parallel import Communicator

Layers = tuple[Layer, ...]
"""Each takes the result of the one before."""


@dataclass(frozen=True, kw_only=True)
class Tower:
    """Ranks split its blocks as they do a decoder's. The fields that `VisionSpec` has too are as there."""

    processor: Processor
    image_token_id: int
    patch_size: int
    merge_size: int
    tile_size: int = 0
    max_tile_tokens: int
    width: int
    bidirectional: bool = False

    embedding: Layers
    """From each patch's pixels, as [channel, row, column]."""
    blocks: Layers
    final_layers: Layers
    """After the last block, on each patch."""
    merger: Layers
    """From the states of each token's patches, side by side and row by row, to its embedding."""
    deepstack: dict[int, Layers] = field(default_factory=dict)
    """More mergers, by the block that each follows, rising. The i-th one's result is added to the hidden
    states of the tile's tokens after the decoder's block i."""
    rope: AxialRope | None = None
    window: int = 0
    """The side of a window, in tokens."""

    prefixes: tuple[str, ...]
    """What may stand before its module names. The first that any tensor has is taken."""
    merger_prefixes: tuple[str, ...] = ()
    """The same for `merger`, if it is stored elsewhere."""
    layer_prefix: str
    unused: str = r".*\.(inv_freq|position_ids)"
    """A pattern for tensors under its prefixes that are none of its weights."""

    @property
    def not_its_weights(self) -> str:
        """A pattern for all other tensors of a checkpoint."""
        prefixes = "|".join(map(re.escape, (*self.prefixes, *self.merger_prefixes)))
        return f"(?!{prefixes}).*|{self.unused}"

    def layers(self) -> Iterator[Layer]:
        for layers in (self.embedding, self.blocks, self.final_layers, self.merger, *self.deepstack.values()):
            for layer in layers:
                yield from layer.find(Layer)

    def spec(self, hidden_size: int, mrope: bool) -> VisionSpec:
        return VisionSpec(
            processor=self.processor,
            image_token_id=self.image_token_id,
            patch_size=self.patch_size,
            merge_size=self.merge_size,
            tile_size=self.tile_size,
            max_tile_tokens=self.max_tile_tokens,
            blocks=len(self.blocks),
            width=self.width,
            block_weights=self.blocks[0].num_weights(),
            feature_size=hidden_size * (1 + len(self.deepstack)),
            mrope=mrope,
            bidirectional=self.bidirectional,
        )

    def loaded(self, context: LoadContext, has_prefix: Callable[[str], bool]) -> "Tower":
        """A copy whose layers have this rank's weights."""

        def found(prefixes: tuple[str, ...]) -> str:
            if prefix := next(filter(has_prefix, prefixes), None):
                return prefix
            raise NotFound(f"the checkpoint has no weights whose names begin with {prefixes[0]}")

        def load(layer: Layer, scope: str) -> Layer:
            layer = deepcopy(layer)
            layer.load(replace(context, scope=scope))
            return layer

        def load_all(layers: Layers, scope: str) -> Layers:
            return tuple(load(layer, scope) for layer in layers)

        prefix = found(self.prefixes)
        return replace(
            self,
            embedding=load_all(self.embedding, prefix),
            blocks=tuple(
                load(each, prefix + self.layer_prefix.format(i)) for i, each in enumerate(self.blocks)
            ),
            final_layers=load_all(self.final_layers, prefix),
            merger=load_all(self.merger, found(self.merger_prefixes or self.prefixes)),
            deepstack={index: load_all(layers, prefix) for index, layers in self.deepstack.items()},
        )


@dataclass(frozen=True)
class TowerWeights:
    tower: Tower
    spec: VisionSpec
    context: LoadContext

    def build(self, communicator: Communicator) -> "TowerModel":
        needs, kernels, shard = self.context.requirements, self.context.weights.kernels, self.context.shard
        context = TowerContext(needs, kernels, shard, communicator, (), (), None, 0, 0)
        return TowerModel(self.tower, self.spec, context)


class TowerModel:
    def __init__(self, tower: Tower, spec: VisionSpec, context: TowerContext) -> None:
        self._tower, self.spec, self._context = tower, spec, context
        self.warm_up_blocks = sorted({*list(tower.deepstack)[:1], len(tower.blocks) - 1})

    def begin(self, pixels: Tensor) -> "_TileEncoding":
        return _TileEncoding(self._tower, self.spec, self._context, pixels)


def _through(layers: Iterable[Layer], x: Hidden) -> Hidden:
    for layer in layers:
        x = layer(x)
    return x


class _TileEncoding:
    """It owns its patches' states, so other tiles may use the tower's buffers between two of its blocks."""

    def __init__(self, tower: Tower, spec: VisionSpec, context: TowerContext, pixels: Tensor) -> None:
        self._tower, self._context = tower, context
        side, dtype = tower.patch_size, context.kernels.dtype
        height, width = pixels.shape[0] // side, pixels.shape[1] // side
        self._patches = patches = Patches.of(height, width, tower.merge_size, tower.window, pixels.device)
        self._angles = tower.rope.angles(patches) if tower.rope else None
        context.enter(patches, self._angles)
        cut = pixels.to(dtype).view(height, side, width, side, 3).permute(0, 2, 4, 1, 3)
        cut = cut.reshape(height * width, -1).index_select(0, patches.rows * width + patches.columns)
        self._states = _through(tower.embedding, context.wrap(cut)).tensor.clone()
        self.features = torch.zeros(len(patches.tokens), spec.feature_size, dtype=dtype, device=pixels.device)

    def run_block(self, index: int) -> None:
        tower, context = self._tower, self._context
        context.enter(self._patches, self._angles)
        context.communicator.enter_layer(index)
        # A block adds to its input in place.
        states = tower.blocks[index](context.wrap(self._states)).tensor
        if index in tower.deepstack:
            self._merge(states, tower.deepstack[index], 1 + list(tower.deepstack).index(index))
        if index == len(tower.blocks) - 1:
            self._merge(_through(tower.final_layers, context.wrap(states)).tensor, tower.merger, 0)

    def _merge(self, states: Tensor, merger: Layers, part: int) -> None:
        tokens = self._patches.tokens
        merged = _through(merger, self._context.wrap(states.view(len(tokens), -1))).tensor
        self.features.split(merged.shape[1], dim=1)[part].index_copy_(0, tokens, merged)
