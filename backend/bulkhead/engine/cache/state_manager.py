"""Gives each step of a sequence its slots of recurrent state, and takes snapshots for prefix hits.

A step reads one slot and writes others, and only a commit moves the sequence on to one of those. So the state
to which a rollback returns is never being written. Each draft token has a slot of its own, and a commit picks
the one after the last accepted token.

Every running sequence is sure of `SLOTS_PER_SEQUENCE` slots, so none waits for another's. Whatever needs more
(a second step in flight, a draft token, a snapshot) goes ahead only while there are slots to spare.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from bulkhead.engine.cache.kv_cache_manager import Hashed, KVCacheManager, PrefixHit
from bulkhead.engine.cache.state_pool import StatePool, StateSlot
from bulkhead.ipc.state_budget import SLOTS_PER_SEQUENCE, reserved_slots

_MIN_INTERVAL_BLOCKS = 4
_GENERATION_PROMPT_TOKENS = 8
"""A chat template may drop about so many of a prompt's last tokens from the next turn, such as `<think>`."""


class StateTransition(NamedTuple):
    """A sequence's slots in one step."""

    source: StateSlot | None
    """None is the zero slot."""
    targets: dict[int, StateSlot]
    """By how many of the sequence's tokens the state stands for."""


@dataclass(slots=True)
class SequenceStates:
    committed: StateSlot | None = None
    """The state after its computed tokens, or None before the first."""
    newest: StateSlot | None = None
    """The same, with the steps in flight."""
    in_flight: deque[StateTransition] = field(default_factory=deque)
    num_targets: int = 0
    """Of those steps."""
    branch_points: tuple[int, ...] = ()
    """Positions from which other sequences are likely to go on, the likeliest first."""
    latest_snapshot: bytes | None = None
    """The hash of its provisional snapshot."""


