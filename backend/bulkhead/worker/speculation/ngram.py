"""Prompt lookup: drafts a sequence's next tokens from what followed its last n-gram the first time."""

from collections.abc import Sequence

from bulkhead.ipc.messages import Step
from bulkhead.settings import Speculation
from bulkhead.worker.speculation.proposer import DraftRequest, Proposer


class NgramProposer(Proposer):
    def __init__(self, settings: Speculation, waits_are_free: bool) -> None:
        """`waits_are_free` on a device that has done its work by the time that it is launched."""
        self._sizes = range(settings.prompt_lookup_max, settings.prompt_lookup_min - 1, -1)
        self._waits_are_free = waits_are_free
        self._texts: dict[int, str] = {}
        """By row, the tokens as characters, for `str.find`."""

    def update(self, step: Step) -> None:
        for new in step.new_sequences:
            self._texts.pop(new.row, None)

    def is_worth_waiting(self, row: int, tokens: Sequence[int], length: int) -> bool:
        return self._waits_are_free or self._find(row, tokens, length) < length

    def propose(
        self, requests: list[DraftRequest], catch_up_tokens: int, min_chance: float
    ) -> list[list[int]]:
        drafts = []
        for row, tokens, max_drafts in requests:
            start = self._find(row, tokens, len(tokens))
            drafts.append(list(tokens[start : start + max_drafts]))
        return drafts

    def _find(self, row: int, tokens: Sequence[int], length: int) -> int:
        """Where the longest match of the end of `tokens[:length]` ends. `length` if there is none."""
        text = self._texts.get(row, "")[:length]
        text = self._texts[row] = text + "".join(map(chr, tokens[len(text) : length]))
        for size in self._sizes:
            if (found := text.find(text[-size:], 0, length - 1)) >= 0:
                return found + size
        return length
