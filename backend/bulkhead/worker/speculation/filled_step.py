"""Puts draft tokens into the room that a step has for them, and closes up what they leave empty."""

from itertools import accumulate

from bulkhead.ipc.messages import Step


def fill_in(step: Step, drafts: dict[int, list[int]]) -> None:
    """`drafts` are by the index of their sequence, for each that has room."""
    kept: list[int] = []
    for index, first in enumerate(list(accumulate(step.num_scheduled_tokens[:-1], initial=0))):
        if (mine := drafts.get(index)) is not None:
            step.tokens[first + 1 : first + 1 + len(mine)] = mine
            step.num_scheduled_tokens[index] = step.num_samples[index] = 1 + len(mine)
        kept += range(first, first + step.num_scheduled_tokens[index])
    if len(kept) == len(step.tokens):
        return
    moved = {before: after for after, before in enumerate(kept)}
    step.tokens = [step.tokens[index] for index in kept]
    step.state_targets = {moved[at]: slot for at, slot in step.state_targets.items() if at in moved}
    for ranges in (step.scores, step.pools, step.image_spans):
        for each in ranges:
            each.first = moved[each.first]