class StateManager:
    def __init__(self, num_slots: int, kv_cache: KVCacheManager, block_size: int) -> None:
        """`num_slots` is without the zero slot."""
        self.num_slots, self._num_reserved = num_slots, reserved_slots(num_slots)
        self._kv_cache, self._block_size = kv_cache, block_size
        self._pool = StatePool(num_slots)
        # At this interval, the snapshots of a full KV cache take half of the slots.
        multiples = -(-2 * kv_cache.num_blocks // (num_slots * _MIN_INTERVAL_BLOCKS))
        self._interval = multiples * _MIN_INTERVAL_BLOCKS * block_size
        self._num_running = self._num_expected = 0
        self._num_borrowed = 0
        """Slots that sequences hold beyond those that they are sure of."""

    @property
    def num_free_slots(self) -> int:
        return self._pool.num_free

    @property
    def num_spare(self) -> int:
        """How many more slots may serve speed alone: for draft tokens, or a step behind another."""
        return max(0, self._num_unclaimed - self._num_reserved)

    @property
    def _num_not_held(self) -> int:
        return self.num_slots - SLOTS_PER_SEQUENCE * self._num_running - self._num_borrowed

    @property
    def _num_unclaimed(self) -> int:
        return self._num_not_held - SLOTS_PER_SEQUENCE * max(0, self._num_expected - self._num_running)

    def expect(self, num_sequences: int) -> None:
        """So many run or are next to start. Their slots are not lent out, or they might never start."""
        self._num_expected = num_sequences

    def find_prefix(self, sequence: Hashed, max_tokens: int) -> PrefixHit:
        """The longest prefix that has both its blocks and a snapshot."""
        size = self._block_size
        hit = self._kv_cache.find_prefix(sequence, max_tokens)
        num_shared_blocks = max(hit.num_shared_blocks, hit.num_tokens // size)
        while hit.num_tokens and not self._snapshot_at(sequence, hit.num_tokens):
            earlier = range(hit.num_tokens - size, 0, -size)
            position = next((at for at in earlier if self._snapshot_at(sequence, at)), 0)
            hit = self._kv_cache.find_prefix(sequence, position)
        return hit._replace(num_shared_blocks=num_shared_blocks)

    @property
    def can_admit(self) -> bool:
        return self._num_not_held >= SLOTS_PER_SEQUENCE

    def admit(self, sequence: Hashed, hit: PrefixHit, prompt_length: int) -> SequenceStates:
        """A sequence that had blocks but no snapshot to start from leaves one there for the next."""
        size, snapshot = self._block_size, None
        if hit.num_tokens:
            snapshot = self._snapshot_at(sequence, hit.num_tokens)
            assert snapshot
            self._pool.share(snapshot)
        self._num_running += 1
        points = (hit.num_shared_blocks * size, prompt_length - 1, prompt_length - _GENERATION_PROMPT_TOKENS)
        return SequenceStates(snapshot, snapshot, branch_points=tuple(at - at % size for at in points))

    def can_advance(self, states: SequenceStates) -> bool:
        return not states.in_flight or self.num_spare > 0

    def max_drafts(self, states: SequenceStates, were_lost: bool) -> int:
        """Those of a lost step come before snapshots and waiting sequences, since they may be its cause."""
        return (self._num_not_held if were_lost else self.num_spare) - bool(states.in_flight)

    def advance(
        self, states: SequenceStates, start: int, end: int, num_drafts: int, takes_snapshots: bool
    ) -> StateTransition:
        """Slots for a step over these positions. It `can_advance`, with no more than `max_drafts`."""
        targets = {at: self._take(states) for at in range(end - num_drafts, end + 1)}
        if takes_snapshots and start + 1 < (first := end - num_drafts):
            for at in states.branch_points:
                if start < at < first and at not in targets and self._num_unclaimed > 0:
                    targets[at] = self._take(states)
            for at in reversed(range(start - start % self._interval + self._interval, first, self._interval)):
                if at not in targets and self.num_spare:
                    targets[at] = self._take(states)
        transition = StateTransition(states.newest, targets)
        states.newest = targets[end]
        states.in_flight.append(transition)
        return transition

    def commit(self, states: SequenceStates, num_computed_tokens: int, sequence: Hashed | None) -> None:
        """Its oldest step stands up to there. Only with a `sequence` are there snapshots."""
        targets = states.in_flight.popleft().targets
        self._count_targets(states, -len(targets))
        if states.committed:
            self._pool.free(states.committed)
        states.committed = targets[num_computed_tokens]
        if not states.in_flight:
            states.newest = states.committed
        elif rejected := max(targets) - num_computed_tokens:
            # The ranks have started the next step from this state, and so many positions earlier.
            moved = {at - rejected: slot for at, slot in states.in_flight[0].targets.items()}
            states.in_flight[0] = StateTransition(states.committed, moved)
        for at in sorted(targets):
            if sequence and at <= num_computed_tokens and not at % self._block_size:
                self._keep_snapshot(states, sequence, at, targets[at])
            if at != num_computed_tokens:
                self._pool.free(targets[at])

    def roll_back(self, states: SequenceStates) -> None:
        """Steps in flight may still write to the slots. That is safe, as the next owner's come later."""
        while states.in_flight:
            for slot in states.in_flight.pop().targets.values():
                self._pool.free(slot)
        self._count_targets(states, -states.num_targets)
        states.newest = states.committed

    def free(self, states: SequenceStates) -> None:
        """Its latest snapshot stays, for a chat's next turn or for its own return after a preemption."""
        self.roll_back(states)
        if states.committed:
            self._pool.free(states.committed)
        if states.latest_snapshot:
            self._pool.renew(states.latest_snapshot)
        self._num_running -= 1

    def uncache(self, block_hashes: list[bytes]) -> None:
        """For contents that have turned out bad."""
        for slot in filter(None, map(self._pool.find, block_hashes)):
            self._pool.uncache(slot)

    def reset(self) -> None:
        """The ranks' memory is new. No sequence may hold a slot."""
        self._pool = StatePool(self.num_slots)

    def _snapshot_at(self, sequence: Hashed, position: int) -> StateSlot | None:
        return self._pool.find(self._hash_at(sequence, position))

    def _hash_at(self, sequence: Hashed, position: int) -> bytes:
        return sequence.block_hash(position // self._block_size - 1, self._block_size)

    def _keep_snapshot(
        self, states: SequenceStates, sequence: Hashed, position: int, slot: StateSlot
    ) -> None:
        block_hash, is_branch_point = self._hash_at(sequence, position), position in states.branch_points
        provisional = not is_branch_point and position % self._interval > 0
        # With few slots, running sequences would soon push out a system prompt's snapshot.
        scarce = self.num_spare < 2 * self._num_running
        self._pool.cache(slot, block_hash, provisional, evict_first=scarce and not is_branch_point)
        earlier = self._pool.find(states.latest_snapshot) if states.latest_snapshot else None
        if earlier and earlier.provisional:
            self._pool.uncache(earlier)
        states.latest_snapshot = block_hash

    def _take(self, states: SequenceStates) -> StateSlot:
        self._count_targets(states, 1)
        return self._pool.allocate()

    def _count_targets(self, states: SequenceStates, change: int) -> None:
        """A sequence is sure of one target, and has borrowed the others."""
        before, states.num_targets = states.num_targets, states.num_targets + change
        self._num_borrowed += max(states.num_targets, 1) - max(before, 1)
