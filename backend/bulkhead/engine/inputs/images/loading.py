"""Whether a loaded model takes images, and what to tell a client if it does not."""

import logging
from pathlib import Path

from bulkhead.engine.inputs.images.config import read_processor
from bulkhead.engine.inputs.images.preprocessor import ImagePreprocessor
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.errors import BulkheadError
from bulkhead.ipc.messages import Inspected, Loaded
from bulkhead.settings import Settings

log = logging.getLogger("bulkhead")
TEXT_ONLY = "this model takes only text"


def load_image_preprocessor(
    settings: Settings, folder: Path, tokenizer: Tokenizer | None, inspected: Inspected, loaded: Loaded
) -> ImagePreprocessor | str:
    """Or the reason that there is none. A fault in the processor's files does not keep text from running."""
    if not settings.takes_images:
        return f"{TEXT_ONLY}, by its setting of language_model_only or limit_mm_per_prompt"
    if not (spec := inspected.model.vision) or not loaded.tower:
        return TEXT_ONLY
    kwargs, named_tokens = (
        settings.mm_processor_kwargs or {},
        tokenizer.files.named_tokens if tokenizer else {},
    )
    try:
        config = read_processor(folder, spec, kwargs, named_tokens, inspected.device)
    except BulkheadError as error:
        reason = f"its image processor's files or mm_processor_kwargs cannot be used ({error.reason})"
        log.warning("This model takes only text: %s", reason)
        return f"{TEXT_ONLY}, since {reason}"
    return ImagePreprocessor(spec, config, tokenizer, settings.max_images, inspected.max_step_tokens)
