"""Log probabilities, from the model's form to those of the two routes."""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from bulkhead.gateway.fields import Body

Position = dict[str, dict[str, Any]]
"""By token id: the chosen token, then the likeliest ones."""

_IMPOSSIBLE = -9999.0


def for_chat(positions: Sequence[Position], top: int) -> Body:
    return {"content": encode_each(positions, top, with_bytes=True), "refusal": None}


def encode_each(positions: Sequence[Position], top: int, with_bytes: bool) -> list[Raw]:
    """Each position is encoded at once: as objects, a long answer's would take a gigabyte."""
    content, entry_of = [], _entry if with_bytes else _plain_entry
    for position in positions:
        chosen, *others = position.values()
        # Ranks can tie, so they cannot tell whether the chosen token is among the likeliest.
        likeliest = others if len(others) >= top else [chosen, *others]
        ranked = sorted(map(entry_of, likeliest), key=lambda entry: -entry["logprob"])
        content.append(Raw(encode(entry_of(chosen) | {"top_logprobs": ranked})))
    return content


def for_completion(positions: Sequence[Position], offset: int, first_token: str | None) -> Body:
    """`first_token` is that of an echoed prompt, which has no probability."""
    tokens = token_texts(positions)
    scores: list[float | None] = [_score(next(iter(position.values()))) for position in positions]
    # If several tokens have the same text, the likeliest is kept.
    tops: list[dict[str, float] | None] = [
        {_text(entry): _score(entry) for entry in sorted(position.values(), key=_score)}
        for position in positions
    ]
    if first_token is not None:
        tokens, scores, tops = [first_token, *tokens], [None, *scores], [None, *tops]
    offsets = []
    for token in tokens:
        offsets.append(offset)
        offset += len(token)
    return {"tokens": tokens, "token_logprobs": scores, "top_logprobs": tops, "text_offset": offsets}


def token_texts(positions: Sequence[Position]) -> list[str]:
    return [_text(next(iter(position.values()))) for position in positions]


def _entry(entry: dict[str, Any]) -> Body:
    text = _text(entry)
    # The model shows part of a character as U+FFFD, and then gives the bytes as well.
    return {"token": text, "logprob": _score(entry), "bytes": entry.get("bytes") or [*text.encode()]}


def _plain_entry(entry: dict[str, Any]) -> Body:
    return {"token": _text(entry), "logprob": _score(entry)}


def _text(entry: dict[str, Any]) -> str:
    return entry["decoded_token"] or ""


def _score(entry: dict[str, Any]) -> float:
    """JSON has no infinity."""
    return _IMPOSSIBLE if entry["logprob"] is None else float(entry["logprob"])
