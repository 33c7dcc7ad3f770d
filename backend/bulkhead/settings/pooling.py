"""vLLM's settings for models that pool: `task`, `runner`, `convert` and `pooler_config`."""

import logging
from typing import Any, Literal

from msgspec import Struct, structs

from bulkhead import values
from bulkhead.errors import Unsupported
from bulkhead.settings.vllm_keys import is_off

log = logging.getLogger("bulkhead")


class PoolerConfig(Struct, frozen=True, kw_only=True):
    """What is None follows the checkpoint."""

    pooling_type: Literal["cls", "mean", "last", "max"] | None = None
    normalize: bool | None = None
    dimensions: int | None = None
    use_activation: bool | None = None


_READERS: dict[str, values.Reader] = {
    "pooling_type": values.one_of("cls", "mean", "last", "max"),
    "normalize": values.boolean,
    "dimensions": values.integer(1),
    "use_activation": values.boolean,
}
_OTHER_NAMES = {
    "seq_pooling_type": "pooling_type",
    "activation": "use_activation",
    "softmax": "use_activation",
}


def read_pooler_config(key: str, value: object) -> PoolerConfig | None:
    if isinstance(value, PoolerConfig):
        value = structs.asdict(value)
    if is_off(value):
        return None
    found: dict[str, Any] = {}
    for written, each in values.mapping(key, value).items():
        name = _OTHER_NAMES.get(written, written)
        if name in _READERS and not values.is_null(each):
            found[name] = _READERS[name](f"{key}.{written}", each)
        elif not is_off(each):
            raise Unsupported(
                f"{key} has the key {values.show(written)}, which is not supported; what works: "
                + ", ".join(_READERS)
            )
    return PoolerConfig(**found)


def choice_or_auto(*names: str, **synonyms: str) -> values.Reader:
    """Stored settings may hold any value, so an unknown one is not refused."""

    def read(key: str, value: object) -> str:
        spelling = value.strip().lower() if isinstance(value, str) else ""
        if (name := synonyms.get(spelling, spelling)) in ("auto", *names):
            return name
        if not is_off(value):
            log.warning(
                "%s = %s is taken as auto; the others are %s", key, values.show(value), ", ".join(names)
            )
        return "auto"

    return read
