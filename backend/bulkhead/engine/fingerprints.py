"""What makes two requests the same work, and the table of work that has been convicted."""

from array import array
from hashlib import blake2b

from msgspec import msgpack, structs

from bulkhead.engine.adapter_files import AdapterFile
from bulkhead.engine.request import Request

REFUSED_S = 3600
_KEPT = 4096
_NEVER_SEEN_BY_RANKS = ("priority", "timeout_s")


def fingerprint(request: Request, adapter: AdapterFile | None) -> bytes:
    """Of a request whose prompt has been tokenized."""
    params = structs.asdict(request.params) | dict.fromkeys(_NEVER_SEEN_BY_RANKS)
    digest = blake2b(msgpack.encode((params, request.embeds, adapter and adapter.digest)), digest_size=16)
    digest.update(array("i", request.prompt_ids))
    return digest.digest()


class Convictions:
    def __init__(self) -> None:
        self._until: dict[bytes, float] = {}

    def add(self, convicted: bytes, now: float) -> None:
        self._until.pop(convicted, None)
        self._until[convicted] = now + REFUSED_S
        if len(self._until) > _KEPT:
            del self._until[next(iter(self._until))]

    def holds(self, arriving: bytes, now: float) -> bool:
        return now < self._until.get(arriving, now)
