"""Decides what each step computes. Plain Python with no clock and no I/O, so a simulation can drive it.

There are no phases: a sequence is behind by some tokens, and a step lets sequences catch up under
one token budget. The cache always holds one sequence of the greatest length, and a sequence gives
way only to one that precedes it, so the first always advances.
"""

from bisect import insort
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from bulkhead.engine.adapter_slots import AdapterSlots
from bulkhead.engine.blocks import Blocks
from bulkhead.engine.queue import Queue
from bulkhead.engine.sequence import Sequence

_precedence = attrgetter("precedence")


@dataclass(frozen=True, kw_only=True)
class Capacity:
    rows: int
    step_tokens: int
    blocks: int
    block_size: int
    adapter_slots: int = 0
    stages: int = 1


class Entry(NamedTuple):
    """One sequence's part in a step."""

    sequence: Sequence
    admission: int
    position: int
    length: int
    samples: int
    guesses: list[int]
    observed: range

    @property
    def current(self) -> bool:
        return self.admission == self.sequence.admission


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity, self._block_size = capacity, capacity.block_size
        self.blocks = Blocks(capacity.blocks)
        self.slots = AdapterSlots(capacity.adapter_slots)
        self.running: list[Sequence] = []
        # Two queues, so that a wait for an adapter's slot holds up only sequences that need one.
        self._plain, self._adapted = Queue(), Queue()
        self._free_rows = list(reversed(range(min(capacity.rows, capacity.step_tokens))))
        self._isolated: set[Sequence] = set()
        self.preemptions = self.queried_tokens = self.hit_tokens = 0

    @property
    def waiting(self) -> int:
        return len(self._plain) + len(self._adapted)

    def _queue(self, sequence: Sequence) -> Queue:
        return self._adapted if sequence.adapter else self._plain

    def add(self, sequence: Sequence) -> None:
        self._queue(sequence).put(sequence)

    def remove(self, sequence: Sequence, spoiled: bool = False) -> None:
        """Steps in flight may still write to its blocks. That is safe, as the next owner's come later."""
        sequence.ended = True
        self._isolated.discard(sequence)
        if spoiled:
            self.blocks.unindex(sequence.blocks)
        if sequence.row >= 0:
            self._unseat(sequence)
        else:
            self._queue(sequence).discard(sequence)

    def schedule(self, in_flight: bool = False, masks_coming: bool = False) -> list[Entry]:
        """The next step, which may be empty."""
        stages = self._capacity.stages
        if self._isolated and in_flight:
            return []
        # Constrained sequences go one step at a time. Waiting for the rest keeps them in one batch.
        patient = (in_flight or masks_coming) and stages == 1 and not self.waiting
        if patient and all(sequence.constrained for sequence in self.running):
            return []
        entries: list[Entry] = []
        budget, preemptions = self._capacity.step_tokens, self.preemptions
        # In a pipeline each step takes a share of the sequences, so that every stage has work.
        share = -(-(len(self.running) + min(self.waiting, len(self._free_rows))) // stages)
        at = 0
        while at < len(self.running) and len(entries) < share:
            sequence = self.running[at]
            at += 1
            # One token is kept back for each later sequence, so that a long prompt stalls no stream.
            if entry := self._advance(sequence, budget - (len(self.running) - at)):
                entries.append(entry)
                budget -= entry.length
        while budget and len(entries) < share and self.preemptions == preemptions and (new := self._admit()):
            if entry := self._advance(new, budget):
                entries.append(entry)
                budget -= entry.length
        return entries

    def _advance(self, sequence: Sequence, budget: int) -> Entry | None:
        position, known = sequence.scheduled, len(sequence.tokens)
        guesses, sequence.guesses = sequence.guesses, []
        if sequence.awaited:
            # The ranks can feed a sampled token forward, unless it needs a mask or is on another stage.
            if sequence.constrained or self._capacity.stages > 1:
                return None
            known += sequence.awaited
        if known >= sequence.max_length:
            return None
        held = sequence.constrained and sequence.mask is None
        length = min(known - held - position, budget)
        if length <= 0:
            return None
        samples = int(sequence.generates and position + length == known)
        if guesses:
            guesses = guesses[: samples * min(budget - length, sequence.max_length - known - 1)]
            length += len(guesses)
        end = position + length
        if end > len(sequence.blocks) * self._block_size and not self._grow(sequence, end):
            return None
        sequence.scheduled = end
        sequence.awaited += samples
        wanted = sequence.observed
        observed = range(max(position, wanted.start), min(end, wanted.stop)) if wanted else wanted
        return Entry(
            sequence, sequence.admission, position, length, samples + len(guesses), guesses, observed
        )

    def _grow(self, sequence: Sequence, length: int) -> bool:
        needed = -(-length // self._block_size) - len(sequence.blocks)
        while (blocks := self.blocks.take(needed)) is None:
            victim = self.running[-1]
            self._requeue(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        sequence.blocks += blocks
        return True

    def _admit(self) -> Sequence | None:
        if not self._free_rows or (self._isolated and self.running):
            return None
        plain, adapted = self._plain.first(), self._adapted.first()
        if adapted and adapted.adapter and not self.slots.has_room_for(adapted.adapter):
            adapted = None
        sequence = min(filter(None, (plain, adapted)), key=_precedence, default=None)
        if sequence is None:
            return None

        # The last token is always computed, for its logits; so is any whose hidden state is wanted.
        reusable = sequence.observed.start if sequence.observed else len(sequence.tokens) - 1
        shared = []
        if sequence.salt is not None:
            shared = self.blocks.find(sequence.block_keys(reusable // self._block_size, self._block_size))
        blocks = self.blocks.take(-(-len(sequence.tokens) // self._block_size) - len(shared), shared)
        if blocks is None:
            return None
        self._queue(sequence).discard(sequence)
        sequence.row, sequence.blocks, sequence.indexed = self._free_rows.pop(), blocks, len(shared)
        sequence.computed = sequence.scheduled = len(shared) * self._block_size
        if sequence.adapter:
            sequence.adapter_slot = self.slots.take(sequence.adapter)
        if not sequence.admission and not sequence.index:
            self.queried_tokens += len(sequence.tokens)
            self.hit_tokens += sequence.computed
        insort(self.running, sequence, key=_precedence)
        return sequence

    def _unseat(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        self.blocks.release(sequence.blocks)
        if sequence.adapter:
            self.slots.release(sequence.adapter_slot)
        sequence.row, sequence.blocks, sequence.computed = -1, [], 0
        self._drop_flights(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        self.add(sequence)

    @staticmethod
    def _drop_flights(sequence: Sequence) -> None:
        sequence.admission += 1
        sequence.scheduled, sequence.awaited, sequence.blocks_sent = sequence.computed, 0, None
        sequence.guesses = []

    def commit(self, entry: Entry, sampled: list[int]) -> list[int]:
        """Take in a current entry's result, and give the tokens that stand."""
        sequence = entry.sequence
        sequence.computed = entry.position + entry.length
        if entry.guesses:
            # The token after a wrong guess was drawn from the wrong context.
            pairs = enumerate(zip(entry.guesses, sampled, strict=False))
            right = next((i for i, (guess, token) in pairs if guess != token), len(entry.guesses))
            sampled = sampled[: right + 1]
            sequence.scheduled = sequence.computed = sequence.computed - len(entry.guesses) + right
        if sampled:
            sequence.tokens += sampled
            sequence.awaited -= 1
            sequence.mask = None
        if entry.observed:
            sequence.observed = range(entry.observed.stop, sequence.observed.stop)
        while sequence.salt is not None and (sequence.indexed + 1) * self._block_size <= sequence.computed:
            key = sequence.block_key(sequence.indexed, self._block_size)
            self.blocks.index(sequence.blocks[sequence.indexed], key)
            sequence.indexed += 1
        return sampled

    def isolate(self, sequence: Sequence) -> None:
        """Have it go first, and alone, until `acquit`. Only before `restart` without the cache."""
        sequence.isolated = True
        self._isolated.add(sequence)
        if sequence.row < 0:
            self.add(sequence)

    def acquit(self, sequence: Sequence) -> None:
        sequence.isolated = False
        self._isolated.discard(sequence)
        self._requeue(sequence)

    def restart(self, kept_cache: bool) -> None:
        """Start over with new ranks. Frees and evictions stand: a lost step may have reused the blocks."""
        if kept_cache:
            for sequence in self.running:
                self._drop_flights(sequence)
        else:
            for sequence in self.running[::-1]:
                self._requeue(sequence)
            self.blocks = Blocks(self._capacity.blocks)
        self.slots.forget()
