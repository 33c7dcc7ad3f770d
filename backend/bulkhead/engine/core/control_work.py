"""The control batch: made-up work as large as what a fault lost. It shows whether the host is healthy."""

import random
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

from msgspec import structs

from bulkhead.engine.core.forked_tokens import ForkedTokens
from bulkhead.engine.core.prompt_tiles import PromptTiles
from bulkhead.engine.core.sequence import LostEntry, Sequence
from bulkhead.ipc.messages import Sampling

CONTROL = -1
"""The request number of its sequences."""
_STEPS = 16
"""More than lost work has to take, so that a host that fails at random seldom passes in its place."""
_ENCODER_TURNS = 4
"""Fewer, since each of an encoder's steps is as costly as the lost one."""
_DISTINCT_TOKENS = 4


@dataclass(slots=True)
class LostWork:
    """One sequence's positions in steps that were lost."""

    sequence: Sequence
    start: int
    end: int
    entries: dict[int, LostEntry] = field(default_factory=dict)
    redone: bool = False


def _other_tokens(lost_tokens: set[int], vocabulary: int, rng: random.Random) -> list[int]:
    candidates = rng.sample(range(vocabulary), min(vocabulary, 256))
    return [token for token in candidates if token not in lost_tokens][:_DISTINCT_TOKENS] or [0]


def control_texts(lost: list[LostWork], vocabulary: int, rng: random.Random) -> list[Sequence]:
    """For an encoder: the lost steps with other tokens, several times over."""
    tokens = _other_tokens(set().union(*(work.sequence.tokens[:] for work in lost)), vocabulary, rng)
    stride = 1 + max(work.entries[0].step for work in lost)
    return [
        Sequence(
            CONTROL,
            turn * len(lost) + index,
            list(islice(cycle(tokens), work.end)),
            work.end + 1,
            Sampling(0, work.end, temperature=0.0),
            cache_salt=None,
            generates=False,
            diagnostic=True,
            lost_entries={0: LostEntry(turn * stride + work.entries[0].step, work.end, [])},
        )
        for turn in range(_ENCODER_TURNS)
        for index, work in enumerate(lost)
    ]


def control_sequences(
    lost: list[LostWork], vocabulary: int, max_model_len: int, rng: random.Random
) -> list[Sequence]:
    """As many and as long as the lost ones, without their tokens, rules or adapters. All share a prompt."""
    longest = max(lost, key=lambda work: work.end)
    lost_tokens = set().union(*(work.sequence.tokens[work.start : work.end] for work in lost))
    lost_tokens.update(longest.sequence.tokens)
    tokens = _other_tokens(lost_tokens, vocabulary, rng)

    tiles = _blank_tiles(longest, rng)
    prompt_length = max(min(longest.end, max_model_len - _STEPS), 1, *(tile.end for tile in tiles))
    length = min(prompt_length + _STEPS, max_model_len)
    prompt = list(islice(cycle(tokens), prompt_length))
    sampling = Sampling(0, len(prompt), temperature=float(any(w.sequence.sampling.temperature for w in lost)))
    salt = rng.randbytes(16)
    # The first repeats the chunks of the longest. Then all take a step together, with as many drafts.
    chunks = {at: LostEntry(0, entry.length, []) for at, entry in longest.entries.items() if at < len(prompt)}
    num_drafts = max((len(entry.draft_tokens) for work in lost for entry in work.entries.values()), default=0)
    together = {len(prompt): LostEntry(1, 1 + num_drafts, tokens[-1:] * num_drafts)}
    return [
        Sequence(
            CONTROL,
            index,
            ForkedTokens(prompt, len(prompt)),
            length,
            sampling,
            cache_salt=salt,
            tiles=tiles,
            diagnostic=True,
            lost_entries=together if index else chunks | together,
        )
        for index in range(len(lost))
    ]


def _blank_tiles(work: LostWork, rng: random.Random) -> PromptTiles:
    """Grey, with the sizes and places of the lost ones, and digests that no cache has."""
    lost = work.sequence.tiles.overlapping(work.start, work.end) if work.sequence.tiles else []
    greys = (structs.replace(tile.image, pixels=b"\x80" * len(tile.image.pixels)) for tile in lost)
    return PromptTiles(
        replace(tile, digest=rng.randbytes(20), image=grey) for tile, grey in zip(lost, greys, strict=True)
    )
