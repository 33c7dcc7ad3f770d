"""Decides what each step computes. Plain Python with no clock and no I/O, so a simulation can drive it.

There are no phases: a sequence is behind by some tokens, and a step lets sequences catch up under
one token budget. The cache always holds one sequence of the greatest length, and a sequence is
preempted only for one that sorts before it, so the first always advances. Slots of recurrent state
limit how many sequences start, and never cause a preemption.
"""

from bisect import insort
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from bulkhead.engine.cache.kv_cache_manager import KVCacheManager, PrefixHit, SequenceBlocks
from bulkhead.engine.cache.state_manager import StateManager, StateTransition
from bulkhead.engine.core import lost_steps
from bulkhead.engine.core.encoder_scheduler import EncoderScheduler
from bulkhead.engine.core.fairness import ChunkTokens, Fairness
from bulkhead.engine.core.sequence import Sequence
from bulkhead.engine.core.waiting_queue import WaitingQueue, WaitReason
from bulkhead.engine.lora.slots import LoraSlots
from bulkhead.ipc.cache_groups import CacheGroup
from bulkhead.ipc.messages import DRAFT, Loaded
from bulkhead.ipc.state_budget import max_sequences
from bulkhead.ipc.vision import VisionSpec

_sort_key = attrgetter("sort_key")


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    rows: int
    step_tokens: int
    blocks: int
    """Scratch included."""
    block_size: int
    cache_groups: list[CacheGroup]
    adapter_slots: int = 0
    stages: int = 1
    state_slots: int = 0
    """Without the zero slot. 0 for a model with no recurrent state."""
    vision: VisionSpec | None = None
    encoder_cache_tokens: int = 0

    def with_caches(self, loaded: Loaded) -> "SchedulerConfig":
        """For ranks that have sized their caches anew."""
        return replace(
            self,
            blocks=loaded.kv_blocks,
            cache_groups=loaded.cache_groups,
            state_slots=loaded.state_slots,
            vision=self.vision if loaded.tower else None,
            encoder_cache_tokens=loaded.tower.cache_tokens if loaded.tower else 0,
        )


class ScheduledSequence(NamedTuple):
    """One sequence's part in a step."""

    sequence: Sequence
    version: int
    position: int
    """Until the step before is committed, as if all of that one's drafts stood."""
    num_scheduled_tokens: int
    num_samples: int
    draft_tokens: list[int]
    """`DRAFT`s, unless the step is made up. The two counts include them."""
    output_positions: range
    transition: StateTransition | None = None

    @property
    def current(self) -> bool:
        return self.version == self.sequence.version


