"""Loading a model, and what the engine knows of it afterwards."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from bulkhead import hub
from bulkhead.engine.core.scheduler import SchedulerConfig
from bulkhead.engine.core.stats import ModelInfo
from bulkhead.engine.executors import guarded, in_background
from bulkhead.engine.inputs.chat.detection import special_markers
from bulkhead.engine.inputs.draft_tokenizer import check_token_ids
from bulkhead.engine.inputs.images.loading import load_image_preprocessor
from bulkhead.engine.inputs.model_fingerprint import (
    ModelFingerprint,
    config_digest,
    tokenizer_digest,
    weights_digest,
)
from bulkhead.engine.inputs.preprocessor import InputPreprocessor
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.engine.lora.manager import LoraManager
from bulkhead.errors import BulkheadError
from bulkhead.ipc.messages import ModelSizes
from bulkhead.libraries import explaining_failure
from bulkhead.settings import Settings
from bulkhead.settings.generation import load_defaults
from bulkhead.supervisor.supervisor import Supervisor
from bulkhead.tasks import can_do


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    sizes: ModelSizes
    scheduler_config: SchedulerConfig
    tokenizer: Tokenizer | None
    preprocessor: InputPreprocessor
    adapters: LoraManager
    fingerprint: ModelFingerprint = field(default_factory=ModelFingerprint)
    digest_weights: Callable[[], bytes] | None = None

    def refresh_fingerprint(self) -> None:
        """New ranks have read the weights' files, which may have been replaced since the load."""
        if digest := self.digest_weights:
            # Nobody waits for it, and cancelling the future leaves the work alone.
            in_background(lambda: setattr(self.fingerprint, "weights", digest())).cancel()

    def close(self) -> None:
        self.adapters.close()
        self.preprocessor.close()


async def load_model(settings: Settings, name: str, supervisor: Supervisor, progress: bool) -> LoadedModel:
    draft = settings.draft

    def load_tokenizer() -> Tokenizer | None:
        # Here, since `guarded` drops the cause that shows a library to be at fault.
        with explaining_failure():
            found = hub.fetch_tokenizer(settings)
            tokenizer = Tokenizer.load(found) if found else None
            if tokenizer and draft:
                check_token_ids(tokenizer, draft)
            return tokenizer

    # Torch is imported meanwhile. No weights are fetched until the ranks have accepted the model.
    spawning = asyncio.create_task(supervisor.spawn())
    try:
        folder = await in_background(lambda: hub.fetch_metadata(settings))
        draft_folder = await in_background(partial(hub.fetch_metadata, draft)) if draft else None
        # An unsupported model is the better error, so the tokenizer's has to wait.
        tokenizer = await in_background(lambda: guarded(load_tokenizer))
        await spawning
    finally:
        spawning.cancel()
        await asyncio.gather(spawning, return_exceptions=True)
    inspected = await supervisor.inspect(folder, draft_folder)
    if isinstance(tokenizer, BulkheadError):
        raise tokenizer
    await in_background(lambda: hub.fetch_weights(settings, progress))
    if draft:
        await in_background(partial(hub.fetch_weights, draft, progress))
    digest_weights = partial(weights_digest, folder, settings.load_format)
    weights = in_background(digest_weights)
    try:
        loaded = await supervisor.load(tokenizer.size if tokenizer else None)
        weights_read = await weights
    finally:
        weights.cancel()

    sizes, length = inspected.model, loaded.max_model_len
    images = load_image_preprocessor(settings, folder, tokenizer, inspected, loaded)
    pooling, tasks = loaded.pooling, loaded.pooling.tasks(loaded.generates, settings.asked_task)
    if isinstance(images, str):
        images += f" ({can_do(tasks)})"
    preprocessor = InputPreprocessor(settings, folder, tokenizer, sizes.vocab_size, length, images)
    preprocessor.pooling = pooling
    fingerprint = ModelFingerprint(
        weights_read,
        config_digest(inspected.configs["config.json"], settings, folder, preprocessor, length),
        tokenizer_digest(tokenizer, preprocessor),
    )
    info = ModelInfo(
        device=inspected.device,
        ranks=len(supervisor.active_pids),
        vocab_size=sizes.vocab_size,
        max_model_len=length,
        kv_tokens=(loaded.kv_blocks - 1) * settings.block_size,
        weight_bytes=loaded.weight_bytes,
        kv_bytes=loaded.kv_bytes,
        state_bytes=loaded.state_bytes,
        tasks=tasks,
        labels=pooling.classifier.labels if pooling.classifier else (),
        sampling_defaults=load_defaults(
            settings.generation_config, settings.override_generation_config, folder
        ),
        max_images=settings.max_images if preprocessor.images else 0,
        tool_format=preprocessor.tool_format,
        special_markers=special_markers(tokenizer, preprocessor.tool_format, preprocessor.chat_traits),
        chat=preprocessor.chat_traits,
    )
    scheduler_config = SchedulerConfig(
        rows=settings.max_num_seqs,
        step_tokens=inspected.max_step_tokens,
        blocks=loaded.kv_blocks,
        block_size=settings.block_size,
        cache_groups=loaded.cache_groups,
        stages=settings.pipeline_parallel_size,
        state_slots=loaded.state_slots,
        vision=sizes.vision if loaded.tower else None,
        encoder_cache_tokens=loaded.tower.cache_tokens if loaded.tower else 0,
        adapter_slots=settings.max_loras if settings.enable_lora else 0,
    )
    return LoadedModel(
        info,
        sizes,
        scheduler_config,
        tokenizer,
        preprocessor,
        LoraManager(settings, sizes, name),
        fingerprint,
        digest_weights,
    )
