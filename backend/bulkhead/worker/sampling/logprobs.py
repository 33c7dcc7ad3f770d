"""Logprobs. They are the model's own, before any processor or temperature."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bulkhead.ipc.messages import TOKEN_VALUE, ScoreRange, TokenLogprobs
from bulkhead.ipc.progress_board import ProgressBoard
from bulkhead.models.protocol import Model
from bulkhead.worker.devices.base import Device
from bulkhead.worker.sampling.logits_processors import chunks

_FLOOR = -9999.0
"""Stands for minus infinity and NaN, which JSON lacks."""
_CHUNK_ROWS = 64
"""A prompt is scored this many positions at a time, so its length does not decide the memory."""


def _joined(reads: list[Callable[[], list[TokenLogprobs]]]) -> list[TokenLogprobs]:
    return [ranked for read in reads for ranked in read()]


class Scorer:
    ByIndex = Callable[[], dict[int, TokenLogprobs]]

    def __init__(self, model: Model, device: Device, board: ProgressBoard) -> None:
        self._model, self._device, self._board = model, device, board

    def _rank(self, logits: Tensor, targets: Tensor, top: int) -> Callable[[], list[TokenLogprobs]]:
        """Overwrites the logits."""
        chosen = logits.gather(1, targets.long().clamp(min=0)[:, None])
        best, best_ids = logits.topk(min(max(top, 1), logits.shape[1]))
        ranks = (logits > chosen).sum(1, dtype=torch.int32) + 1
        total = logits.sub_(best[:, :1]).exp_().sum(1, keepdim=True).log_() + best[:, :1]
        values = (torch.cat([chosen, best[:, :top]], 1) - total).nan_to_num_(_FLOOR).clamp_(_FLOOR, 0)
        parts = [self._device.download(part) for part in (values, ranks, best_ids[:, :top])]

        def read() -> list[TokenLogprobs]:
            self._board.tick()
            numbers, places, ids = (part.numpy() for part in parts)
            packed = np.empty(ids.shape, TOKEN_VALUE)
            packed["token"], packed["value"] = ids, numbers[:, 1:]
            return list(
                map(TokenLogprobs, numbers[:, 0].tolist(), places.tolist(), map(np.ndarray.tobytes, packed))
            )

        return read

    def before_sampling(self, logits: Tensor, wanted: list[int | None]) -> Callable[[Tensor], ByIndex]:
        """Keep the rows for which logprobs are wanted. The result ranks the tokens that were then chosen."""
        tops = {index: top for index, top in enumerate(wanted) if top is not None}
        if not tops:
            return lambda tokens: dict
        at = self._device.upload(np.array(list(tops), np.int64))
        kept = [
            (at[part], logits.index_select(0, at[part]))
            for part in chunks(range(len(at)), logits, self._board)
        ]

        def rank(tokens: Tensor) -> Scorer.ByIndex:
            most, reads = max(tops.values()), []
            for some, their_logits in kept:
                self._board.tick()
                reads.append(self._rank(their_logits, tokens.index_select(0, some), most))
            return lambda: {
                index: TokenLogprobs(row.logprob, row.rank, row.top[: top * TOKEN_VALUE.itemsize])
                for (index, top), row in zip(tops.items(), _joined(reads), strict=True)
            }

        return rank

    def score(self, hidden: Tensor, score: ScoreRange) -> Callable[[], list[TokenLogprobs]]:
        targets = self._device.upload(np.array(score.targets, np.int64))
        states = hidden[score.first : score.first + len(targets)]
        reads = []
        for some_states, some_targets in zip(
            states.split(_CHUNK_ROWS), targets.split(_CHUNK_ROWS), strict=True
        ):
            self._board.tick()
            reads.append(self._rank(self._model.logits(some_states), some_targets, score.top))
        return lambda: _joined(reads)
