"""From `model.json`, flags or keyword arguments to `Settings`."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from bulkhead import values
from bulkhead.errors import BulkheadError, InvalidArgument
from bulkhead.files import path_text, read_object
from bulkhead.settings.schema import ALIASES, DECLARED, READERS, Settings
from bulkhead.settings.speculation import read_speculation
from bulkhead.settings.vllm_keys import IGNORED, REFUSED, why_ignored

log = logging.getLogger("bulkhead")

KNOWN_KEYS = tuple(dict.fromkeys([*DECLARED, *ALIASES, *IGNORED, *REFUSED]))


def read_settings(path: Path) -> Settings:
    """Read a `model.json`. Errors name the file and the key."""
    raw = read_object(path, unique_keys=True)
    try:
        return parse_settings(raw, path.parent)
    except BulkheadError as error:
        raise type(error)(f"{path_text(path)}: {error.reason}") from None


def parse_settings(raw: Mapping[str, object], base: Path | None = None) -> Settings:
    """Check every key. Relative paths are taken from `base`, or else from the working directory."""
    given = _normalize_keys(raw)
    readers = READERS | {"speculative_config": partial(read_speculation, target=given.get("model"))}
    found: dict[str, Any] = {
        key: readers[key](key, value)
        for key, value in given.items()
        if key in DECLARED and not values.is_null(value)
    }
    fp8_cache = found.get("kv_cache_dtype") == "fp8"
    ignored = {key: why_ignored(key, value, fp8_cache) for key, value in given.items() if key not in DECLARED}
    if "model" not in found:
        raise InvalidArgument("model is missing; set it to a hub id or a folder")
    for key, setting in DECLARED.items():
        if setting.resolve and found.get(key):
            found[key] = setting.resolve(key, found[key], base)
    for key, reason in ignored.items():
        log.info("The setting %s has no effect: %s", key, reason)
    settings = Settings(**found)
    _check_shrinking(settings)
    return settings


def _check_shrinking(settings: Settings) -> None:
    least, size = settings.min_tensor_parallel_size, settings.tensor_parallel_size
    if least and least > size:
        raise values.wrong("min_tensor_parallel_size", f"at most tensor_parallel_size, {size}", least)
    if settings.spare_gpus and not least:
        raise InvalidArgument(
            f"spare_gpus needs min_tensor_parallel_size; set that to {size} to use spares and never shrink"
        )
    if settings.spare_gpus and settings.distributed_executor_backend == "ray":
        raise InvalidArgument("spare_gpus is set, but on Ray every free GPU is a spare; remove it")


def _normalize_keys(raw: Mapping[str, object]) -> dict[str, object]:
    spellings: dict[str, str] = {}
    for written in raw:
        key = str(written).strip().lstrip("-").replace("-", "_").lower()
        if key not in KNOWN_KEYS:
            raise values.unknown("setting", written, KNOWN_KEYS)
        key = ALIASES.get(key, key)
        if key in spellings:
            raise InvalidArgument(f"{spellings[key]!r} and {written!r} are the same setting; keep one")
        spellings[key] = written
    return {key: raw[written] for key, written in spellings.items()}
