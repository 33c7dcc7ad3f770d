"""Decides how much room for draft tokens each sequence gets: that which promises the most tokens a second.

It goes by how often drafts have been accepted, and by the times that the ranks report. It has no clock.
"""

from typing import NamedTuple

from bulkhead.engine.core.measured_costs import MeasuredCosts
from bulkhead.engine.core.scheduler import ScheduledSequence
from bulkhead.engine.core.sequence import Acceptance, Sequence
from bulkhead.ipc.messages import Drafting, StepOutput
from bulkhead.settings import Speculation

_HOPED_ACCEPTANCE, _HOPE_WEIGHT = 0.7, 2
_MEMORY_PER_STEP = 0.99
"""What is known of all sequences fades toward that hope, so that a drafter which did badly is tried again."""
_OTHERS_WEIGHT, _MEMORY_PER_TOKEN = 12, 0.97
"""A sequence's own record fades toward that of all."""
_MIN_CATCH_UP_TOKENS = 16
"""Fewer cost little more than a draft does."""
_CATCH_UP_CHUNKS = 8
"""A draft model is several times faster than the model, so it takes so many of a prompt's chunks at once."""
_EXPECTED_TOKENS = 128
"""An answer is taken to go on for at least so long, if its limit allows."""
_STEPS_PER_PLAN = 2
_MIN_BATCH_GAIN = 0.12
"""A batch loses a smaller gain again, when the sequences that ran ahead leave the rest in smaller steps."""


class _Candidate(NamedTuple):
    """One more draft token for a sequence."""

    chance: float
    """That it is accepted, and those before it too."""
    length: int
    sequence: Sequence


