"""From a description and a checkpoint to one rank's loaded layers."""

import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Final

import torch
from msgspec import structs
from torch import Tensor

from bulkhead.errors import BulkheadError
from bulkhead.models.decoder import DecoderWeights
from bulkhead.models.description import Description
from bulkhead.models.layers.attention import Attention
from bulkhead.models.layers.base import L, Layer
from bulkhead.models.layers.context import LoadContext
from bulkhead.models.layers.embedding import Embedding
from bulkhead.models.layers.head import LMHead
from bulkhead.models.layers.pooled import OUTSIDE
from bulkhead.models.layers.vision.tower import TowerWeights
from bulkhead.models.loader.checkpoint import Checkpoint, RandomCheckpoint, StoredCheckpoint
from bulkhead.models.loader.quantization import layouts
from bulkhead.models.loader.quantization.schemes import INT16
from bulkhead.models.loader.weight_loader import WeightLoader, keeps_stored_types
from bulkhead.models.parallel import Shard
from bulkhead.models.stages import check_stages, layers_of
from bulkhead.settings import Settings
from bulkhead_kernels.interface import Kernels
from bulkhead_kernels.operands import PLAIN_DTYPES, Allocate


class DecoderDefinition:
    implementation: Final = "native"

    def __init__(self, description: Description, folder: Path, settings: Settings) -> None:
        description.check_ranks(settings.tensor_parallel_size)
        check_stages(description, settings.pipeline_parallel_size)
        self._description, self._folder, self._settings = description, folder, settings
        self.sizes, self.dtype = description.sizes(), description.dtype

    def loader(self, shard: Shard, kernels: Kernels, manifest: bytes = b"") -> "DecoderLoader":
        model, settings = self._description, self._settings
        checkpoint: Checkpoint
        if settings.load_format == "dummy":
            checkpoint = RandomCheckpoint(PLAIN_DTYPES[model.dtype])
        else:
            checkpoint = StoredCheckpoint(self._folder, settings.load_format, manifest)
        return DecoderLoader(model, checkpoint, settings, shard, kernels)


