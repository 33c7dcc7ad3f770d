"""Finds the request that kills ranks, if there is one.

A sequence that was in a lost step is marked until it gets past that place. If a marked one is in a
lost step again, everything that was marked with it runs alone. Two faults alone convict it.
"""

from collections.abc import Iterable

from bulkhead.engine.scheduler import Entry, Scheduler
from bulkhead.supervisor.ladder import Suspicion

_STRIKES = 2


def accuse(lost: Iterable[Entry], scheduler: Scheduler) -> Suspicion:
    reach = {entry.sequence: entry.position + entry.length for entry in lost if not entry.sequence.ended}
    repeated = any(sequence.suspect_until for sequence in reach)
    convicted = None
    for sequence, end in reach.items():
        sequence.suspect_until = max(sequence.suspect_until, end)
        sequence.strikes += sequence.isolated
        if sequence.strikes >= _STRIKES:
            convicted = sequence.number
        elif repeated:
            scheduler.isolate(sequence)
    return Suspicion(frozenset(sequence.number for sequence in reach), repeated, convicted)


def review(entry: Entry, scheduler: Scheduler) -> None:
    """Clear a marked sequence whose committed entry has taken it far enough."""
    sequence = entry.sequence
    if sequence.computed >= sequence.suspect_until and not sequence.ended:
        sequence.suspect_until = sequence.strikes = 0
        if sequence.isolated:
            scheduler.acquit(sequence)
