"""Computes the next mask of each constrained sample, off the loop.

Grammars advance here alone, on committed tokens, so a recovery has nothing of theirs to undo.
"""

from collections.abc import Callable
from typing import NamedTuple

from bulkhead.engine.lanes import Lanes, guarded
from bulkhead.engine.request import Request, Sample
from bulkhead.errors import BulkheadError


class MaskJob(NamedTuple):
    request: Request
    sample: Sample
    token: int | None
    """The sample's latest token. None before its first."""


MaskResults = list[tuple[MaskJob, bytes | BulkheadError]]


class Masks:
    def __init__(self, lanes: Lanes, arrived: Callable[[MaskResults], None]) -> None:
        """`arrived` runs on the loop."""
        self._lanes, self._arrived = lanes, arrived
        self._batches = 0

    @property
    def coming(self) -> bool:
        """Whether masks are about to arrive, so that the next step had better wait for them."""
        return bool(self._batches)

    def compute(self, jobs: list[MaskJob]) -> None:
        def advance(job: MaskJob) -> bytes | BulkheadError:
            constraint = job.sample.constraint
            assert constraint
            return guarded(lambda: constraint.advance(job.token))

        def arrived(masks: list[bytes | BulkheadError] | BulkheadError) -> None:
            assert isinstance(masks, list)
            self._batches -= 1
            self._arrived(list(zip(jobs, masks, strict=True)))

        if jobs:
            self._batches += 1
            self._lanes.run("mask", lambda: list(map(advance, jobs)), arrived)
