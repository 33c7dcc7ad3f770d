"""Runs steps that have room for draft tokens: resolves them, fills in the drafts, and verifies those.

The stub sends a step before it knows how many of the last one's drafts stand. Every rank that samples finds
that out for itself, and so turns the step into a plain one for the model runner.
"""

import time
import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, chain, takewhile
from typing import NamedTuple

from torch import Tensor

from bulkhead.ipc.messages import DRAFT, LAST_SAMPLED, NewSequence, Step, StepOutput, Verified
from bulkhead.worker.speculation.filled_step import fill_in
from bulkhead.worker.speculation.proposer import DraftRequest, Proposer

RunStep = Callable[[Step, Callable[[Step, Tensor, Tensor], None] | None], Callable[[], StepOutput]]


@dataclass(slots=True)
class _Row:
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    """As far as this rank knows them. Drafts may follow, until a result or the stub says what stands."""
    next_position: int = 0
    state_slot: int = 0
    """Where `LAST_SAMPLED` goes on from. After drafts, these two hold once their step has been read."""
    has_drafts: bool = False
    """In its last step."""


class _Part(NamedTuple):
    """One sequence's part in a step that samples for it."""

    row: _Row
    end: int
    """The position of its first draft, or of the token to be sampled."""
    drafts: list[int]
    state_slots: list[int]
    """By the number of drafts that stand."""
    drafter_position: int | None
    """None if it had no room for drafts."""


@dataclass(slots=True)
class _Launched:
    parts: list[_Part]
    result: Callable[[], StepOutput]
    started: float
    draft_s: float
    output: StepOutput | None = None


