"""Logprobs and pooled states. Logprobs are the model's own, before any processor or temperature."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bulkhead.board import Board
from bulkhead.messages import Pool, Ranked, Score
from bulkhead.models.decoder import Decoder
from bulkhead.worker.devices.base import Device

_FLOOR = -9999.0
"""Stands for minus infinity and NaN, which JSON lacks."""
_CHUNK_ROWS = 64
"""A prompt is scored this many positions at a time, so its length does not decide the memory."""


class Scorer:
    ByIndex = Callable[[], dict[int, Ranked]]

    def __init__(self, decoder: Decoder, device: Device, board: Board) -> None:
        self._decoder, self._device, self._board = decoder, device, board

    def _rank(self, logits: Tensor, targets: Tensor, top: int) -> Callable[[], list[Ranked]]:
        """Overwrites the logits."""
        chosen = logits.gather(1, targets.long().clamp(min=0)[:, None])
        best, best_ids = logits.topk(min(max(top, 1), logits.shape[1]))
        ranks = (logits > chosen).sum(1, dtype=torch.int32) + 1
        total = logits.sub_(best[:, :1]).exp_().sum(1, keepdim=True).log_() + best[:, :1]
        values = (torch.cat([chosen, best[:, :top]], 1) - total).nan_to_num_(_FLOOR).clamp_(_FLOOR, 0)
        parts = [self._device.download(part) for part in (values, ranks, best_ids[:, :top])]

        def read() -> list[Ranked]:
            rows = zip(*(part.tolist() for part in parts), strict=True)
            return [Ranked(numbers[0], rank, ids, numbers[1:]) for numbers, rank, ids in rows]

        return read

    def before_sampling(self, logits: Tensor, wanted: list[int | None]) -> Callable[[Tensor], ByIndex]:
        """Keep the rows for which logprobs are wanted. The result ranks the tokens that were then chosen."""
        tops = {index: top for index, top in enumerate(wanted) if top is not None}
        if not tops:
            return lambda tokens: dict
        at = self._device.upload(np.array(list(tops), np.int64))
        kept = logits.index_select(0, at)

        def rank(tokens: Tensor) -> Scorer.ByIndex:
            read = self._rank(kept, tokens.index_select(0, at), max(tops.values()))
            return lambda: {
                index: Ranked(row.logprob, row.rank, row.top_ids[:top], row.top_logprobs[:top])
                for (index, top), row in zip(tops.items(), read(), strict=True)
            }

        return rank

    def score(self, hidden: Tensor, score: Score) -> Callable[[], list[Ranked]]:
        targets = self._device.upload(np.array(score.targets, np.int64))
        states = hidden[score.first : score.first + len(targets)]
        chunks = []
        for some_states, some_targets in zip(
            states.split(_CHUNK_ROWS), targets.split(_CHUNK_ROWS), strict=True
        ):
            self._board.tick()
            chunks.append(self._rank(self._decoder.logits(some_states), some_targets, score.top))
        return lambda: [ranked for read in chunks for ranked in read()]

    def pool(self, hidden: Tensor, pool: Pool) -> Tensor:
        return self._device.download(hidden[pool.first : pool.first + pool.count].sum(0, dtype=torch.float32))
