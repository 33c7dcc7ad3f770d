"""Finds out whether the host or a request caused a fault. It has no clock and no I/O.

1. The requests in a lost step or a lost encode are quarantined until they have computed what was lost.
2. After a second fault, the quarantined requests run one at a time.
3. A request that faults alone gets a strike, and a control batch follows: made-up work of the same size.
   A request with two strikes, each followed by a control batch that passed, is the culprit.
4. If each request passes alone, their combination may be the cause. A control batch of their joint size
   tests that, and requests that fail together again are kept apart.

Any other fault is the host's. A quarantined request that ends is replaced by a diagnostic copy, so that no
cancellation leaves a fault unexplained.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bulkhead.engine.core.capacity import Capacity
from bulkhead.engine.core.control_work import CONTROL, LostWork, control_sequences, control_texts
from bulkhead.engine.core.encoder_scheduler import ScheduledEncode
from bulkhead.engine.core.scheduler import ScheduledSequence, Scheduler
from bulkhead.engine.core.sequence import LostEntry, Sequence
from bulkhead.ipc.messages import NOT_FINITE
from bulkhead.supervisor.recovery_policy import FaultAttribution, FaultContext

_STRIKES = 2
_TIMEOUT_SCALE_ON_RETRY, _TIMEOUT_SCALE_ALONE = 2, 8
_BEFORE_ALL = -(1 << 64)


@dataclass(slots=True)
class _QuarantinedRequest:
    number: int
    fingerprint: bytes
    samples: dict[int, LostWork] = field(default_factory=dict)
    strikes: int = 0
    by_chance: bool = False
    """Its last strike came after tokens that the same request may not draw again."""


@dataclass(slots=True)
class _OpenFault:
    number: int
    request_numbers: set[int]
    stall_s: float
    """How long the ranks had shown no progress. 0 unless it was a hang."""
    redone_stall_s: float = 0.0
    """The same for the steps that have since done the lost work."""
    untried_together: bool = False
    """Its requests go on to run alone, which cannot clear their combination."""


class Culprit(NamedTuple):
    number: int
    fingerprint: bytes
    by_chance: bool
    """It faulted after random tokens, so other requests with its fingerprint may be harmless."""


class _Separation(NamedTuple):
    first: list[Sequence]
    waiting: set[int]
    """Requests that do not run until those sequences have ended."""


class Quarantine:
    def __init__(
        self,
        scheduler: Scheduler,
        vocabulary: int,
        max_model_len: int,
        on_attributed: Callable[[FaultAttribution], None],
        on_culprit: Callable[[Culprit], None],
    ) -> None:
        """`on_attributed` is called for each fault once its cause is known."""
        self._scheduler, self._vocabulary, self._max_model_len = scheduler, vocabulary, max_model_len
        self._on_attributed, self._on_culprit = on_attributed, on_culprit
        self._requests: dict[int, _QuarantinedRequest] = {}
        self._faults: list[_OpenFault] = []
        self._failed_batch: list[LostWork] = []
        """What the second fault lost. While there is any, requests run one at a time."""
        self._control: list[Sequence] = []
        self._failed_controls = self._lost_steps = self._num_faults = 0
        self._last_combination: set[int] = set()
        self._separations: list[_Separation] = []
        self._rng = random.Random(0)

    @property
    def _is_open(self) -> bool:
        return bool(self._requests or self._control)

    @property
    def timeout_scale(self) -> int:
        """By how much to stretch the next step's deadline. Lost work may only have been slow."""
        if self._failed_batch:
            return _TIMEOUT_SCALE_ALONE
        return _TIMEOUT_SCALE_ON_RETRY if self._requests else 1

    @property
    def _isolated(self) -> _QuarantinedRequest:
        """While requests run one at a time, the one whose turn it is."""
        return next(iter(self._requests.values()))

    def on_fault(
        self, steps: list[list[ScheduledSequence]], encodes: list[ScheduledEncode], stall_s: float
    ) -> FaultContext:
        lost = [entry for step in steps for entry in step]
        if not lost and not encodes:
            return FaultContext()
        if self._control:
            self._failed_controls += 1
            self._begin_control()
            return FaultContext(failed_controls=self._failed_controls)
        repeated = self._is_open
        works = {id(work): work for step in steps for work in self._add_lost_step(step)}
        # A tile is encoded again before its tokens are computed, so these stand for it.
        for sequence, tile, *_ in encodes:
            work = self._add_lost_work(sequence, tile.start, tile.end)
            works[id(work)] = work
        self._num_faults += 1
        fault = _OpenFault(
            self._num_faults, {work.sequence.request_number for work in works.values()}, stall_s
        )
        self._faults.append(fault)
        if self._failed_batch:
            self._isolated.strikes += 1
            self._isolated.by_chance = any(map(_follows_a_draw, lost))
            self._begin_control()
            return FaultContext(True, last_strike=self._isolated.strikes == _STRIKES, number=fault.number)
        if repeated:
            self._failed_batch, first = list(works.values()), self._faults[0]
            first.untried_together = len(first.request_numbers & fault.request_numbers) > 1
            fault.untried_together = len(fault.request_numbers) > 1
        return FaultContext(attribution_pending=True, number=fault.number)

    def _add_lost_step(self, step: list[ScheduledSequence]) -> list[LostWork]:
        self._lost_steps += 1
        return [self._add_lost_entry(entry) for entry in step]

    def _add_lost_work(self, sequence: Sequence, start: int, end: int) -> LostWork:
        request = self._requests.setdefault(
            sequence.request_number, _QuarantinedRequest(sequence.request_number, sequence.fingerprint)
        )
        work = request.samples.setdefault(sequence.index, LostWork(sequence, start, end))
        work.start, work.end, work.redone = min(work.start, start), max(work.end, end), False
        return work

    def _add_lost_entry(self, entry: ScheduledSequence) -> LostWork:
        work = self._add_lost_work(
            entry.sequence, entry.position, entry.position + entry.num_scheduled_tokens
        )
        work.entries[entry.position] = LostEntry(
            self._lost_steps, entry.num_scheduled_tokens, entry.draft_tokens
        )
        work.sequence.lost_entries = work.entries
        return work

    def on_resized(self, capacity: Capacity, gpu_failed: bool) -> None:
        """The inquiry ends if a GPU has explained the faults, or if the lost work no longer fits."""
        self._max_model_len = capacity.max_length
        works = [work for request in self._requests.values() for work in request.samples.values()]
        misfits = [
            *(w for w in works + self._failed_batch if w.end >= capacity.max_length),
            *(w for w in works + self._failed_batch if capacity.refusal(w.sequence)),
            *(sequence for sequence in self._control if sequence.max_length > capacity.max_length),
        ]
        if not gpu_failed and not misfits:
            for work in works:
                capacity.limit(work.sequence)
            return
        for request in list(self._requests.values()):
            self._release(request)
        self._end_control()
        self._faults, self._failed_batch, self._control, self._failed_controls = [], [], [], 0

    def on_recovered(self, kept_cache: bool) -> None:
        """Requests that run alone start from an empty cache, in case its contents cause the faults."""
        self._scheduler.restart(kept_cache and not self._failed_batch)
        self._restrict_scheduler()

    def before_scheduling(self) -> None:
        for request in self._requests.values():
            for work in request.samples.values():
                if work.sequence.ended and not work.redone:
                    work.sequence = _diagnostic_copy(work.sequence)
                    self._scheduler.add(work.sequence)
        if self._separations:
            self._separations = [s for s in self._separations if not all(first.ended for first in s.first)]
            self._restrict_scheduler()

    def commit(self, entry: ScheduledSequence, sampled: list[int]) -> None:
        """Commit a step for a diagnostic sequence."""
        sequence = entry.sequence
        if sequence.request_number == CONTROL:
            # What the model would sample might be the very token that brings it down.
            sampled = sequence.tokens[:1] * len(sampled)
        self._scheduler.commit(entry, sampled)
        spoiled = NOT_FINITE in sampled
        if (
            spoiled
            or sequence.num_computed_tokens == len(sequence.tokens)
            or len(sequence.tokens) >= sequence.max_length
        ):
            self._scheduler.remove(sequence, spoiled or sequence.request_number == CONTROL)

    def after_step(self, committed: list[ScheduledSequence], stall_s: float) -> None:
        """Call this after each step, with the longest that it showed no progress."""
        if not self._is_open:
            return
        if self._control:
            if all(sequence.ended for sequence in self._control):
                self._pass_control()
            return
        redoing = set()
        for entry in committed:
            request = self._requests.get(entry.sequence.request_number)
            end = entry.position + entry.num_scheduled_tokens
            if request and (work := request.samples.get(entry.sequence.index)) and end > work.start:
                redoing.add(request.number)
                work.redone |= end >= work.end
        for fault in self._faults:
            if redoing & fault.request_numbers:
                fault.redone_stall_s += stall_s
        for request in map(self._requests.__getitem__, redoing):
            if all(work.redone for work in request.samples.values()):
                self._clear(request)

    def after_encode(self, encode: ScheduledEncode, stall_s: float) -> None:
        """A tile takes many slices, and only their longest stall could have been taken for a hang."""
        for fault in self._faults:
            if encode.sequence.request_number in fault.request_numbers:
                fault.redone_stall_s = max(fault.redone_stall_s, stall_s)

    def _clear(self, request: _QuarantinedRequest) -> None:
        self._release(request)
        for fault in self._faults:
            fault.request_numbers.discard(request.number)
        for fault in [fault for fault in self._faults if not fault.request_numbers]:
            # Half, since work that only just missed its deadline may well be faster the next time.
            if 0 < fault.stall_s <= 2 * fault.redone_stall_s:
                self._attribute(fault, FaultAttribution("slow", fault.redone_stall_s))
            elif not fault.untried_together:
                self._attribute(fault, FaultAttribution("host"))
        self._restrict_scheduler()

    def _attribute(self, fault: _OpenFault, attribution: FaultAttribution) -> None:
        self._faults = [other for other in self._faults if other is not fault]
        self._on_attributed(attribution._replace(number=fault.number))

    def _release(self, request: _QuarantinedRequest) -> None:
        del self._requests[request.number]
        for work in request.samples.values():
            work.sequence.lost_entries = {}
            if work.sequence.diagnostic and not work.sequence.ended:
                self._scheduler.remove(work.sequence)

    def _restrict_scheduler(self) -> None:
        if not self._is_open:
            if self._faults:
                self._begin_control()
            else:
                self._failed_batch = []
        alone = None
        if self._control:
            alone = CONTROL
        elif self._failed_batch:
            alone = self._isolated.number
        self._scheduler.restrict(alone, set().union(*(s.waiting for s in self._separations)))

    def _end_control(self) -> None:
        for sequence in self._control:
            if not sequence.ended:
                self._scheduler.remove(sequence, spoiled=True)

    def _begin_control(self) -> None:
        self._end_control()
        lost = list(self._isolated.samples.values()) if self._requests else self._failed_batch
        if self._scheduler.whole_prompts:
            self._control = control_texts(lost, self._vocabulary, self._rng)
        else:
            self._control = control_sequences(lost, self._vocabulary, self._max_model_len, self._rng)
        for sequence in self._control:
            self._scheduler.add(sequence)

    def _pass_control(self) -> None:
        at_once = not self._failed_controls
        self._control, self._failed_controls = [], 0
        if not self._requests:
            for fault in self._faults:
                self._attribute(fault, FaultAttribution("combination" if at_once else "host"))
            self._separate()
        elif self._isolated.strikes >= _STRIKES:
            self._blame(self._isolated)
        self._restrict_scheduler()

    def _blame(self, culprit: _QuarantinedRequest) -> None:
        alike = [s for s in self._requests.values() if s.fingerprint == culprit.fingerprint]
        for request in [culprit] if culprit.by_chance else alike:
            self._release(request)
            self._faults = [fault for fault in self._faults if request.number not in fault.request_numbers]
        self._on_attributed(FaultAttribution("request"))
        self._on_culprit(Culprit(culprit.number, culprit.fingerprint, culprit.by_chance))

    def _separate(self) -> None:
        """Of the requests that failed together the last time too, the later half waits for the earlier."""
        alive = sorted(
            (w.sequence for w in self._failed_batch if not w.sequence.ended), key=lambda s: s.sort_key
        )
        again = list(
            dict.fromkeys(s.request_number for s in alive if s.request_number in self._last_combination)
        )
        self._last_combination = {sequence.request_number for sequence in alive}
        if len(again) > 1:
            first, waiting = set(again[: len(again) // 2]), set(again[len(again) // 2 :])
            self._separations.append(_Separation([s for s in alive if s.request_number in first], waiting))


def _follows_a_draw(entry: ScheduledSequence) -> bool:
    sequence = entry.sequence
    return sequence.unseeded and entry.position + entry.num_scheduled_tokens > sequence.sampling.prompt_length


def _diagnostic_copy(ended: Sequence) -> Sequence:
    """A grammar's last mask still applies, and no later one comes."""
    tokens = [*ended.tokens[:-1], 0] if ended.tokens[-1:] == [NOT_FINITE] else ended.tokens
    return replace(
        ended, tokens=tokens, priority=_BEFORE_ALL, constrained=False, diagnostic=True, ended=False
    )
