"""Draft tokens from a smaller model with the same token ids. It reads a sequence only when it is to draft."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from bulkhead.ipc.messages import NewSequence, Step
from bulkhead.worker.distributed.communicator import RankCommunicator
from bulkhead.worker.model_runner import ModelRunner
from bulkhead.worker.speculation.model_proposer import ModelProposer
from bulkhead.worker.speculation.proposer import DraftRequest


@dataclass(slots=True)
class _Cached:
    """What the draft model's cache holds of a row: so many of its tokens, and then these drafts."""

    count: int = 0
    drafts: list[int] = field(default_factory=list)

    def confirm(self, tokens: Sequence[int]) -> None:
        """Count the drafts that have stood. The last token is always read, for its logits."""
        for draft, token in zip(self.drafts, tokens[self.count :], strict=False):
            if draft != token:
                break
            self.count += 1
        self.count, self.drafts = min(self.count, len(tokens) - 1), []


class DraftModelProposer(ModelProposer):
    def __init__(
        self, runner: ModelRunner, communicator: RankCommunicator, vocab_size: int, max_length: int
    ) -> None:
        super().__init__(runner, communicator, vocab_size, max_length)
        self._cached: defaultdict[int, _Cached] = defaultdict(_Cached)

    def _admit(self, new: NewSequence) -> NewSequence:
        self._cached[new.row] = _Cached(new.drafter_position)
        return super()._admit(new)

    def num_cached(self, row: int) -> int:
        return self._cached[row].count

    def propose(
        self, requests: list[DraftRequest], catch_up_tokens: int, min_chance: float
    ) -> list[list[int]]:
        within_reach = [request for request in requests if self._room(request) > 0]
        for row, tokens, _ in within_reach:
            self._cached[row].confirm(tokens)
        within_reach.sort(key=lambda request: len(request.tokens) - self.num_cached(request.row))

        step, room = Step([], [], [], [], []), {}
        for request in within_reach:
            cached = self._cached[request.row]
            unread = request.tokens[cached.count : cached.count + catch_up_tokens - len(step.tokens)]
            if not unread:
                break
            step.rows.append(request.row)
            step.positions.append(cached.count)
            step.num_scheduled_tokens.append(len(unread))
            step.tokens += self._known(list(unread))
            cached.count += len(unread)
            step.num_samples.append(int(cached.count == len(request.tokens)))
            room[request.row] = self._room(request)

        drafts = self._draft(step, room, min_chance)
        for row, draft in drafts.items():
            self._cached[row].drafts = draft[:-1]
        return [drafts.get(request.row, []) for request in requests]
