"""A step that a fault lost is repeated just as it was: a smaller or a different one might pass."""

from collections.abc import Callable, Iterable
from operator import attrgetter

from bulkhead.engine.core.sequence import LostEntry, Sequence

_lost_entries = attrgetter("lost_entries")


def next_repeat(running: list[Sequence]) -> dict[Sequence, LostEntry]:
    """The entries of the earliest lost step that sequences have come back to."""
    quarantined = filter(_lost_entries, running)
    due = {s: s.lost_entries[s.next_position] for s in quarantined if s.next_position in s.lost_entries}
    if not due:
        return due
    first = min(lost.step for lost in due.values())
    return {sequence: lost for sequence, lost in due.items() if lost.step == first}


def stop_at_lost_entry(sequence: Sequence, end: int) -> int:
    """Where to end a chunk, so that it does not run into a lost step's positions."""
    return min([end, *(position for position in sequence.lost_entries if position > sequence.next_position)])


def close_gap(sequence: Sequence, position: int, computed: int) -> None:
    """The lost entry at `position` has come to `computed`. The next had counted on all its drafts."""
    entries = sequence.lost_entries
    if (lost := entries.get(position)) and (behind := entries.pop(position + lost.length, None)):
        entries[computed] = behind


class Gatherer:
    """Brings a lost step's sequences back to it, after a cancellation, a preemption or a replay."""

    def __init__(
        self,
        running: list[Sequence],
        waiting: Iterable[Sequence],
        try_start: Callable[[Sequence], bool],
        preempt: Callable[[Sequence], None],
    ) -> None:
        """It reads the scheduler's own `running` and `waiting`."""
        self._running, self._waiting, self._try_start, self._preempt = running, waiting, try_start, preempt
        self._tried: set[tuple[int, int, int]] = set()
        """(lost step, request, sample). Each gets one try, as a lost step may no longer fit in the cache."""

    def gather(self, due: dict[Sequence, LostEntry]) -> bool:
        """False while another sequence of their step is still on its way."""
        step = next(iter(due.values())).step
        if any(_is_behind(sequence, step) for sequence in self._running):
            return False
        # One at a time, so that each finds the blocks that it shares with those before it.
        for sequence in [s for s in self._waiting if _was_in(s, step)]:
            if self._readmit(sequence, step) and _is_behind(sequence, step):
                return False
        return True

    def reset(self) -> None:
        self._tried.clear()

    def _readmit(self, sequence: Sequence, step: int) -> bool:
        """Out of turn. Sequences that were not in the lost step give up what they have taken of its room."""
        if (key := (step, sequence.request_number, sequence.index)) in self._tried:
            return False
        self._tried.add(key)
        others = [other for other in self._running if not _was_in(other, step)]
        while not self._try_start(sequence):
            if not others:
                return False
            self._preempt(others.pop())
        return True


def _was_in(sequence: Sequence, step: int) -> bool:
    return any(lost.step == step for lost in sequence.lost_entries.values())


def _is_behind(sequence: Sequence, step: int) -> bool:
    """Whether a running sequence is on its way back to this lost step."""
    entries, position = sequence.lost_entries, sequence.next_position
    return position not in entries and any(at > position for at in entries if entries[at].step == step)
