"""The engine's step: schedule, send, commit, process outputs.

The core knows sequences and tokens, and nothing of requests or text. No token leaves it before its step is
committed, which is why a recovery can neither lose nor repeat one.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from bulkhead.engine.core.draft_planner import DraftPlanner
from bulkhead.engine.core.encoder_scheduler import ScheduledEncode
from bulkhead.engine.core.interfaces import OutputHandler, SequenceOutput
from bulkhead.engine.core.quarantine import Quarantine
from bulkhead.engine.core.scheduler import ScheduledSequence, Scheduler
from bulkhead.engine.core.sequence import Sequence
from bulkhead.engine.core.step_builder import build_step
from bulkhead.ipc.messages import StepOutput, Verified
from bulkhead.supervisor.supervisor import Supervisor

_SLOW_STEP_S = 0.15
"""No step is queued behind so slow a step. That would gain little, and double a new request's wait."""


class EngineCore:
    """For the engine loop only. `on_start` gets a request's number whenever one of its sequences starts."""

    def __init__(
        self,
        scheduler: Scheduler,
        supervisor: Supervisor,
        quarantine: Quarantine,
        drafts: DraftPlanner | None,
        outputs: OutputHandler,
        on_start: Callable[[int], None],
        num_stages: int,
    ) -> None:
        self._scheduler, self._supervisor, self._quarantine = scheduler, supervisor, quarantine
        self._drafts, self._outputs, self._on_start = drafts, outputs, on_start
        self._num_stages = num_stages
        self._loop = asyncio.get_running_loop()
        self._in_flight: deque[list[ScheduledSequence]] = deque()
        self._paused = self._step_is_due = self._last_step_is_slow = False
        self._encodes: deque[ScheduledEncode] = deque()
        """In flight: one slice of the vision tower's work."""
        self.num_steps = self.num_encoded_tiles = 0
        self.on_delivered: Callable[[list[ScheduledSequence]], None] | None = None
        """Gets each step once its tokens have gone out."""

    def step(self) -> None:
        """The first half of a step. It does not wait, so the ranks have the next step when one ends."""
        self._step_is_due = False
        self._quarantine.before_scheduling()
        self._send_steps()
        if self._send_encodes():
            self._send_steps()

    def _send_steps(self) -> None:
        while scheduled := self._schedule():
            self._send(scheduled)

    def _send_encodes(self) -> bool:
        """One slice at a time, so that steps get their turn between two."""
        encoder, supervisor = self._scheduler.encoder, self._supervisor
        if not encoder or self._paused or self._encodes:
            return False
        for encode in encoder.schedule(supervisor.step_timeout.encoder_slice_flops):
            self._note_start(encode.sequence)
            self._encodes.append(encode)
            supervisor.encode_tile(
                encode.command, encode.flops, self._quarantine.timeout_scale, self._finish_encode
            )
        return bool(self._encodes)

    def _finish_encode(self, stall_s: float) -> None:
        encode = self._encodes.popleft()
        self.num_encoded_tiles += encode.finishes
        self._quarantine.after_encode(encode, stall_s)
        if not self._encodes:
            self.step()

    def _note_start(self, sequence: Sequence) -> None:
        if not sequence.known_to_ranks and not sequence.diagnostic:
            self._on_start(sequence.request_number)

    def _finish_step(self, result: StepOutput, stall_s: float) -> None:
        """The second half, once every rank has replied and the replies agree."""
        scheduled = self._in_flight.popleft()
        self._outputs.process(self._commit(scheduled, result))
        self._quarantine.after_step(scheduled, stall_s)
        # The ranks get their next step before the listeners get their turn.
        self.step()
        self._outputs.deliver()
        if self.on_delivered:
            self.on_delivered(scheduled)

    def step_soon(self) -> None:
        """As `step`, but requests that arrive together start in one step."""
        if not self._step_is_due:
            self._step_is_due = True
            self._loop.call_soon(self.step)

    def pause(self) -> tuple[list[list[ScheduledSequence]], list[ScheduledEncode]]:
        """The ranks are gone. Send nothing until `resume`, and give the work that was lost."""
        self.stop()
        lost = list(self._in_flight), list(self._encodes)
        self._encodes.clear()
        self._in_flight.clear()
        return lost

    def resume(self) -> None:
        self._paused = False
        self.step()

    def stop(self) -> None:
        """Send nothing more. Steps in flight may still be committed."""
        self._paused = True

    def _schedule(self) -> list[ScheduledSequence]:
        in_flight, masks_coming = bool(self._in_flight), self._outputs.masks_coming
        if self._paused or len(self._in_flight) > self._num_stages:
            return []
        # The steps of a pipeline hold different streams, so waiting for one step would starve the others.
        may_wait = self._num_stages == 1
        if may_wait and self._last_step_is_slow and (in_flight or masks_coming):
            return []
        if self._drafts:
            self._drafts.plan(self._scheduler.running)
        return self._scheduler.schedule(in_flight, masks_coming, self._supervisor.step_timeout.chunk_tokens)

    def _send(self, scheduled: list[ScheduledSequence]) -> None:
        supervisor, timeout_scale = self._supervisor, self._quarantine.timeout_scale
        for entry in scheduled:
            self._note_start(entry.sequence)
        for load in self._scheduler.slots.take_loads():
            supervisor.load_adapter(load, timeout_scale)
        step = build_step(scheduled, self._scheduler.encoder, speculating=bool(self._drafts))
        if self._drafts:
            step.drafting = self._drafts.limits(scheduled, supervisor.step_timeout.chunk_tokens(0))
        self._in_flight.append(scheduled)
        self._last_step_is_slow = supervisor.step_timeout.predict_s(step) > _SLOW_STEP_S
        supervisor.send_step(step, timeout_scale, self._finish_step)

    def _commit(self, scheduled: list[ScheduledSequence], result: StepOutput) -> list[SequenceOutput]:
        """Advance the sequences that still hold the place that they had when the step was sent."""
        self.num_steps += 1
        if self._drafts:
            self._drafts.record(scheduled, result)
        outputs = []
        scores, pools, verdicts, end = iter(result.scores), iter(result.pools), iter(result.verified), 0
        for entry in scheduled:
            sequence, start, end = entry.sequence, end, end + entry.num_samples
            output = SequenceOutput(sequence, result.tokens[start:end])
            if entry.draft_tokens:
                verified = next(verdicts)
                end = start + 1 + verified.num_drafts
                del output.tokens[1 + verified.num_accepted :]
                self._note_verified(entry, verified)
            if entry.output_positions and sequence.num_prompt_logprobs is None:
                output.pooled = next(pools)
            elif entry.output_positions:
                output.prompt_logprobs = next(scores)
            if not entry.current:
                continue
            sequence.pooled_total = output.pooled or sequence.pooled_total
            if sequence.diagnostic:
                self._quarantine.commit(entry, output.tokens)
                continue
            self._scheduler.commit(entry, output.tokens)
            if start in result.logprobs:
                output.logprobs = [result.logprobs[start + at] for at in range(len(output.tokens))]
            outputs.append(output)
        return outputs

    def _note_verified(self, entry: ScheduledSequence, verified: Verified) -> None:
        """The sequence's next step now has its true position, also if a fault comes to lose it."""
        sequence, rejected = entry.sequence, len(entry.draft_tokens) - verified.num_accepted
        if entry.current:
            sequence.blocks.note_drafter(verified.drafter_position)
        for step in self._in_flight if rejected else ():
            for index, later in enumerate(step):
                if later.sequence is sequence and later.version == entry.version:
                    step[index] = later._replace(position=later.position - rejected)