def _no_memory(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _loaded(layer: L, context: LoadContext) -> L:
    layer = deepcopy(layer)
    layer.load(context)
    return layer


def _find_prefix(model: Description, checkpoint: Checkpoint) -> str:
    probes = (f"{model.embedding.module}.weight", model.layer_prefix.format(0))
    for prefix in (*model.prefixes, ""):
        if any(checkpoint.has_prefix(prefix + probe) for probe in probes):
            return prefix
    return model.prefixes[0]


def _find_spelling(model: Description, checkpoint: Checkpoint, prefix: str) -> Callable[[str], str]:
    """From a module's name in the description to its name in the checkpoint, less the prefix."""
    if not model.other_spelling or not checkpoint.has_prefix(prefix + model.other_spelling[1].format(0)):
        return lambda module: module
    usual, stored = model.other_spelling
    start = re.compile("^" + r"(\d+)".join(map(re.escape, usual.split("{}"))))
    return partial(start.sub, lambda found: stored.format(found[1]))


def _fp8_cache_notes(blocks: list[Layer]) -> list[str]:
    scaled = [layer.kv_scales is not None for block in blocks for layer in block.find(Attention)]
    if not scaled:
        return []
    return [
        f"the KV cache is fp8, and the checkpoint has scales for {sum(scaled)} of its {len(scaled)} layers"
        + ("" if all(scaled) else "; without scales, keys and values are clamped to 448 in magnitude")
    ]


class DecoderLoader:
    def __init__(
        self,
        description: Description,
        checkpoint: Checkpoint,
        settings: Settings,
        shard: Shard,
        kernels: Kernels,
    ) -> None:
        self.description, self._checkpoint, self._settings = description, checkpoint, settings
        self._shard, self._kernels = shard, kernels
        try:
            self._check_tower()
        except BulkheadError as error:
            self.description = description.without_tower(error)
        self.notes = self.description.notes
        self._prefix = _find_prefix(description, checkpoint)
        self._spelled = _find_spelling(description, checkpoint, self._prefix)
        has_head = self._context(_no_memory).weights.has(description.head.module)
        is_base_model = self._prefix != description.prefixes[0] and not has_head
        self.generates = description.generates and (description.head.tied or not is_base_model)
        self._open_pooled_layers()
        self.kv_dtype = kernels.dtype
        if settings.kv_cache_dtype == "fp8":
            self.kv_dtype = torch.float8_e4m3fn
        elif keeps_stored_types(kernels):
            self.kv_dtype = PLAIN_DTYPES.get(settings.dtype, torch.float16)

    def _open_pooled_layers(self) -> None:
        """A model that generates is served even if the weights of its Dense modules are of no use."""
        self.pooling, self._pooled_layers = self.description.pooling, self.description.pooled_layers
        try:
            for layer in self._pooled_layers:
                if layer.folder is not None:
                    self._checkpoint.add_folder(layer.folder)
                    _loaded(layer, self._context(_no_memory))
        except BulkheadError as error:
            if not self.generates:
                raise
            self.pooling, self._pooled_layers = structs.replace(self.pooling, refusal=error.reason), ()

    def manifest(self) -> bytes:
        return self._checkpoint.manifest()

    def lay_out(self, allocate: Allocate) -> DecoderWeights:
        model, shard = self.description, self._shard
        # Other stages' weights are checked too, but take no memory and are never read.
        here, elsewhere = self._context(allocate), self._context(_no_memory)
        first, last = (here if shard.stage == 0 else elsewhere), (here if shard.last else elsewhere)
        embedding, head = self._load_vocabulary(first, last)
        inputs = model.per_layer_inputs
        own, blocks = layers_of(model, shard.stage, shard.stages), []
        for index, block in enumerate(model.layers):
            context = here if index in own else elsewhere
            blocks.append(_loaded(block, replace(context, scope=model.layer_prefix.format(index))))
        weights = DecoderWeights(
            embedding=embedding,
            per_layer_inputs=_loaded(inputs, first) if inputs else None,
            blocks={index: blocks[index] for index in own},
            final_layers=tuple(_loaded(layer, last) for layer in model.final_layers),
            head=head,
            pooled_layers=tuple(_loaded(layer, last) for layer in self._pooled_layers),
            received=here.add_buffer("residual", model.hidden_size),
            passed_on=(here.add_buffer(*inputs.buffer),) if inputs else (),
            tower=self._load_tower(allocate if shard.stage == 0 else _no_memory, shard),
            context=here,
            settings=self._settings,
            lora_prefix=model.prefixes[0],
        )
        self._checkpoint.refuse_surplus(
            f"{model.unused}|{layouts.UNUSED}" if model.stored_scheme else model.unused
        )
        if self.kv_dtype == torch.float8_e4m3fn and not model.is_encoder:
            self.notes = (*model.notes, *_fp8_cache_notes(blocks))
        return weights

    def _load_vocabulary(self, first: LoadContext, last: LoadContext) -> tuple[Embedding, LMHead]:
        embedding, head = deepcopy(self.description.embedding), deepcopy(self.description.head)
        # A quantizer that takes in a tied head unties it.
        if head.tied and not last.weights.has_quantized(head.module):
            embedding.load(first, head.load_tied(last if self._shard.last else first, embedding.module))
        else:
            embedding.load(first)
            if self.generates:
                head.load(last)
        return embedding, head

    def _check_tower(self) -> None:
        if not (tower := self.description.tower):
            return
        # All ranks must decide alike, and a quantized matrix may fit one rank's part and not another's.
        for rank in range(self._shard.ranks):
            self._load_tower(_no_memory, replace(self._shard, rank=rank))
        self._checkpoint.refuse_surplus(f"{tower.not_its_weights}|{layouts.UNUSED}")

    def _load_tower(self, allocate: Allocate, shard: Shard) -> TowerWeights | None:
        """It is never rounded to 8 bits at load. Few quantizers touch it, so dummy weights are plain."""
        model, settings = self.description, self._settings
        if not (model.tower and (spec := model.vision_spec())):
            return None
        is_dummy = settings.load_format == "dummy"
        scheme = None if is_dummy else model.stored_scheme
        rounding = INT16 if model.load_scheme is INT16 else None
        weights = WeightLoader(self._checkpoint, str, self._kernels, allocate, settings, scheme, rounding)
        context = LoadContext(weights, shard)
        tower = model.tower.loaded(context, lambda prefix: is_dummy or self._checkpoint.has_prefix(prefix))
        return TowerWeights(tower, spec, context)

    def _context(self, allocate: Allocate) -> LoadContext:
        model = self.description
        schemes = (model.stored_scheme, model.load_scheme)
        weights = WeightLoader(
            self._checkpoint, self._stored_name, self._kernels, allocate, self._settings, *schemes
        )
        return LoadContext(weights, self._shard)

    def _stored_name(self, module: str) -> str:
        if module.startswith(OUTSIDE):
            return module.removeprefix(OUTSIDE)
        if module != self.description.head.module:
            return self._prefix + self._spelled(module)
        # The head stands beside the base model, wherever that is.
        return self._prefix.removesuffix("model.") + module if self._prefix.endswith(".model.") else module
