"""What speculation asks of a source of draft tokens.

A draft token is accepted only if it equals the token that the model samples there, so a proposer changes
nothing but the speed. All ranks must come to the same drafts: no clock or other local fact may decide one.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from bulkhead.ipc.messages import Step


class DraftRequest(NamedTuple):
    row: int
    tokens: Sequence[int]
    """The whole sequence, to be read only. The model has computed all but the last."""
    max_drafts: int
    """At least 1. The row's blocks reach to the position of the last of them."""


class Proposer(ABC):
    """Each step calls `update`, then `propose` if it wants drafts, and then `observe`."""

    reads_hidden_states = False
    """Only then is `observe` called, for which the model must finish every token of a prompt."""

    @abstractmethod
    def update(self, step: Step) -> None:
        """Take in the step's `new_sequences` and `new_blocks`. Its other fields are not yet resolved."""

    def is_worth_waiting(self, row: int, tokens: Sequence[int], length: int) -> bool:
        """Whether drafts are likely once the token after the first `length` is known. A GPU then idles."""
        return True

    @abstractmethod
    def propose(
        self, requests: list[DraftRequest], catch_up_tokens: int, min_chance: float
    ) -> list[list[int]]:
        """For each request, the tokens that are likely to follow. There may be fewer than asked, or none.

        The two limits are those of `Drafting`. A draft ends before its first negative token.
        """

    def num_cached(self, row: int) -> int:
        """How many of the row's first tokens it will not have to catch up on. No draft token counts."""
        return 0

    def observe(self, step: Step, tokens: Tensor, hidden: Tensor) -> None:  # noqa: B027
        """After the model's pass over `step`, as it ran: with true positions, and with its drafts.

        `tokens` and the final `hidden` states are on the device, and the next pass overwrites them. It is not
        yet known which drafts stand, and this must not wait to find out.
        """
