"""`generation_config` and `override_generation_config`: the gateway's defaults for sampling."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bulkhead import values
from bulkhead.errors import BulkheadError, InvalidArgument
from bulkhead.files import locate, path_text, read_object
from bulkhead.sampling_params import SamplingParams
from bulkhead.settings import readers
from bulkhead.settings.vllm_keys import is_off

log = logging.getLogger("bulkhead")

_FILE = "generation_config.json"
_SAME_NAMES = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_KEYS = {name: name for name in _SAME_NAMES} | {"max_new_tokens": "max_tokens"}
"""From transformers' names to ours."""


@dataclass(frozen=True, slots=True)
class SamplingDefaults:
    values: dict[str, Any] = field(default_factory=dict)
    """For the sampling parameters that a request leaves out."""
    max_tokens_limit: int | None = None


def read_source(key: str, value: object) -> str | None:
    """Stored settings may hold any value, since the key used to be ignored."""
    if is_off(value) or not isinstance(value, str | os.PathLike):
        return None
    name = readers.name(key, value)
    return {"vllm": None, "auto": "auto"}.get(name.lower(), name)


def resolve_source(key: str, name: str, base: Path | None) -> str:
    return name if name == "auto" else path_text(locate(name, base))


def read_override(key: str, value: object) -> dict[str, Any] | None:
    """A null takes the checkpoint's value away."""
    if is_off(value):
        return None
    given = values.mapping(key, value)
    for name in given.keys() - _KEYS.keys():
        raise values.unknown(f"key of {key}", name, _KEYS)
    return {name: None if each is None else _checked(key, name, each) for name, each in given.items()}


def load_defaults(
    source: str | None, override: Mapping[str, Any] | None, checkpoint: Path
) -> SamplingDefaults:
    """As in vLLM, the operator's `max_new_tokens` is a limit, and the checkpoint's only a default."""
    stored = (
        _read_file(checkpoint if source == "auto" else locate(source), source == "auto") if source else {}
    )
    override = override or {}
    found = {_KEYS[name]: value for name, value in {**stored, **override}.items() if value is not None}
    is_limit = source != "auto" or "max_new_tokens" in override
    return SamplingDefaults(found, found.get("max_tokens") if is_limit else None)


def _read_file(place: Path, optional: bool) -> dict[str, Any]:
    """What cannot be used is logged and left out, so that a model that loaded without it still does."""
    found, path = {}, place if os.path.isfile(place) else place / _FILE
    try:
        config = read_object(path, optional=optional)
    except BulkheadError as error:
        log.warning("generation_config has no effect: %s", error.reason)
        return {}
    for name in _KEYS:
        if config.get(name) is not None:
            try:
                found[name] = _checked(path_text(path), name, config[name])
            except InvalidArgument as error:
                log.warning("A sampling default is left out: %s", error.reason)
    return found


def _checked(where: str, name: str, value: object) -> Any:
    key = _KEYS[name]
    try:
        return getattr(SamplingParams.from_mapping({key: value}), key)
    except InvalidArgument as error:
        raise InvalidArgument(f"{where}: {error.reason.replace(key, name, 1)}") from None
