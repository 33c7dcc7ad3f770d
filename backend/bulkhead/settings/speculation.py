"""The setting `speculative_config`, which has keys of its own."""

import logging
import re
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, structs

from bulkhead import values
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.settings import paths, readers
from bulkhead.settings.vllm_keys import is_off

log = logging.getLogger("bulkhead")

Method = Literal["ngram", "draft_model", "mtp"]


class Speculation(Struct, frozen=True, kw_only=True):
    method: Method = "ngram"
    num_speculative_tokens: int = 5
    adaptive: bool = True
    """The number of draft tokens follows acceptance and load. Otherwise it is always the most."""
    prompt_lookup_max: int = 5
    prompt_lookup_min: int = 2
    model: str | None = None
    """Only `draft_model` has this and the fields below, which are the draft model's own settings."""
    revision: str | None = None
    quantization: str | None = None
    max_model_len: int | None = None


_OF_ANY_METHOD: dict[str, values.Reader] = {
    "num_speculative_tokens": values.integer(1, 32),
    "adaptive": values.boolean,
    "prompt_lookup_max": values.integer(1, 32),
    "prompt_lookup_min": values.integer(1, 32),
}
_OF_DRAFT_MODEL: dict[str, values.Reader] = {
    "model": readers.name,
    "revision": readers.name,
    "quantization": readers.lowercase_name,
    "max_model_len": readers.model_length,
}
_NGRAM = ("ngram", "[ngram]", "ngram_gpu")
_OTHER_DRAFTERS = re.compile(r"eagle-|eagle3|dflash")
"""vLLM tells these methods from the name of the model."""
_IGNORED_BECAUSE = {
    "the number of draft tokens follows the load": "disable_by_batch_size",
    "the drafter runs as the model does": """draft_tensor_parallel_size enforce_eager draft_load_config
        moe_backend attention_backend""",
    "a checkpoint's code is never run": "code_revision",
    "a draft token is accepted only if the model itself picks it": """acceptance_method posterior_threshold
        posterior_alpha rejection_sample_method draft_sample_method""",
    "it tunes a part of vLLM that Bulkhead does not have": """disable_padded_drafter_batch disable_mqa_scorer
        use_local_argmax_reduction disable_logprobs disable_log_stats""",
}
IGNORED = {key: reason for reason, keys in _IGNORED_BECAUSE.items() for key in keys.split()}
REFUSED = (
    "parallel_drafting",
    "speculative_token_tree",
    "synthetic_acceptance_rates",
    "synthetic_acceptance_length",
)


def read_speculation(key: str, value: object, target: object = None) -> Speculation:
    """`target` is the setting `model`, as it is written."""
    if isinstance(value, Speculation):
        value = structs.asdict(value)
    written = values.mapping(key, value)
    raw = {k.replace("-", "_") if isinstance(k, str) else k: v for k, v in written.items() if v is not None}
    method = _read_method(key, raw, target)
    given: dict[str, Any] = {}
    for name, each in raw.items():
        if name in _OF_ANY_METHOD:
            given[name] = _OF_ANY_METHOD[name](f"{key}.{name}", each)
        elif name in _OF_DRAFT_MODEL and method == "draft_model":
            given[name] = _OF_DRAFT_MODEL[name](f"{key}.{name}", each)
        elif name in _OF_DRAFT_MODEL or name in IGNORED:
            log.info("%s.%s has no effect: %s", key, name, IGNORED.get(name, f"{method} has no draft model"))
        elif name not in REFUSED:
            raise values.unknown(f"key of {key}", name, [*Speculation.__struct_fields__, *IGNORED])
        elif not is_off(each):
            raise Unsupported(f"{key}.{name} is not supported; remove it")

    # A bound that is left out gives way to the one that is given.
    default = Speculation()
    longest = given.setdefault(
        "prompt_lookup_max", max(default.prompt_lookup_max, given.get("prompt_lookup_min", 1))
    )
    shortest = given.setdefault("prompt_lookup_min", min(default.prompt_lookup_min, longest))
    if shortest > longest:
        raise InvalidArgument(f"{key}.prompt_lookup_min is {shortest}, above prompt_lookup_max ({longest})")
    return Speculation(method=method, **given)


def _read_method(key: str, raw: dict[Any, Any], target: object) -> Method:
    """Takes `method` out of `raw`. Without one, `model` decides."""
    model = raw.get("model")
    if "method" in raw:
        method = readers.lowercase_name(f"{key}.method", raw.pop("method"))
    elif model is None or model in _NGRAM:
        method = "ngram"
    elif other := _OTHER_DRAFTERS.search(readers.lowercase_name(f"{key}.model", model).rpartition("/")[2]):
        method = other[0].rstrip("-")
    else:
        method = "mtp" if model == target else "draft_model"

    if method in _NGRAM:
        return "ngram"
    # vLLM used to have a name for each family, such as deepseek_mtp.
    if method == "mtp" or method.endswith("_mtp"):
        return "mtp"
    if method != "draft_model":
        raise Unsupported(f"{key} asks for {values.show(method)}; what works: ngram, draft_model and mtp")
    if model is None:
        raise InvalidArgument(f"{key}.model is missing; set it to the draft model's hub id or folder")
    return "draft_model"


def resolve_draft_model(key: str, speculation: Speculation, base: Path | None) -> Speculation:
    if not speculation.model:
        return speculation
    return structs.replace(speculation, model=paths.folder_or_hub_id(f"{key}.model", speculation.model, base))
