"""What the proposers that run a model share. Each has a model runner of its own, on the target's blocks.

A draft token is drawn by the sequence's own rules and with the noise of its position, as the target's token
will be. So where the two models' logits are close they pick the same token, at any temperature.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from bulkhead.ipc.messages import LAST_SAMPLED, TOKEN_VALUE, NewSequence, Step, StepOutput
from bulkhead.worker.distributed.communicator import RankCommunicator
from bulkhead.worker.model_runner import ModelRunner
from bulkhead.worker.speculation.proposer import DraftRequest, Proposer


class ModelProposer(Proposer):
    def __init__(
        self, runner: ModelRunner, communicator: RankCommunicator, vocab_size: int, max_length: int
    ) -> None:
        """Drafts reach no further than a sequence of `max_length`."""
        self.runner, self._vocab_size, self._max_length = runner, vocab_size, max_length
        self._device, self._board = communicator.device, communicator.board

    def update(self, step: Step) -> None:
        if step.new_sequences or step.new_blocks:
            self.runner.admit(list(map(self._admit, step.new_sequences)), step.new_blocks)

    def warm_up(self) -> None:
        row = self._device.settings.max_num_seqs
        self.propose([DraftRequest(row, [0, 0], 2)], 2, 0.0)

    def _admit(self, new: NewSequence) -> NewSequence:
        """The sequence as the drafter's runner is to see it. A padded vocabulary may be the smaller one."""
        rules = new.sampling
        biases: NDArray[Any] = np.frombuffer(rules.logit_bias, TOKEN_VALUE)
        stops = np.frombuffer(rules.stop_token_ids, "<i4")
        rules = structs.replace(
            rules,
            logit_bias=biases[biases["token"] < self._vocab_size].tobytes(),
            stop_token_ids=stops[stops < self._vocab_size].tobytes(),
            logprobs=None,
        )
        history = self._known(new.history) if rules.penalized else []
        return NewSequence(new.row, rules, history=history, sibling=new.sibling)

    def _known(self, tokens: list[int]) -> list[int]:
        return [token if token < self._vocab_size else 0 for token in tokens]

    def _room(self, request: DraftRequest) -> int:
        return min(request.max_drafts, self._max_length - len(request.tokens))

    def _run(self, step: Step, sources: list[int]) -> Callable[[], StepOutput]:
        """`sources` has the index in the pass before of the token that each sequence goes on from."""
        return self.runner.run(step)

    def _lower_chances(self, chances: dict[int, float], rows: list[int]) -> None:
        """A greedy draft token stands about as often as the drafter expects. A GPU would wait for this."""
        if (logits := self.runner.last_logits) is not None and self._device.name == "cpu":
            for row, chance in zip(rows, logits.softmax(1).amax(1).tolist(), strict=True):
                chances[row] *= chance if self.runner.sampler.is_greedy(row) else 1.0

    def _draft(self, step: Step, room: dict[int, int], min_chance: float) -> dict[int, list[int]]:
        """Run `step`, and feed its samples back until each row has filled its `room`."""
        passes: list[tuple[list[int], Callable[[], StepOutput]]] = []
        chances = dict.fromkeys(room, 1.0)
        sources: list[int] = []
        while step.rows:
            self._board.tick()
            result = self._run(step, sources)
            sampled = [index for index, samples in enumerate(step.num_samples) if samples]
            passes.append(([step.rows[index] for index in sampled], result))
            if min_chance:
                self._lower_chances(chances, passes[-1][0])
            sources = [
                index
                for index in sampled
                if len(passes) < room[step.rows[index]] and chances[step.rows[index]] >= min_chance
            ]
            positions = [step.positions[index] + step.num_scheduled_tokens[index] for index in sources]
            ones = [1] * len(sources)
            step = Step([step.rows[at] for at in sources], positions, ones, ones, [LAST_SAMPLED] * len(ones))

        self._device.synchronize()
        drafts: dict[int, list[int]] = {row: [] for row in room}
        for rows, result in passes:
            for row, token in zip(rows, result().tokens, strict=True):
                drafts[row].append(token)
        return drafts
