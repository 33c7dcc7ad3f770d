"""Draft tokens from the model's own head for multi-token prediction.

At position p the head reads the model's final state there and token p + 1, and predicts token p + 2. So its
runner sees each sequence without its first token. Further drafts take the head's own state for the model's.
"""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
from torch import Tensor

from bulkhead.ipc.messages import NewSequence, Step, StepOutput
from bulkhead.models.protocol import MtpModel
from bulkhead.worker.distributed.communicator import RankCommunicator
from bulkhead.worker.model_runner import ModelRunner
from bulkhead.worker.sampling.sampler import key_after_first_token
from bulkhead.worker.speculation.model_proposer import ModelProposer
from bulkhead.worker.speculation.proposer import DraftRequest

_MISSING = 0
"""The kept state that is always zeros."""


class MtpProposer(ModelProposer):
    reads_hidden_states = True

    def __init__(
        self, runner: ModelRunner, communicator: RankCommunicator, vocab_size: int, max_length: int
    ) -> None:
        super().__init__(runner, communicator, vocab_size, max_length)
        assert isinstance(runner.model, MtpModel)
        self._previous = runner.model.previous_hidden
        speculation = self._device.settings.speculative_config
        assert speculation
        self._tail = 1 + speculation.num_speculative_tokens
        rows = self._device.settings.max_num_seqs + 1
        self._kept = self._previous.new_zeros(1 + rows * self._tail, self._previous.shape[1])
        """The final states of each row's last tokens. The next step goes on from one of them."""
        self._kept_positions = [range(0)] * rows
        self._own_hidden = self._previous

    def warm_up(self) -> None:
        row, tokens = self._device.settings.max_num_seqs, self._device.upload(np.zeros(1, np.int32))
        for position in (0, 1):
            self.observe(Step([row], [position], [1], [1], [0]), tokens, self._kept[:1])
        super().warm_up()

    def _admit(self, new: NewSequence) -> NewSequence:
        self._kept_positions[new.row] = range(0)
        new = super()._admit(new)
        new.sampling.key = key_after_first_token(new.sampling.key)
        new.sampling.prompt_length -= 1
        if new.sibling is None:
            del new.history[:1]
        return new

    def _place(self, row: int, position: int) -> int:
        positions = self._kept_positions[row]
        return 1 + row * self._tail + position - positions.start if position in positions else _MISSING

    def _take(self, tensor: Tensor, indices: list[int]) -> Tensor:
        return tensor.index_select(0, self._device.upload(np.array(indices, np.int64)))

    def _put(self, tensor: Tensor, indices: list[int], rows: Tensor) -> None:
        tensor.index_copy_(0, self._device.upload(np.array(indices, np.int64)), rows)

    def observe(self, step: Step, tokens: Tensor, hidden: Tensor) -> None:
        """Store the head's keys and values for each of the step's tokens and the state before it."""
        stored = Step([], [], [], [], [])
        read: list[int] = []
        firsts: dict[int, int] = {}  # By index in the head's pass, the kept state that comes before it.
        tails: dict[int, int] = {}  # By place among the kept states, the index in the step.
        ends = accumulate(step.num_scheduled_tokens)
        for row, position, count, end in zip(
            step.rows, step.positions, step.num_scheduled_tokens, ends, strict=True
        ):
            # After a prefix hit or a swap that state is gone, and the cache stays as it was there.
            if before := self._place(row, position - 1):
                firsts[len(read)] = before
            if paired := count - (before == _MISSING):
                stored.rows.append(row)
                stored.positions.append(position + count - 1 - paired)
                stored.num_scheduled_tokens.append(paired)
                read += range(end - paired, end)
            self._kept_positions[row] = kept = range(position, position + count)[-self._tail :]
            tails.update((self._place(row, at), end - kept.stop + at) for at in kept)

        if read:
            self._previous[: len(read)] = self._take(hidden, [max(index - 1, 0) for index in read])
        if firsts:
            self._put(self._previous, list(firsts), self._take(self._kept, list(firsts.values())))
        self._put(self._kept, list(tails), self._take(hidden, list(tails.values())))
        if read:
            stored.num_samples, stored.tokens = [0] * len(stored.rows), [0] * len(read)
            self.runner.store(stored, self._take(tokens, read))

    def propose(
        self, requests: list[DraftRequest], catch_up_tokens: int, min_chance: float
    ) -> list[list[int]]:
        able = [request for request in requests if len(request.tokens) > 1 and self._room(request) > 0]
        if not able:
            return [[] for _ in requests]
        rows, positions = [each.row for each in able], [len(each.tokens) - 2 for each in able]
        # Without the state it still drafts: a step that was lost must do the same work again.
        self._previous[: len(able)] = self._take(self._kept, list(map(self._place, rows, positions)))
        step = Step(rows, positions, [1] * len(able), [1] * len(able), [each.tokens[-1] for each in able])
        drafts = self._draft(step, {each.row: self._room(each) for each in able}, min_chance)
        return [drafts.get(request.row, []) for request in requests]

    def _run(self, step: Step, sources: list[int]) -> Callable[[], StepOutput]:
        def keep(step: Step, tokens: Tensor, hidden: Tensor) -> None:
            self._own_hidden = hidden

        if sources:
            self._previous[: len(sources)] = self._take(self._own_hidden, sources)
        return self.runner.run(step, keep)