class DraftPlanner:
    def __init__(self, settings: Speculation, step_tokens: int, stages: int) -> None:
        self._settings, self._step_tokens, self._stages = settings, step_tokens, stages
        self._catches_up = settings.method == "draft_model"
        self._model_costs, self._draft_costs = MeasuredCosts(), MeasuredCosts()
        """Of a step by its tokens, and of a drafter's pass by the number of sequences."""
        self._catch_up_costs = MeasuredCosts()
        """Of one token."""
        self._acceptance = Acceptance()
        self._starts, self._goes_on = Acceptance(), Acceptance()
        """How often the ranks put a first draft into their room, and how often one more."""
        self._min_chance = 0.0
        self._now = self._next_plan = self._planned_batch = 0
        self.num_drafted = self.num_accepted = 0
        """Tokens in all, for the metrics."""

    def plan(self, running: list[Sequence]) -> None:
        """Set each sequence's `max_drafts`."""
        # Planning takes time by the sequence, so a large batch keeps its plan for longer, come who may.
        if self._now < self._next_plan - _STEPS_PER_PLAN:
            return
        decoding = [s for s in running if s.next_position >= s.sampling.prompt_length]
        if len(decoding) == self._planned_batch and self._now < self._next_plan:
            return
        self._planned_batch, self._next_plan = len(decoding), self._now + _STEPS_PER_PLAN + len(decoding) // 8
        eligible = [s for s in decoding if not s.constrained and not s.diagnostic]
        for sequence in eligible:
            sequence.max_drafts = 0 if self._settings.adaptive else self._settings.num_speculative_tokens
        if eligible and self._settings.adaptive:
            for _, length, sequence in self._best(self._candidates(eligible), len(decoding)):
                sequence.max_drafts = length

    def _candidates(self, sequences: list[Sequence]) -> list[_Candidate]:
        """The likeliest first."""
        usual, candidates = self._acceptance.rate(_HOPED_ACCEPTANCE, _HOPE_WEIGHT), []
        for sequence in sequences:
            sequence.acceptance.fade(_MEMORY_PER_TOKEN, len(sequence.tokens))
            rate = sequence.acceptance.rate(usual, _OTHERS_WEIGHT)
            lengths = range(1, self._settings.num_speculative_tokens + 1)
            candidates += [_Candidate(rate**length, length, sequence) for length in lengths]
        return sorted(candidates, key=lambda candidate: -candidate.chance)

    def _best(self, candidates: list[_Candidate], batch: int) -> list[_Candidate]:
        """As many of the first as give the most tokens a second. It also sets `_min_chance` to suit them."""
        model_s, draft_s = self._model_costs.curve(self._now), self._draft_costs.curve(self._now)
        # Each of a pipeline's steps takes a share of the sequences.
        shares = min(batch, self._stages)
        catch_up_s, plain_s = self._catch_up_costs.curve(self._now)(1), model_s(-(-batch // shares))
        if not plain_s:
            self._next_plan = self._now + 1
            return []
        starts, goes_on = self._starts.rate(1, 1), self._goes_on.rate(1, 1)
        tokens, seconds, passes = float(batch), plain_s, 0.0
        # The step's time if all its room so far were used, and if only that for first drafts were.
        full_s = firsts_s = plain_s
        best_count = num_drafting = longest = 0
        best_speed = tokens / seconds * (1 + _MIN_BATCH_GAIN * (1 - 1 / batch))
        del candidates[shares * self._step_tokens - batch :]
        for count, (chance, length, sequence) in enumerate(candidates, 1):
            # Room costs time only as often as the ranks fill it.
            offered = starts * goes_on ** (length - 1)
            added_s = max(0.0, model_s(-(-(batch + count) // shares)) - full_s)
            full_s += added_s
            tokens += starts * chance
            seconds += offered * added_s
            if length == 1:
                num_drafting += 1
                seconds += catch_up_s * self._catch_up_per_step(sequence)
                firsts_s = full_s
            # One pass of a drafter serves all sequences.
            if length > longest:
                longest, passes = length, passes + min(1, offered * num_drafting)
            pass_s = draft_s(num_drafting)
            if (speed := tokens / (seconds + passes * pass_s)) > best_speed:
                best_count, best_speed = count, speed
                further_s = pass_s / num_drafting + (full_s - firsts_s) / max(1, count - num_drafting)
                self._min_chance = speed * further_s / _HOPED_ACCEPTANCE
        return candidates[:best_count]

    def _catch_up_per_step(self, sequence: Sequence) -> float:
        """The tokens that a draft model has missed, spread over the steps that would gain by it."""
        length = len(sequence.tokens)
        if (missed := length - sequence.blocks.drafter_position) < _MIN_CATCH_UP_TOKENS:
            return 0.0
        expected = max(_EXPECTED_TOKENS, length - sequence.sampling.prompt_length)
        return 2 * missed / max(1, min(expected, sequence.max_length - length))

    def limits(self, entries: list[ScheduledSequence], chunk_tokens: int) -> Drafting | None:
        """For a step's `drafting`."""
        if not (drafting := [entry for entry in entries if entry.draft_tokens]):
            return None
        catch_up_tokens = 0
        if self._catches_up:
            missed = sum(max(1, e.position + 1 - e.sequence.blocks.drafter_position) for e in drafting)
            catch_up_tokens = min(missed, _CATCH_UP_CHUNKS * chunk_tokens, self._step_tokens)
        repeats = any(entry.sequence.lost_entries for entry in drafting)
        return Drafting(catch_up_tokens, 0.0 if repeats else self._min_chance, repeats)

    def record(self, entries: list[ScheduledSequence], result: StepOutput) -> None:
        """Before the step is committed."""
        self._now += 1
        for counts in (self._acceptance, self._starts, self._goes_on):
            counts.fade(_MEMORY_PER_STEP, self._now)
        drafting = [entry for entry in entries if entry.draft_tokens]
        room = drafted = caught_up = 0
        for entry, verified in zip(drafting, result.verified, strict=True):
            room += len(entry.draft_tokens)
            drafted += verified.num_drafts
            self._starts.add(1, min(1, verified.num_drafts))
            if verified.num_drafts:
                self._goes_on.add(len(entry.draft_tokens) - 1, verified.num_drafts - 1)
            if entry.current:
                caught_up += verified.drafter_position - entry.sequence.blocks.drafter_position
            if entry.current and verified.num_drafts and not entry.sequence.diagnostic:
                self.num_drafted += verified.num_drafts
                self.num_accepted += verified.num_accepted
                # A draft that ends early counts as rejected there: the rest of its room gained nothing.
                for acceptance in (self._acceptance, entry.sequence.acceptance):
                    acceptance.add(len(entry.draft_tokens), verified.num_accepted)
        tokens = sum(entry.num_scheduled_tokens for entry in entries) - room + drafted
        self._model_costs.record(tokens, result.model_s, self._now)
        if not drafting:
            return
        longest = max(1, *(verified.num_drafts for verified in result.verified))
        if caught_up >= _MIN_CATCH_UP_TOKENS + room:
            later_passes_s = (longest - 1) * self._draft_costs.curve(self._now)(len(drafting))
            self._catch_up_costs.record(1, max(0.0, result.draft_s - later_passes_s) / caught_up, self._now)
        else:
            self._draft_costs.record(len(drafting), result.draft_s / longest, self._now)