class Speculator:
    def __init__(
        self,
        proposer: Proposer,
        run: RunStep,
        synchronize: Callable[[], None],
        tick: Callable[[], None],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`run` is the model runner's. Its results must have their tokens on every rank that samples."""
        self._proposer, self._run, self._clock = proposer, run, clock
        self._synchronize, self._tick = synchronize, tick
        self._observe = proposer.observe if proposer.reads_hidden_states else None
        self._rows: defaultdict[int, _Row] = defaultdict(_Row)
        self._unread: deque[_Launched] = deque()
        self._last_read = 0.0

    def run(self, step: Step) -> Callable[[], StepOutput]:
        """As `ModelRunner.run`. It changes `step` into the one that runs."""
        for new in step.new_sequences:
            self._admit(new)
        self._proposer.update(step)
        rows = [self._rows[number] for number in step.rows]
        firsts = list(accumulate(step.num_scheduled_tokens, initial=0))
        with_room = [index for index, samples in enumerate(step.num_samples) if samples > 1]
        drafting = [index for index in with_room if self._wants_drafts(step, index, firsts[index])]
        self._resolve(step, rows, firsts, drafting)

        started = self._clock()
        drafts: dict[int, list[int]] = {index: [] for index in with_room}
        drafts |= self._draft(step, drafting, firsts)
        drafted = self._clock()
        if drafts:
            fill_in(step, drafts)
        parts = self._parts(step, rows, drafts)
        launched = _Launched(parts, self._run(step, self._observe), drafted, drafted - started)
        self._unread.append(launched)
        return lambda: self._read(launched)

    def _admit(self, new: NewSequence) -> None:
        row = _Row()
        if new.sibling is not None:
            row.tokens = self._rows[new.sibling].tokens[: new.sampling.prompt_length]
        row.tokens.extend(new.history)
        self._rows[new.row] = row

    def _wants_drafts(self, step: Step, index: int, first: int) -> bool:
        row = self._rows[number := step.rows[index]]
        if step.tokens[first] != LAST_SAMPLED or row.has_drafts:
            return True
        # Only the newest token is unknown, since the stub has seen the result before it.
        return self._proposer.is_worth_waiting(number, row.tokens, row.next_position)

    def _wait_for_results(self) -> None:
        if self._unread:
            self._synchronize()
            self._tick()  # The command loop answers what is done.
        while self._unread:
            self._read(self._unread[0])

    def _resolve(self, step: Step, rows: list[_Row], firsts: list[int], drafting: list[int]) -> None:
        """Give each sequence its true position and state, and bring its tokens up to date."""
        needed = {*drafting, *(index for index, row in enumerate(rows) if row.has_drafts)}
        if any(step.tokens[firsts[index]] == LAST_SAMPLED for index in needed):
            self._wait_for_results()
        for index, (row, first, samples) in enumerate(zip(rows, firsts, step.num_samples, strict=False)):
            if step.tokens[first] == LAST_SAMPLED:
                step.positions[index] = row.next_position
                if step.state_sources:
                    step.state_sources[index] = row.state_slot
                if index in needed:
                    step.tokens[first] = row.tokens[row.next_position]
            elif samples == step.num_scheduled_tokens[index]:
                row.tokens[step.positions[index] :] = array("i", step.tokens[first : first + 1])

    def _draft(self, step: Step, indices: list[int], firsts: list[int]) -> dict[int, list[int]]:
        if not indices:
            return {}
        proposer, limits = self._proposer, step.drafting
        assert limits
        requests = [
            DraftRequest(step.rows[index], self._rows[step.rows[index]].tokens, step.num_samples[index] - 1)
            for index in indices
        ]
        proposals: dict[int, list[int]] = {}
        while requests:
            cached = [proposer.num_cached(request.row) for request in requests]
            drafts = proposer.propose(requests, limits.catch_up_tokens, limits.min_chance)
            proposals.update(zip((request.row for request in requests), drafts, strict=True))
            self._tick()
            if not limits.repeats or cached == [proposer.num_cached(request.row) for request in requests]:
                break
            requests = [request for request in requests if not proposals[request.row]]

        filled = {}
        for index in indices:
            room = step.tokens[firsts[index] + 1 : firsts[index + 1]]
            proposal = proposals[step.rows[index]][: len(room)] if room[0] == DRAFT else room
            filled[index] = list(takewhile(lambda token: token >= 0, proposal))
        return filled

    def _parts(self, step: Step, rows: list[_Row], drafts: dict[int, list[int]]) -> list[_Part]:
        parts, after = [], 0
        for index, (row, count, samples) in enumerate(
            zip(rows, step.num_scheduled_tokens, step.num_samples, strict=True)
        ):
            after += count
            if not samples:
                continue
            mine, drafter_position = drafts.get(index, []), None
            end = step.positions[index] + count - len(mine)
            if index in drafts:
                drafter_position = min(self._proposer.num_cached(step.rows[index]), end)
            if mine:
                # A stage that does not sample learns from the next position how many stand.
                row.tokens[end:] = array("i", mine)
            slots = [step.state_targets.get(at, 0) for at in range(after - samples, after)]
            row.next_position, row.state_slot, row.has_drafts = end, slots[0], bool(mine)
            parts.append(_Part(row, end, mine, slots, drafter_position))
        return parts

    def _read(self, launched: _Launched) -> StepOutput:
        """In the order of the steps, and once the device has done this one."""
        if launched.output:
            return launched.output
        self._unread.popleft()
        output = launched.output = launched.result()
        now = self._clock()
        output.draft_s, output.model_s = launched.draft_s, now - max(launched.started, self._last_read)
        self._last_read = now
        # Ranks with unlike drafts would have written nonsense to the cache.
        drafts = array("i", chain.from_iterable(part.drafts for part in launched.parts))
        output.digest = zlib.crc32(drafts, output.digest)
        if output.tokens:
            self._verify(launched.parts, output)
        return output

    @staticmethod
    def _verify(parts: list[_Part], output: StepOutput) -> None:
        first = 0
        for row, end, drafts, state_slots, drafter_position in parts:
            # The token after a rejected draft was drawn from the wrong context.
            accepted = 0
            while accepted < len(drafts) and drafts[accepted] == output.tokens[first + accepted]:
                accepted += 1
            # After `NOT_FINITE` the sequence is ending, but a step may already be on its way.
            row.tokens[end:] = array("i", [*drafts[:accepted], max(0, output.tokens[first + accepted])])
            if drafts:
                row.next_position, row.state_slot = end + accepted, state_slots[accepted]
            if drafter_position is not None:
                output.verified.append(Verified(len(drafts), accepted, drafter_position))
            first += len(drafts) + 1
