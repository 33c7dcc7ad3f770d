"""Which of several healthy replicas gets a request."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bulkhead.client.replicas import Replica
from bulkhead.client.request import Request
from bulkhead.prompts import Chat

_BUSIER, _SLACK = 1.25, 4
"""A conversation leaves a replica that has more than 1.25 times the least load, plus four requests."""
_KEY_CHARS, _KEY_TOKENS, _KEY_ITEMS, _KEY_DEPTH = 256, 64, 16, 6


def choose(replicas: Sequence[Replica], key: bytes | None) -> Replica:
    """Rendezvous hashing with a bound on the load, so that clients agree without talking to each other."""
    if key is None:
        return min(replicas, key=lambda replica: (len(replica.requests), replica.used_at))
    bound = _BUSIER * min(len(replica.requests) for replica in replicas) + _SLACK
    return max(
        (replica for replica in replicas if len(replica.requests) <= bound),
        key=lambda replica: hashlib.blake2b(replica.address.encode(), key=key, digest_size=8).digest(),
    )


def conversation_key(request: Request) -> bytes | None:
    """Equal for all turns of a conversation. None for a request that leaves nothing worth coming back to."""
    if request.task or request.embed or request.tokenize is not None:
        return None
    prompt: Any = request.prompt
    if isinstance(prompt, Mapping):
        prompt = prompt.get("prompt") or prompt.get("prompt_token_ids", "")
    if not isinstance(prompt, Chat):
        opening = prompt[:_KEY_CHARS] if isinstance(prompt, str) else list(map(int, prompt[:_KEY_TOKENS]))
        texts = [str(opening)]
    elif isinstance(prompt.messages, list | tuple):
        # Many conversations share a system prompt, so the user's first words count too.
        texts = list(_excerpts(list(itertools.takewhile(_precedes_answer, prompt.messages[:_KEY_ITEMS]))))
    else:
        return None
    texts += _excerpts([request.sampling.get("lora_name"), request.sampling.get("cache_salt")])
    return hashlib.blake2b("\0".join(texts).encode(errors="replace"), digest_size=16).digest()


def _precedes_answer(message: object) -> bool:
    return not (isinstance(message, dict) and message.get("role") == "assistant")


def _excerpts(value: object, depth: int = _KEY_DEPTH) -> Iterator[str]:
    """Both ends of each text, so that the cost does not grow with a document or an image."""
    if isinstance(value, str):
        yield value[:_KEY_CHARS] + value[-_KEY_CHARS:]
    elif depth and isinstance(value, list | tuple):
        for item in value[:_KEY_ITEMS]:
            yield from _excerpts(item, depth - 1)
    elif depth and isinstance(value, dict):
        for name in ("content", "text", "image_url", "url"):
            yield from _excerpts(value.get(name), depth - 1)
