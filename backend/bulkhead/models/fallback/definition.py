"""From `config.json` to the fallback's loader."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

import torch
import transformers

from bulkhead.ipc.messages import ModelSizes
from bulkhead.ipc.pooling import PoolingSpec
from bulkhead.models.description import Description
from bulkhead.models.fallback.architecture import Architecture
from bulkhead.models.fallback.checkpoint import RenamedCheckpoint
from bulkhead.models.fallback.trial import Plan, run_trial
from bulkhead.models.fallback.weights import FallbackWeights, lora_targets
from bulkhead.models.loader.checkpoint import Checkpoint, RandomCheckpoint
from bulkhead.models.loader.quantization import layouts
from bulkhead.models.loader.weight_loader import WeightLoader, keeps_stored_types
from bulkhead.models.parallel import Shard
from bulkhead.models.protocol import Tick
from bulkhead.settings import Settings
from bulkhead_kernels.interface import Kernels
from bulkhead_kernels.operands import PLAIN_DTYPES, Allocate


class FallbackDefinition:
    implementation: Final = "transformers"
    pooling = PoolingSpec()

    def __init__(
        self, architecture: Architecture, storage: Description, folder: Path, settings: Settings, tick: Tick
    ) -> None:
        """`storage` has no layers: it holds the type, the quantization and the notes."""
        self.architecture, self.folder, self.settings = architecture, folder, settings
        self.plan = plan = run_trial(architecture, tick)
        length = architecture.max_model_len
        if settings.disable_sliding_window:
            length = min([length, *(call.window for call in plan.calls if call.window and not call.chunked)])
        self.sizes = ModelSizes(
            plan.vocab_size, plan.hidden_size, len(plan.blocks), length, lora_targets(plan)
        )
        note = (
            f"the model runs as {architecture.model_class.__name__} of transformers "
            f"{transformers.__version__}, eagerly and so slower than a native family"
        )
        self.storage, self.dtype = replace(storage, notes=(note, *storage.notes)), storage.dtype

    def loader(self, shard: Shard, kernels: Kernels, manifest: bytes = b"") -> "FallbackLoader":
        return FallbackLoader(self, kernels, manifest)


class FallbackLoader:
    def __init__(self, definition: FallbackDefinition, kernels: Kernels, manifest: bytes) -> None:
        self._definition, self._kernels, self.pooling = definition, kernels, definition.pooling
        settings, plan = definition.settings, definition.plan
        self._model = definition.architecture.build(kernels.dtype)
        self._checkpoint: Checkpoint = RandomCheckpoint(PLAIN_DTYPES[definition.dtype])
        self._absent: list[str] = []
        if settings.load_format != "dummy":
            stored = RenamedCheckpoint(self._model, definition.folder, settings.load_format, manifest)
            self._checkpoint = stored
            if stored.is_base_model:
                outside = (each for each in plan.weights if not _within(plan.split.body, each.names))
                self._absent = [weight.names[0] for weight in outside if weight.names[0] not in stored]
        self.generates, self.notes = not self._absent, definition.storage.notes
        on_cpu = keeps_stored_types(kernels)
        self.kv_dtype = PLAIN_DTYPES.get(settings.dtype, torch.float16) if on_cpu else kernels.dtype
        if settings.kv_cache_dtype == "fp8":
            self.kv_dtype = torch.float8_e4m3fn
            self.notes += (
                "the KV cache is fp8 without scales, so keys and values are clamped to 448 in magnitude",
            )

    def manifest(self) -> bytes:
        return self._checkpoint.manifest()

    def lay_out(self, allocate: Allocate) -> FallbackWeights:
        definition, checkpoint, model = self._definition, self._checkpoint, self._model
        storage, settings, plan = definition.storage, definition.settings, definition.plan
        schemes = (storage.stored_scheme, storage.load_scheme)
        loader = WeightLoader(checkpoint, str, self._kernels, allocate, settings, *schemes)
        weights = FallbackWeights(
            definition.architecture, plan, model, checkpoint, loader, allocate, settings, self._absent
        )
        quantizers = [layouts.UNUSED] if storage.stored_scheme else []
        checkpoint.refuse_surplus("|".join([storage.unused, *quantizers, *_unused(model, plan)]))
        return weights


def _within(module: str, names: tuple[str, ...]) -> bool:
    return any(name.startswith(f"{module}.") for name in names)


def _unused(model: Any, plan: Plan) -> list[str]:
    """Patterns for what a checkpoint may hold besides the weights that text needs."""
    used = {name for weight in plan.weights for name in weight.names}
    needed = {name.rpartition(".")[0] for name in used}
    idle = {name.rpartition(".")[0] for name in model.state_dict()} - needed
    patterns = [rf"{re.escape(module)}\.[^.]+" for module in sorted(idle)]
    patterns += [
        re.escape(name) for name in (*model.state_dict(), *dict(model.named_buffers())) if name not in used
    ]
    patterns += [f".*(?:{pattern}).*" for pattern in model._keys_to_ignore_on_load_unexpected]
    # Layers that predict further tokens follow the others.
    extra = getattr(model.config.get_text_config(decoder=True), "num_nextn_predict_layers", 0) or 0
    stack, count = re.escape(plan.blocks[0].rpartition(".")[0]), len(plan.blocks)
    patterns += [rf"{stack}\.{count + number}\..*" for number in range(min(extra, count))]
    return [*patterns, r"(.*\.)?mtp(_\w+)?\..*", r".*\.(masked_bias|attn\.bias|attention\.bias|[kv]_scale)"]
