"""Runs steps, the same way on every device. Nothing here waits for the device.

A sequence keeps one row of the block tables and of the sampler's state for as long as it runs, so a
step brings only what has changed.
"""

import zlib
from array import array
from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from bulkhead.messages import Step, Stepped, scratch_step
from bulkhead.models.decoder import Decoder
from bulkhead.worker.collectives.peers import Collectives
from bulkhead.worker.greedy import Greedy
from bulkhead.worker.inputs import NO_ADAPTER, HostInputs, Inputs
from bulkhead.worker.logprobs import Scorer
from bulkhead.worker.sampler import Sampler
from bulkhead_kernels.interface import Replay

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
        rows, self._vocabulary = self._scratch + 1, vocabulary
        inputs = HostInputs if self._device.name == "cpu" else Inputs
        self._inputs = inputs(self._device, max_tokens, max_model_len)
        self._row_slots = self._inputs.row_slots
        self.sampler = Sampler(self._device, self._kernels, rows, max_model_len, vocab_size, vocabulary)
        self._greedy: Greedy | None = None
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
        # Ranks on unlike processors must still take the same way, since each way has its collective.
        shortcut = self.decoder.shortcut
        if all(self._collectives.rendezvous.gather(bool(shortcut) or not self._samples)) and shortcut:
            _, hidden = self._recordings[self._max_tokens, False]
            self._greedy = Greedy(shortcut, hidden, self._vocabulary, self._collectives)

    def _rehearse(self, counts: list[int], adapted: bool) -> None:
        self._collectives.board.tick()
        self._row_slots[self._scratch] = 0 if adapted else NO_ADAPTER
        self.run(scratch_step(self._scratch, counts))
        self._row_slots[self._scratch] = NO_ADAPTER

    def _record(self, tokens: int, adapted: bool) -> None:
        hidden: list[Tensor] = []
        replay = self._kernels.record(
            lambda: hidden.append(self._forward(tokens, tokens, 1, adapted)), tokens
        )
        if replay:
            self._recordings[tokens, adapted] = (replay, hidden[-1])

    def _forward(self, tokens: int, sequences: int, longest: int, adapted: bool) -> Tensor:
        inputs = self._inputs
        batch, slots = inputs.batch(tokens, sequences, longest), inputs.slots[:tokens] if adapted else None
        hidden = self.decoder.forward(inputs.tokens[:tokens], batch, slots)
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
            sampled = tokens()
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
            self._inputs.add_blocks(step.blocks)

    def _hidden_states(self, step: Step) -> Tensor:
        tokens, sequences = len(step.tokens), len(step.rows)
        adapted = any(self._row_slots[row] != NO_ADAPTER for row in step.rows)
        if self._kernels.replays_any_batch:
            size, padding = self._max_tokens, 0
        else:
            fitting = (size for size in self._graph_sizes if size >= tokens == sequences)
            size = next(fitting, 0)
            padding = max(0, size - tokens)
        rows = self._inputs.write(step, padding)
        self.sampler.observe(step.rows, rows, self._inputs.columns)
        if recording := self._recordings.get((size, adapted)):
            replay, hidden = recording
            replay(tokens + padding)
            return hidden
        return self._forward(tokens, sequences, max(step.counts), adapted)

    def _sample(self, step: Step, hidden: Tensor) -> tuple[Callable[[], list[int]], Scorer.ByIndex]:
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
            return list, dict
        if self._greedy and not step.masks and self.sampler.wants_only_the_largest(rows):
            assert isinstance(self._inputs, HostInputs)
            chosen = self._greedy.tokens(indices)
            self._inputs.note_known(rows, chosen)
            return lambda: chosen, dict
        if len(indices) < end:
            hidden = hidden.index_select(0, self._device.upload(np.array(indices, np.int32)))
        logits = self.decoder.logits(hidden[: len(indices)])
        rank = self._scorer.before_sampling(logits, [self.sampler.logprobs(row) for row in rows])
        tokens = self.sampler.sample(logits, rows, positions, step.masks)
        self._inputs.note_sampled(rows, tokens)
        return self._device.download(tokens).tolist, rank(tokens)
