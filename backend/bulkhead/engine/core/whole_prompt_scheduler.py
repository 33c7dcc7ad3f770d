"""Decides what each step of an encoder computes. A text's tokens see each other, so it is never chunked."""

from dataclasses import replace

from bulkhead.engine.core.fairness import ChunkTokens
from bulkhead.engine.core.scheduler import ScheduledSequence, Scheduler, SchedulerConfig


class WholePromptScheduler(Scheduler):
    """Texts go in their order, as many as fit the token budget. One that is longer has a step to itself."""

    whole_prompts = True

    def __init__(self, config: SchedulerConfig, max_model_len: int) -> None:
        super().__init__(replace(config, step_tokens=max(config.step_tokens, max_model_len)))
        self._budget = config.step_tokens

    def _fill_step(self, chunk: ChunkTokens | None) -> list[ScheduledSequence]:
        entries: list[ScheduledSequence] = []
        budget = self._budget
        # These did not fit in the last step, or were rolled back.
        started = iter([sequence for sequence in self.running if sequence.num_unscheduled])
        while budget > 0 and (sequence := next(started, None) or self._start_next()):
            if sequence.lost_entries:
                continue  # It goes with the step that lost it.
            if entries and len(sequence.tokens) > budget:
                break
            if entry := self._advance(sequence, len(sequence.tokens)):
                entries.append(entry)
                budget -= entry.num_scheduled_tokens
        return entries
