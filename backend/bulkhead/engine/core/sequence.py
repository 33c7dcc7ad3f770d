"""One sample of a request, as the scheduler sees it: all that the ranks' state can be rebuilt from."""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from bulkhead.engine.cache.kv_cache_manager import SequenceBlocks
from bulkhead.engine.cache.state_manager import SequenceStates
from bulkhead.engine.core.forked_tokens import Tokens
from bulkhead.engine.core.prompt_tiles import PromptTiles
from bulkhead.engine.lora.peft_files import AdapterFile
from bulkhead.ipc.messages import Sampling


class LostEntry(NamedTuple):
    step: int
    """Equal for the entries of one step, and greater for those of a later one."""
    length: int
    draft_tokens: list[int]


@dataclass(slots=True)
class Acceptance:
    """A fading count of the draft tokens that were judged. Those after a rejected one are not."""

    judged: float = 0.0
    accepted: float = 0.0
    time: int = 0

    def add(self, num_drafts: int, num_accepted: int) -> None:
        self.judged += min(num_drafts, num_accepted + 1)
        self.accepted += num_accepted

    def fade(self, memory: float, time: int) -> None:
        kept, self.time = memory ** (time - self.time), time
        self.judged *= kept
        self.accepted *= kept

    def rate(self, prior: float, weight: float) -> float:
        return (self.accepted + prior * weight) / (self.judged + weight)


@dataclass(slots=True, eq=False)
class Sequence:
    request_number: int
    """Its request's number of arrival."""
    index: int
    tokens: Tokens
    """The prompt, and then the committed output."""
    max_length: int
    sampling: Sampling
    priority: int = 0
    adapter: AdapterFile | None = None
    cache_salt: bytes | None = b""
    """Sequences share blocks only if this is equal. None shares nothing."""
    generates: bool = True
    """If not, it ends with its prompt."""
    shares_prompt: bool = False
    """Other samples of its request start from the cached prompt."""
    tiles: PromptTiles | None = field(default=None, kw_only=True)
    """Of its prompt's images."""

    output_positions: range = range(0)
    """Positions whose hidden states are still needed, for prompt logprobs or for pooling."""
    num_prompt_logprobs: int | None = None
    """How many alternatives to rank at those positions. None pools them instead."""
    num_pooled: int = 0
    pooled_total: bytes = b""
    """How many positions are pooled in all, and the ranks' total of those that are committed."""
    second_text: int = 0
    """In a pair of texts, the position from which the token type is 1. Otherwise 0."""

    constrained: bool = False
    grammar_bitmask: bytes | None = None
    """The tokens that may come next. A constrained sequence samples nothing until it has this."""
    max_drafts: int = 0
    """How many draft tokens its steps should have room for."""
    acceptance: Acceptance = field(default_factory=Acceptance)

    row: int = -1
    adapter_slot: int = -1
    blocks: SequenceBlocks = field(default_factory=SequenceBlocks)
    states: SequenceStates | None = None
    """While it runs, if the model has recurrent state."""
    num_computed_tokens: int = 0
    """Positions whose keys and values are committed."""
    next_position: int = 0
    """The same, with those of steps in flight, as if all their drafts stood."""
    num_output_placeholders: int = 0
    """The most tokens that steps in flight may add."""
    version: int = 0
    """Grows with each rollback. What an earlier version has in flight is dropped."""
    num_cached_tokens: int = 0
    """Of its prompt, found in the prefix cache when it first started."""
    known_to_ranks: bool = False
    block_hashes: list[bytes] = field(default_factory=list)
    ended: bool = False

    long_prefill: bool = False
    """It was admitted with more to compute than one step holds, and has not caught up."""

    fingerprint: bytes = b""
    """Its request's."""
    unseeded: bool = False
    """It samples with no seed, so another request with its fingerprint gets other tokens."""
    diagnostic: bool = False
    """It runs only to explain a fault, and its tokens go nowhere."""
    lost_entries: dict[int, LostEntry] = field(default_factory=dict)
    """Its parts in steps that a fault lost, by position. They are to be repeated just as they were."""

    @property
    def sort_key(self) -> tuple[int, int, int]:
        return (self.priority, self.request_number, self.index)

    @property
    def num_unscheduled(self) -> int:
        return len(self.tokens) - self.next_position

    @property
    def max_cached_tokens(self) -> int:
        """The last token is always computed, for its logits; so is any whose hidden state is wanted."""
        if self.cache_salt is None:
            return 0
        return self.output_positions.start if self.output_positions else len(self.tokens) - 1

    def roll_back(self) -> None:
        """Go back to what is committed. The next step tells the ranks of the sequence afresh."""
        self.version += 1
        self.next_position, self.num_output_placeholders = self.num_computed_tokens, 0
        self.known_to_ranks, self.blocks.sent_end = False, 0

    def block_hash(self, index: int, block_size: int) -> bytes:
        """It stands for the salt, the adapter, and every token and image up to the block's end."""
        assert self.cache_salt is not None
        hashes = self.block_hashes
        while len(hashes) <= index:
            if hashes:
                parent, person = hashes[-1], b"+"
            else:
                parent, person = self.cache_salt + (self.adapter.digest if self.adapter else b""), b""
            start = len(hashes) * block_size
            content = array("i", self.tokens[start : start + block_size]).tobytes()
            if self.tiles:
                content += self.tiles.identity(start, start + block_size)
            hashes.append(blake2b(parent + content, digest_size=20, person=person).digest())
        return hashes[index]
