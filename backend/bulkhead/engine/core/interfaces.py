"""What the engine core gives out, and what it needs of the parts around it."""

from typing import Protocol

from msgspec import Struct

from bulkhead.engine.core.sequence import Sequence
from bulkhead.ipc.messages import TokenLogprobs


class SequenceOutput(Struct):
    """What a committed step yields for one sequence."""

    sequence: Sequence
    tokens: list[int]
    """Empty within a prompt, and more than one if draft tokens were accepted."""
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    pooled: bytes = b""
    """A pooled text's vector, or its running total while it has positions left to pool."""


class OutputHandler(Protocol):
    @property
    def masks_coming(self) -> bool:
        """Whether grammar masks are about to arrive, so that the next step had better wait for them."""

    def process(self, outputs: list[SequenceOutput]) -> None:
        """Before the next step is scheduled. Sequences that have finished leave the scheduler here."""

    def deliver(self) -> None:
        """After the next step is sent."""
