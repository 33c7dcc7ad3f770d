"""Runs steps, the same way on every device. Nothing here waits for the device.

A sequence keeps one row of the block tables and of the sampler's state for as long as it runs, so a
step brings only what has changed. The forward pass reads buffers that never move, so it can be recorded.
"""

import zlib
from array import array
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from bulkhead.messages import LAST_SAMPLED, Step, Stepped, scratch_step
from bulkhead.models.decoder import Decoder
from bulkhead.worker.collectives.peers import Collectives
from bulkhead.worker.logprobs import Scorer
from bulkhead.worker.sampler import Sampler
from bulkhead_kernels.interface import Replay
from bulkhead_kernels.operands import Batch

_NO_ADAPTER = -1
_SCORED_ROWS = 128


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        collectives: Collectives,
        max_tokens: int,
        max_model_len: int,
        vocab_size: int,
        vocabulary: int,
    ) -> None:
        self.decoder, self.max_model_len = decoder, max_model_len
        self._collectives, self._max_tokens = collectives, max_tokens
        self._device, self._kernels = collectives.device, collectives.kernels
        self._settings = settings = self._device.settings
        self._scratch = settings.max_num_seqs
        past_reporter = self._device.place.rank - settings.reporting_rank
        self._samples, self._reports = past_reporter >= 0, past_reporter == 0
        rows = self._scratch + 1

        zeros = partial(torch.zeros, dtype=torch.int32, device=self._device.torch_device)
        # Each of the four starts on a multiple of 64 bytes, or CUDA kernels would compile again.
        self._inputs = zeros(4, -(-max_tokens // 16) * 16)
        self._tokens, self._positions, self._rows, self._slots = self._inputs
        self._starts = zeros(rows + 1)
        self._tables = zeros(rows, -(-max_model_len // settings.block_size))
        self._last_sampled = zeros(rows)
        self._row_slots = [_NO_ADAPTER] * rows

        self.sampler = Sampler(self._device, self._kernels, rows, max_model_len, vocab_size, vocabulary)
        self._scorer = Scorer(decoder, self._device, collectives.board)
        self._recordings: dict[tuple[int, bool], tuple[Replay, Tensor]] = {}
        self._graph_sizes: list[int] = []

    def record(self, batches: list[list[int]], graph_sizes: list[int]) -> None:
        """Run `batches`, so that all kernels are compiled, and record what the kernels can replay."""
        for adapted in (False, True)[: 1 + self._settings.enable_lora]:
            if self._kernels.replays_any_batch:
                self._record(self._max_tokens, adapted)
                continue
            for counts in batches:
                self._rehearse(counts, adapted)
            # The largest first: the smaller ones then fit in its memory.
            for size in reversed(graph_sizes):
                self._rehearse([1] * size, adapted)
                self._record(size, adapted)
        # Scoring and guesses give the output layer more rows than there are sequences.
        for counts in [] if self._kernels.replays_any_batch else batches:
            hidden = self._hidden_states(scratch_step(self._scratch, counts))
            if self._samples:
                self.decoder.logits(hidden[: min(sum(counts), _SCORED_ROWS)])
        self._graph_sizes = [size for size in graph_sizes if (size, False) in self._recordings]

    def _rehearse(self, counts: list[int], adapted: bool) -> None:
        self._collectives.board.tick()
        self._row_slots[self._scratch] = 0 if adapted else _NO_ADAPTER
        self.run(scratch_step(self._scratch, counts))
        self._row_slots[self._scratch] = _NO_ADAPTER

    def _record(self, tokens: int, adapted: bool) -> None:
        hidden: list[Tensor] = []
        replay = self._kernels.record(
            lambda: hidden.append(self._forward(tokens, tokens, 1, adapted)), tokens
        )
        if replay:
            self._recordings[tokens, adapted] = (replay, hidden[-1])

    def _forward(self, tokens: int, sequences: int, longest: int, adapted: bool) -> Tensor:
        starts = self._starts[: sequences + 1]
        batch = Batch(self._positions[:tokens], self._rows[:tokens], self._tables, starts, longest)
        hidden = self.decoder.forward(self._tokens[:tokens], batch, self._slots[:tokens] if adapted else None)
        self._collectives.leave_layers()
        return hidden

    def run(self, step: Step) -> Callable[[], Stepped]:
        self._admit(step)
        hidden = self._hidden_states(step)
        if not self._samples:
            return partial(Stepped, self._collectives.digest)
        scores = [self._scorer.score(hidden, score) for score in step.scores]
        pools = [self._scorer.pool(hidden, pool) for pool in step.pools]
        tokens, logprobs = self._sample(step, hidden)
        collectives = self._collectives.digest

        def answer() -> Stepped:
            sampled = [] if tokens is None else tokens.tolist()
            digest = zlib.crc32(array("i", sampled), collectives)
            if not self._reports:
                return Stepped(digest)
            return Stepped(
                digest, sampled, logprobs(), [read() for read in scores], [p.tolist() for p in pools]
            )

        return answer

    def _admit(self, step: Step) -> None:
        for admit in step.admits:
            self._row_slots[admit.row] = admit.adapter_slot
            self.sampler.admit(admit)
        if step.blocks:
            width = self._tables.shape[1]
            cells: list[int] = []
            blocks: list[int] = []
            for row, first, added in step.blocks:
                assert first + len(added) <= width, "a block table is too short for the maximum length"
                cells += range(row * width + first, row * width + first + len(added))
                blocks += added
            changes = self._device.upload(np.array([cells, blocks], np.int32))
            self._tables.view(-1).index_put_((changes[0],), changes[1])

    def _hidden_states(self, step: Step) -> Tensor:
        tokens, sequences = len(step.tokens), len(step.rows)
        adapted = any(self._row_slots[row] != _NO_ADAPTER for row in step.rows)
        if self._kernels.replays_any_batch:
            size, padding = self._max_tokens, 0
        else:
            fitting = (size for size in self._graph_sizes if size >= tokens == sequences)
            size = next(fitting, 0)
            padding = max(0, size - tokens)
        self._write_inputs(step, padding)
        if recording := self._recordings.get((size, adapted)):
            replay, hidden = recording
            replay(tokens + padding)
            return hidden
        return self._forward(tokens, sequences, max(step.counts), adapted)

    def _write_inputs(self, step: Step, padding: int) -> None:
        positions: list[int] = []
        rows: list[int] = []
        for row, position, count in zip(step.rows, step.positions, step.counts, strict=True):
            positions += range(position, position + count)
            rows += [row] * count
        rows += [self._scratch] * padding
        columns = [
            step.tokens + [0] * padding,
            positions + [0] * padding,
            rows,
            [self._row_slots[r] for r in rows],
        ]
        inputs = self._device.upload(np.array(columns, np.int32))
        if LAST_SAMPLED in step.tokens:
            given = inputs[0]
            torch.where(
                given == LAST_SAMPLED, self._last_sampled.index_select(0, inputs[2]), given, out=given
            )
        self._inputs[:, : len(rows)] = inputs
        if not self._recordings or not self._kernels.replays_any_batch:
            starts = np.array([0, *accumulate(step.counts + [1] * padding)], np.int32)
            self._starts[: len(starts)] = self._device.upload(starts)
        self.sampler.observe(step.rows, rows, inputs)

    def _sample(self, step: Step, hidden: Tensor) -> tuple[Tensor | None, Scorer.ByIndex]:
        indices: list[int] = []
        rows: list[int] = []
        positions: list[int] = []
        end = 0
        for row, position, count, samples in zip(
            step.rows, step.positions, step.counts, step.samples, strict=True
        ):
            end += count
            indices += range(end - samples, end)
            rows += [row] * samples
            positions += range(position + count - samples + 1, position + count + 1)
        if not indices:
            return None, dict
        where = self._device.upload(np.array([indices, rows], np.int32))
        logits = self.decoder.logits(
            hidden[:end] if len(indices) == end else hidden.index_select(0, where[0])
        )
        rank = self._scorer.before_sampling(logits, [self.sampler.logprobs(row) for row in rows])
        tokens = self.sampler.sample(logits, rows, positions, step.masks)
        # A row that checks guesses is written more than once, in no set order, and is never fed forward.
        self._last_sampled.index_put_((where[1],), tokens)
        return self._device.download(tokens), rank(tokens)