class Scheduler:
    whole_prompts = False
    """No step ends within a prompt."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._step_tokens, self._block_size = config.step_tokens, config.block_size
        self._stages = config.stages
        self.slots = LoraSlots(config.adapter_slots)
        self.running: list[Sequence] = []
        self._waiting = WaitingQueue()
        self._size_caches(config)
        self._alone: int | None = None
        self._excluded: set[int] = set()
        self._parked: dict[Sequence, None] = {}
        """Those that `restrict` keeps from running."""
        self._gatherer = lost_steps.Gatherer(self.running, self._waiting, self._try_start, self._preempt)
        self.preemptions = self.queried_tokens = self.hit_tokens = 0

    def _size_caches(self, config: SchedulerConfig) -> None:
        step_tokens = self._step_tokens
        self.kv_cache = KVCacheManager(config.cache_groups, config.blocks - 1, config.block_size, step_tokens)
        self.encoder: EncoderScheduler | None = None
        if config.vision:
            self.encoder = EncoderScheduler(
                config.vision, config.encoder_cache_tokens, self.running, step_tokens
            )
        rows, states = min(config.rows, step_tokens), None
        if config.state_slots:
            states = StateManager(config.state_slots, self.kv_cache, config.block_size)
            rows = min(rows, max_sequences(config.state_slots))
        self.states = states
        self._find_prefix = (states or self.kv_cache).find_prefix
        self._free_rows = list(reversed(range(rows)))
        self._fairness = Fairness(self.running, self._waiting, rows, step_tokens)

    def resize(self, config: SchedulerConfig) -> None:
        """Start over with empty caches of other sizes. The caller removes the sequences that do not fit."""
        self.restart(kept_cache=False)
        self._size_caches(config)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        if self._may_run(sequence):
            self._waiting.put(sequence, "adapter" if sequence.adapter else "turn")
        else:
            self._parked[sequence] = None

    def remove(self, sequence: Sequence, spoiled: bool = False) -> None:
        """Steps in flight may still write to its blocks. That is safe, as the next owner's come later."""
        sequence.ended = True
        if sequence.row < 0:
            return self._dequeue(sequence)
        if spoiled:
            self.kv_cache.uncache(sequence.block_hashes)
            if self.states:
                self.states.uncache(sequence.block_hashes)
            if self.encoder:
                self.encoder.uncache(sequence)
        self._free(sequence)

    def schedule(
        self, in_flight: bool = False, masks_coming: bool = False, chunk: ChunkTokens | None = None
    ) -> list[ScheduledSequence]:
        """The next step, which may be empty."""
        if in_flight and self._alone is not None:
            return []
        if (in_flight or masks_coming) and self._waits_for_masks():
            return []
        due = lost_steps.next_repeat(self.running)
        if self.states:
            self.states.expect(self._num_runnable)
            # A step behind another takes a third slot for each sequence, and one with only some of them
            # would split the batch in two. A pipeline's steps hold different sequences anyway.
            needed = sum(1 + s.max_drafts for s in self.running) if self._stages == 1 else len(due)
            if in_flight and self.states.num_spare < needed:
                return []
            # Drafts get fewer slots behind a step in flight, and a lost step might pass without them.
            if in_flight and any(lost.draft_tokens for lost in due.values()):
                return []
        gathered = bool(due) and self._gatherer.gather(due)
        if due and self.encoder and self.encoder.holds_up_lost_step():
            return self._fill_step(chunk)
        if gathered and (entries := self._repeat_lost_step()):
            return entries
        if entries := self._fill_step(chunk):
            return entries
        if due:
            # Nothing else can run, so the lost step goes without the sequences that cannot come back.
            return [] if in_flight else self._repeat_lost_step()
        # `_fill_step` may have admitted a sequence that starts at its lost step.
        return self.schedule(in_flight, masks_coming, chunk) if lost_steps.next_repeat(self.running) else []

    def commit(self, entry: ScheduledSequence, sampled: list[int]) -> None:
        """Take in a current entry's result: the tokens that stand."""
        sequence = entry.sequence
        computed = entry.position + entry.num_scheduled_tokens
        if entry.draft_tokens:
            rejected = entry.num_samples - len(sampled)
            computed -= rejected
            sequence.next_position -= rejected
            lost_steps.close_gap(sequence, entry.position, computed)
        sequence.num_computed_tokens = computed
        if sampled:
            sequence.tokens += sampled
            sequence.num_output_placeholders -= entry.num_samples
            sequence.grammar_bitmask = None
        if entry.output_positions:
            sequence.output_positions = range(entry.output_positions.stop, sequence.output_positions.stop)
        if computed // self._block_size > sequence.blocks.num_full:
            self.kv_cache.commit(sequence.blocks, computed, None if sequence.cache_salt is None else sequence)
        if self.states and sequence.states:
            self.states.commit(sequence.states, computed, None if sequence.cache_salt is None else sequence)

    def restrict(self, alone: int | None, excluded: set[int]) -> None:
        """Run only the request `alone`, a step at a time. With None, run all but the `excluded`."""
        if (alone, excluded) == (self._alone, self._excluded):
            return
        self._alone, self._excluded = alone, excluded
        for sequence in [*self._parked, *self._waiting]:
            self._dequeue(sequence)
            self.add(sequence)
        for sequence in self.running[::-1]:
            if not self._may_run(sequence):
                self._requeue(sequence)

    def restart(self, kept_cache: bool) -> None:
        """Start over with new ranks. Frees and evictions stand: a lost step may have reused the blocks."""
        if kept_cache:
            for sequence in self.running:
                sequence.roll_back()
                if self.states and sequence.states:
                    self.states.roll_back(sequence.states)
                if sequence.num_unscheduled > self._step_tokens:
                    sequence.long_prefill = True
        else:
            for sequence in self.running[::-1]:
                self._requeue(sequence)
            self.kv_cache.reset()
            if self.states:
                self.states.reset()
        self.slots.forget()
        if self.encoder:
            self.encoder.cache.reset()
        self._gatherer.reset()

    @property
    def _num_runnable(self) -> int:
        return len(self.running) + min(len(self._waiting), len(self._free_rows))

    def _waits_for_masks(self) -> bool:
        """Constrained sequences go one step at a time. Waiting for the rest keeps them in one batch."""
        return self._stages == 1 and not self._waiting and all(s.constrained for s in self.running)

    def _repeat_lost_step(self) -> list[ScheduledSequence]:
        entries: list[ScheduledSequence] = []
        budget = self._step_tokens
        for sequence, lost in lost_steps.next_repeat(self.running).items():
            fits = lost.length <= budget and sequence.row >= 0
            if fits and (entry := self._advance(sequence, lost.length, budget)):
                entries.append(entry)
                budget -= entry.num_scheduled_tokens
        return entries

    def _fill_step(self, chunk: ChunkTokens | None) -> list[ScheduledSequence]:
        """Running sequences first, and then waiting ones, unless memory has just run short."""
        entries: list[ScheduledSequence] = []
        running, budget, preemptions = self.running, self._step_tokens, self.preemptions
        self._fairness.begin_step(chunk)
        # In a pipeline each step takes a share of the sequences, so that every stage has work.
        max_entries = -(-self._num_runnable // self._stages)
        # Preemption takes sequences off the end of the list during this loop.
        for seen, sequence in enumerate(running, 1):
            if len(entries) == max_entries:
                break
            # One token is kept back for each later sequence, so that a long prompt stalls no stream.
            room = budget - (len(running) - seen)
            if sequence.index or sequence.lost_entries or len(sequence.tokens) - sequence.next_position > 1:
                entry = self._advance_fairly(sequence, room, budget)
                if entry and sequence.num_unscheduled > 0:
                    # A prompt can be in every step in flight, so counting it would starve later sequences.
                    max_entries += 1
            else:
                entry = self._advance(sequence, room)
            if entry:
                entries.append(entry)
                budget -= entry.num_scheduled_tokens
        while budget and len(entries) < max_entries and self.preemptions == preemptions:
            if not (admitted := self._start_next()):
                break
            if entry := self._advance_fairly(admitted, budget, budget):
                entries.append(entry)
                budget -= entry.num_scheduled_tokens
        return entries

    def _advance_fairly(self, sequence: Sequence, budget: int, step_left: int) -> ScheduledSequence | None:
        if sequence.next_position in sequence.lost_entries:
            return None
        is_fork = sequence.index and not sequence.long_prefill
        entry = self._advance(sequence, min(budget, self._fairness.max_tokens(sequence)), step_left)
        if entry and is_fork:
            self._fairness.charge_fork(sequence, entry.num_scheduled_tokens)
        return entry

    def _advance(self, sequence: Sequence, budget: int, step_left: int = 0) -> ScheduledSequence | None:
        """An image that no step may divide can take it past `budget`, up to `step_left`."""
        position, num_tokens = sequence.next_position, len(sequence.tokens)
        if sequence.num_output_placeholders:
            # The ranks can feed a sampled token forward, unless it needs a mask or is on another stage.
            if sequence.constrained or self._stages > 1:
                return None
            num_tokens += sequence.num_output_placeholders
        if num_tokens >= sequence.max_length:
            return None
        if sequence.num_pooled and sequence.output_positions and position > sequence.output_positions.start:
            return None  # The next chunk needs the total of the one in flight.
        num_ready = num_tokens
        if sequence.constrained and sequence.grammar_bitmask is None:
            num_ready -= 1  # The last token's logits would be sampled without a mask.
        end = min(num_ready, position + budget)
        if sequence.lost_entries:
            end = lost_steps.stop_at_lost_entry(sequence, end)
        if sequence.tiles and self.encoder and end > position:
            end = self.encoder.chunk_end(sequence, end, min(num_ready, position + step_left))
            budget = max(budget, end - position)
        if end <= position:
            return None
        if self.states and sequence.states and not self.states.can_advance(sequence.states):
            return None

        num_samples = int(end == num_tokens and sequence.generates)
        draft_tokens: list[int] = []
        if (sequence.max_drafts or sequence.lost_entries) and num_samples and end == position + 1:
            draft_tokens = self._room_for_drafts(sequence, budget)
            num_samples += len(draft_tokens)
            end += len(draft_tokens)
        if end > sequence.blocks.allocated_end and not self._allocate(sequence, end):
            return None

        sequence.next_position = end
        if end >= num_ready:
            sequence.long_prefill = False
        sequence.num_output_placeholders += num_samples
        if outputs := sequence.output_positions:
            outputs = range(max(position, outputs.start), min(end, outputs.stop))
        transition = None
        if self.states and sequence.states:
            cached = sequence.cache_salt is not None
            transition = self.states.advance(sequence.states, position, end, len(draft_tokens), cached)
        return ScheduledSequence(
            sequence,
            sequence.version,
            position,
            end - position,
            num_samples,
            draft_tokens,
            outputs,
            transition,
        )

    def _room_for_drafts(self, sequence: Sequence, budget: int) -> list[int]:
        """After the one token that it has to compute. Only a lost step's drafts may cause a preemption."""
        position, lost = sequence.next_position, sequence.lost_entries.get(sequence.next_position)
        if not lost and (sequence.lost_entries or position < sequence.sampling.prompt_length):
            return []
        draft_tokens = lost.draft_tokens if lost else [DRAFT] * sequence.max_drafts
        # A window's ring must reach from the earliest position that the step may have to the latest.
        budget = min(budget, self._step_tokens - max(0, sequence.num_output_placeholders - 1))
        count = min(len(draft_tokens), budget - 1, sequence.max_length - position - 2)
        if self.states and sequence.states:
            count = min(count, self.states.max_drafts(sequence.states, bool(lost)))
        end, blocks = position + 1 + count, sequence.blocks
        if count > 0 and not lost and end > blocks.allocated_end and not self.kv_cache.grow(blocks, end):
            count = blocks.allocated_end - position - 1
        return draft_tokens[: max(0, count)]

    def _allocate(self, sequence: Sequence, end: int) -> bool:
        """Preempts the last sequences until there is room. False if this one must wait, or was the last."""
        while not self.kv_cache.grow(sequence.blocks, end):
            # It may not get as far, once its drafts in flight have been verified.
            if sequence.num_output_placeholders > 1:
                return False
            # Its own step in flight is about to move its window, which may make the room.
            if self.kv_cache.commit_would_free(sequence.blocks, sequence.next_position):
                return False
            victim = self.running[-1]
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _start_next(self) -> Sequence | None:
        if not self._free_rows or not (chosen := self._next_in_line()):
            return None
        sequence, hit = chosen
        return sequence if self._start(sequence, hit) else None

    def _try_start(self, sequence: Sequence) -> bool:
        return self._start(sequence, self._find_prefix(sequence, sequence.max_cached_tokens))

    def _start(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Give it a row, slots and blocks. False, with nothing changed, if one is lacking."""
        if not self._free_rows or (sequence.adapter and not self.slots.has_room_for(sequence.adapter)):
            return False
        if self.states and not self.states.can_admit:
            return False
        fork_position = sequence.sampling.prompt_length - 1 if sequence.shares_prompt else 0
        if not (blocks := self.kv_cache.admit(hit, len(sequence.tokens), fork_position)):
            return False
        self._waiting.discard(sequence)
        sequence.row, sequence.blocks = self._free_rows.pop(), blocks
        if self.states:
            sequence.states = self.states.admit(sequence, hit, sequence.sampling.prompt_length)
        sequence.num_computed_tokens = sequence.next_position = hit.num_tokens
        sequence.long_prefill = sequence.num_unscheduled > self._step_tokens
        if sequence.adapter:
            sequence.adapter_slot = self.slots.take(sequence.adapter)
        if not (sequence.version or sequence.index or sequence.diagnostic):
            self.queried_tokens += len(sequence.tokens)
            self.hit_tokens += hit.num_tokens
            sequence.num_cached_tokens = hit.num_tokens
        insort(self.running, sequence, key=_sort_key)
        return True

    def _next_in_line(self) -> tuple[Sequence, PrefixHit] | None:
        """The first sequence that needs nothing but blocks, and what it finds in the cache."""
        blocked: list[WaitReason] = []
        while head := self._waiting.first(skipping=blocked):
            sequence = head.sequence
            hit = self._find_prefix(sequence, sequence.max_cached_tokens)
            if sequence.adapter and not self.slots.has_room_for(sequence.adapter):
                reason: WaitReason | None = "adapter"
            else:
                reason = self._fairness.wait_reason(sequence, len(sequence.tokens) - hit.num_tokens)
            if reason is None:
                return sequence, hit
            if reason == head.reason:
                blocked.append(reason)
            else:
                self._waiting.put(sequence, reason)
        return None

    def _may_run(self, sequence: Sequence) -> bool:
        if self._alone is None:
            return sequence.request_number not in self._excluded
        return sequence.request_number == self._alone

    def _dequeue(self, sequence: Sequence) -> None:
        self._parked.pop(sequence, None)
        self._waiting.discard(sequence)

    def _free(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        self.kv_cache.free(sequence.blocks)
        if self.states and sequence.states:
            self.states.free(sequence.states)
            sequence.states = None
        if sequence.adapter:
            self.slots.release(sequence.adapter_slot)
        sequence.row, sequence.blocks, sequence.num_computed_tokens = -1, SequenceBlocks(), 0
        sequence.roll_back()

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self._free(sequence)
        self.add(sequence)
