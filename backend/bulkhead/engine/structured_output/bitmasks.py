"""Computes the next mask of each constrained sample, off the loop.

Grammars advance here alone, on committed tokens, so a recovery has nothing of theirs to undo.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from bulkhead.engine.executors import Executors, guarded
from bulkhead.engine.request import RequestState, SampleState
from bulkhead.engine.structured_output.grammar_memory import (
    GrammarMemory,
    out_of_grammar_memory,
    touched_bytes,
)
from bulkhead.errors import BulkheadError, Cancelled
from bulkhead.machine import return_free_memory

_TURN_S = 0.01
"""The CPU time that one request's masks may take before the others have their turn."""
_BATCH_S = 0.05
"""The same for all the masks that a step waits for."""
_YIELD_FACTOR = 20
"""Among slow requests, one gives way to later and cheaper ones for so many times its mask's cost."""
_QUICK, _SLOW = 0, 1


class MaskJob(NamedTuple):
    request: RequestState
    sample: SampleState
    token: int | None
    """The sample's latest token. None before its first."""

    @property
    def cost_s(self) -> float:
        assert self.sample.constraint
        return self.sample.constraint.cost_s


MaskResults = list[tuple[MaskJob, bytes | BulkheadError]]
_Backlog = dict[RequestState, deque[MaskJob]]


class BitmaskManager:
    """Quick masks come in one batch, for the next step. Slow ones take turns on a thread of their own."""

    def __init__(
        self, executors: Executors, arrived: Callable[[MaskResults], None], limit_memory: bool = False
    ) -> None:
        """`arrived` runs on the loop."""
        self._executors, self._arrived = executors, arrived
        self._limit_memory, self.memory = limit_memory, GrammarMemory()
        self._batches = 0
        self._slow: _Backlog = {}
        self._due: dict[RequestState, float] = {}
        self._slow_is_busy = False

    @property
    def coming(self) -> bool:
        """Whether masks are about to arrive, so that the next step had better wait for them."""
        return bool(self._batches)

    def compute(self, jobs: list[MaskJob]) -> None:
        batch: _Backlog = {}
        for job in jobs:
            batch.setdefault(job.request, deque()).append(job)
        costs = {request: sum(job.cost_s for job in own) for request, own in batch.items()}
        quick = {r: batch.pop(r) for r in sorted(costs, key=costs.__getitem__) if costs[r] <= _TURN_S}
        if quick:
            self._batches += 1
            self._start(_QUICK, quick)
        self._defer(batch)

    def charge(self, grown: dict[RequestState, int]) -> list[RequestState]:
        """For the memory that grammars have taken. Gives the requests that must end."""
        return self.memory.charge(grown) if self._limit_memory else []

    def _start(self, tier: int, backlog: _Backlog) -> None:
        grown: dict[RequestState, int] = {}
        returning = self.memory.should_return_memory()

        def work(tier: int) -> MaskResults:
            if returning:
                return_free_memory()
            return _take_turns(backlog, grown)

        def done(results: MaskResults | BulkheadError) -> None:
            if isinstance(results, BulkheadError):
                results = [(job, results) for jobs in backlog.values() for job in jobs]
                backlog.clear()
            if tier == _QUICK:
                self._batches -= 1
            else:
                self._slow_is_busy = False
            for request in self.charge(grown):
                results += [(MaskJob(request, s, None), out_of_grammar_memory()) for s in request.samples]
            self._defer(backlog)
            self._arrived(results)

        self._executors.submit("mask", tier, work, done)

    def _defer(self, backlog: _Backlog) -> None:
        for request, jobs in backlog.items():
            if jobs:
                self._slow.setdefault(request, deque()).extend(jobs)
                self._due.setdefault(request, time.monotonic() + _YIELD_FACTOR * jobs[0].cost_s)
        if self._due and not self._slow_is_busy:
            request = min(self._due, key=self._due.__getitem__)
            del self._due[request]
            self._slow_is_busy = True
            self._start(_SLOW, {request: self._slow.pop(request)})


def _take_turns(backlog: _Backlog, grown: dict[RequestState, int]) -> MaskResults:
    """What there is no time for stays in `backlog`. `grown` gets the memory that each request took."""
    results: MaskResults = []
    now = time.thread_time()
    end = now + _BATCH_S
    for request, jobs in backlog.items():
        turn_end, touched = min(now + _TURN_S, end), touched_bytes()
        while jobs and now < turn_end:
            job = jobs.popleft()
            results.append((job, _advance(job)))
            now = time.thread_time()
        grown[request] = touched_bytes() - touched
    return results


def _advance(job: MaskJob) -> bytes | BulkheadError:
    constraint = job.sample.constraint
    assert constraint
    return Cancelled() if job.request.ended else guarded(lambda: constraint.advance(job.token))
