"""Runs steps, the same way on every device. Nothing here waits for the device.

A sequence keeps one row of the block tables and of the sampler's state for as long as it runs, so a
step brings only what has changed.
"""

import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
from torch import Tensor

from bulkhead.ipc.cache_groups import CacheLayout
from bulkhead.ipc.messages import (
    LAST_SAMPLED,
    TOKEN_VALUE,
    NewBlocks,
    NewSequence,
    Sampling,
    Step,
    StepOutput,
    scratch_step,
)
from bulkhead.ipc.pooling import PoolingMode, PoolRange
from bulkhead.models.protocol import Model
from bulkhead.worker.distributed.communicator import RankCommunicator
from bulkhead.worker.graph_runner import BucketedGraphRunner, DynamicGraphRunner, GraphKind, kind_of
from bulkhead.worker.input_batch import NO_ADAPTER, BatchShape, CpuInputBatch, CudaInputBatch, ToSample
from bulkhead.worker.sampling.greedy import Greedy
from bulkhead.worker.sampling.logprobs import Scorer
from bulkhead.worker.sampling.pooler import Pooler
from bulkhead.worker.sampling.sampler import Sampler
from bulkhead.worker.tile_store import TileStore

_SCORED_ROWS = 128


def _split(tokens: int, longest: int) -> list[int]:
    """Sequences of `longest` tokens, and one for the rest."""
    return [min(longest, tokens - first) for first in range(0, tokens, longest)]


class ModelRunner:
    def __init__(
        self,
        model: Model,
        communicator: RankCommunicator,
        layout: CacheLayout,
        max_tokens: int,
        max_model_len: int,
        vocab_size: int,
        vocabulary: int,
        states: Sequence[Tensor] = (),
        pooling_mode: PoolingMode = "lasttoken",
        is_drafter: bool = False,
    ) -> None:
        """`states` are those that the model was built on. A drafter has no adapters, and always reports."""
        self.model, self.max_model_len, self.states = model, max_model_len, states
        self._communicator, self._max_tokens = communicator, max_tokens
        self._device, self._kernels = communicator.device, communicator.kernels
        self._board = communicator.board
        self._settings = settings = self._device.settings
        self._scratch = settings.max_num_seqs
        past_reporter = self._device.rank_info.rank - settings.reporting_rank
        self._samples, self._reports = past_reporter >= 0, past_reporter == 0 or is_drafter
        self._disabled: set[GraphKind] = set()
        self._layers = len(layout.layers) + len(states)
        self._adapted_or_not = (False, True) if settings.enable_lora and not is_drafter else (False,)
        rows, self._vocabulary = self._scratch + 1, vocabulary
        inputs = CpuInputBatch if self._device.name == "cpu" else CudaInputBatch
        self.tiles = TileStore(model.tower, communicator, max_tokens) if model.tower else None
        mrope = bool(self.tiles and self.tiles.spec.mrope)
        self._inputs = inputs(self._device, layout, max_tokens, max_model_len, bool(states), mrope)
        self._row_slots = self._inputs.row_slots
        self.sampler = Sampler(
            self._device, self._kernels, self._board, rows, max_model_len, vocab_size, vocabulary
        )
        self._greedy: Greedy | None = None
        self.last_logits: Tensor | None = None
        """Those that the last step sampled from. None if the argmax index spared it them."""
        self._scorer = Scorer(model, self._device, self._board)
        self._pooler = Pooler(model, pooling_mode, self._device)
        is_dynamic = self._kernels.replays_any_batch and model.recordable
        graph_runner = DynamicGraphRunner if is_dynamic else BucketedGraphRunner
        self._graph_runner = graph_runner(model, self._inputs, communicator)

    def record(self, batches: list[list[int]], graph_sizes: list[int]) -> None:
        """Run `batches`, so that all kernels are compiled, and record what the kernels can replay."""
        graph_runner, argmax_head = self._graph_runner, self.model.argmax_head
        if isinstance(graph_runner, DynamicGraphRunner):
            for adapted in self._adapted_or_not:
                graph_runner.record(self._max_tokens, adapted)
            # Ranks on unlike processors must still take the same way, since each way has its collective.
            if (
                all(self._communicator.rendezvous.gather(bool(argmax_head) or not self._samples))
                and argmax_head
            ):
                self._greedy = Greedy(argmax_head, graph_runner.hidden, self._vocabulary, self._communicator)
            return
        assert isinstance(graph_runner, BucketedGraphRunner)
        for adapted in self._adapted_or_not:
            for counts in batches:
                self._dummy_run(counts, adapted)
        # The largest first: the smaller ones then fit in its memory.
        for shape in sorted(self._graph_shapes(graph_sizes), reverse=True):
            for adapted in self._adapted_or_not:
                counts = self._write_dummy(shape, adapted)
                graph_runner.record(shape, adapted)
                # A graph's first launch is slow, as is the output layer's first at each size.
                self._dummy_run(counts, adapted)
        # Scoring and draft tokens give the output layer more rows than there are sequences.
        for counts in batches:
            hidden = self.hidden_states(scratch_step(self._scratch, counts), eager=False)
            if self._samples:
                self._pooler.warm_up(hidden[: self._scratch])
                if not self.model.texts:
                    self.model.logits(hidden[:_SCORED_ROWS])

    def _graph_shapes(self, decode_sizes: list[int]) -> list[BatchShape]:
        if not self.model.recordable:
            return []
        most, longest = self._settings.max_num_seqs, self.max_model_len
        mixed_sizes = self._device.mixed_graph_sizes(min(self._max_tokens, most * longest))
        shapes = [BatchShape(size, size, 1) for size in decode_sizes]
        shapes += [BatchShape(size, min(size, most), size) for size in mixed_sizes]
        return [shape for shape in shapes if kind_of(shape) not in self._disabled]

    def profile_graphs(self) -> None:
        """Let the device measure what graphs will need. It comes first in a profile run."""
        sequences = min(self._settings.max_num_seqs, self._max_tokens)
        if shapes := self._graph_shapes(self._device.graph_sizes(sequences)):
            adapted = self._adapted_or_not[-1]

            def largest_pass() -> None:
                self._write_dummy(max(shapes), adapted)
                self._graph_runner.forward(max(shapes), adapted)

            self._device.reserve_for_graphs(len(shapes), self._layers, largest_pass)

    def _write_dummy(self, shape: BatchShape, adapted: bool) -> list[int]:
        """Fill the inputs with a scratch step of this shape, and give its sequences' lengths."""
        self._board.tick()
        counts = _split(shape.tokens, min(shape.longest, self.max_model_len))
        step = scratch_step(self._scratch, counts)
        with self._scratch_adapter(adapted):
            self._write_inputs(step, shape, ToSample.of(step))
        return counts

    def warm_up_images(self, batches: list[list[int]]) -> None:
        """After `record`. A step with images runs eagerly, and so launches what no recording does."""
        if not self.tiles:
            return
        self.tiles.warm_up()
        for counts in batches:
            self._board.tick()
            self.run(self.tiles.with_scratch_image(scratch_step(self._scratch, counts)))

    def _dummy_run(self, counts: list[int], adapted: bool) -> None:
        self._board.tick()
        with self._scratch_adapter(adapted):
            self.run(scratch_step(self._scratch, counts))

    @contextmanager
    def _scratch_adapter(self, adapted: bool) -> Iterator[None]:
        self._row_slots[self._scratch] = 0 if adapted else NO_ADAPTER
        yield
        self._row_slots[self._scratch] = NO_ADAPTER

    @property
    def graphs(self) -> list[tuple[GraphKind, int, bool]]:
        """The CUDA graphs in use: each one's kind, its tokens, and whether it applies adapters."""
        return self._graph_runner.graphs if isinstance(self._graph_runner, BucketedGraphRunner) else []

    def graph_for(self, step: Step) -> GraphKind | None:
        """The kind of CUDA graph that takes this step, once its new sequences have been added."""
        shape = self._graph_runner.graph_shape(step, self._is_adapted(step))
        return kind_of(shape) if shape else None

    def disable_graphs(self, *kinds: GraphKind) -> None:
        """Before or after `record`, and on all ranks alike: padding decides the size of collectives."""
        self._disabled.update(kinds)
        if isinstance(self._graph_runner, BucketedGraphRunner):
            self._graph_runner.disable(self._disabled)

    def hidden_states(self, step: Step, eager: bool) -> Tensor:
        """A copy of each token's state after this stage. `eager` launches what the step's graph holds."""
        self._add_new_sequences(step.new_sequences)
        shape, adapted = self._write(step, ToSample.of(step))
        runner = self._graph_runner
        hidden = runner.forward(shape, adapted) if eager else runner.run(shape, adapted, None)[0]
        return hidden[: len(step.tokens)].clone()

    def warm_up_sampler(self) -> None:
        """Kernels are compiled or loaded at their first use, which must not count towards a hang."""
        row = self._scratch
        rules = Sampling(0, 1, temperature=0.0, presence_penalty=1.0, min_tokens=2, logprobs=2)
        rules.logit_bias = np.array([(0, 1.0), (1, 1.0)], TOKEN_VALUE).tobytes()
        rules.allowed_token_ids, rules.stop_token_ids = b"\x03", bytes(4)
        self._board.tick()
        self.run(
            Step(
                [row],
                [0],
                [1],
                [1],
                [LAST_SAMPLED],
                new_sequences=[NewSequence(row, rules, history=[0])],
                grammar_bitmasks={row: b"\x03"},
                pools=[PoolRange(0, 1, 1)],
            )
        )
        self.sampler.admit(NewSequence(row, Sampling(0, 0, temperature=0.0)))

    def run(
        self, step: Step, observe: Callable[[Step, Tensor, Tensor], None] | None = None
    ) -> Callable[[], StepOutput]:
        """`observe` gets the step, its tokens and all their final hidden states."""
        self._add_new_sequences(step.new_sequences)
        # Scratch steps ask for a token, which an encoder cannot give.
        sampled = ToSample([], [], []) if self.model.texts else ToSample.of(step)
        wants_all = step.scores or step.pools or observe or not self._samples
        shape, adapted = self._write(step, sampled)
        if step.image_spans:
            assert self.tiles, "the model takes no images"
            hidden, narrowed = (
                self._graph_runner.forward(shape, adapted, images=self.tiles.inputs(step)),
                False,
            )
        else:
            hidden, narrowed = self._graph_runner.run(shape, adapted, None if wants_all else sampled.indices)
        if narrowed:
            sampled.indices[:] = range(len(sampled.indices))
        if not self._samples:
            return partial(StepOutput, self._communicator.digest)
        scores = [self._scorer.score(hidden, score) for score in step.scores]
        pools = self._pooler.pool(hidden, step.pools)
        tokens, logprobs = self._sample(sampled, step.grammar_bitmasks, hidden)
        if observe:
            observe(step, self._inputs.tokens[: len(step.tokens)], hidden[: len(step.tokens)])
        collectives = self._communicator.digest

        def answer() -> StepOutput:
            chosen = tokens()
            digest = zlib.crc32(array("i", chosen), collectives)
            if not self._reports:
                return StepOutput(digest, chosen if self._settings.speculative_config else [])
            return StepOutput(digest, chosen, logprobs(), [read() for read in scores], pools())

        return answer

    def admit(self, new_sequences: list[NewSequence], new_blocks: list[NewBlocks]) -> None:
        """For a drafter, which does not run in every step."""
        self._add_new_sequences(new_sequences)
        if new_blocks:
            self._inputs.add_blocks(new_blocks)

    def store(self, step: Step, tokens: Tensor) -> None:
        """Only fill the caches, with these `tokens` in place of the step's own."""
        shape, adapted = self._write(step, ToSample.of(step), tokens)
        self._graph_runner.run(shape, adapted, [])

    def _add_new_sequences(self, new_sequences: list[NewSequence]) -> None:
        for new in new_sequences:
            self._board.tick()
            self._row_slots[new.row] = new.adapter_slot
            self.sampler.admit(new)

    def _is_adapted(self, step: Step) -> bool:
        return self._settings.enable_lora and any(self._row_slots[row] != NO_ADAPTER for row in step.rows)

    def _write(self, step: Step, sampled: ToSample, tokens: Tensor | None = None) -> tuple[BatchShape, bool]:
        adapted = self._is_adapted(step)
        shape = self._graph_runner.graph_shape(step, adapted) or BatchShape.of(step)
        self._write_inputs(step, shape, sampled)
        if tokens is not None:
            self._inputs.tokens[: len(tokens)] = tokens
        if step.new_blocks:
            self._board.tick()
        self.sampler.observe(step.rows, step.num_scheduled_tokens, self._inputs.columns)
        return shape, adapted

    def _write_inputs(self, step: Step, shape: BatchShape, sampled: ToSample) -> None:
        self._inputs.write(step, shape, sampled)
        if self.model.texts:
            self.model.texts.write(step, shape.tokens, self._device.upload)

    def _sample(
        self, sampled: ToSample, masks: dict[int, bytes], hidden: Tensor
    ) -> tuple[Callable[[], list[int]], Scorer.ByIndex]:
        (indices, rows, positions), self.last_logits = sampled, None
        if not indices:
            return list, dict
        if self._greedy and not masks and self.sampler.wants_only_the_largest(rows):
            assert isinstance(self._inputs, CpuInputBatch)
            chosen = self._greedy.tokens(indices)
            self._inputs.note_known(chosen)
            return lambda: chosen, dict
        if indices[-1] >= len(indices):
            hidden = hidden.index_select(0, self._inputs.sampled_indices())
        self._board.tick()
        self.last_logits = logits = self.model.logits(hidden[: len(indices)])
        rank = self._scorer.before_sampling(logits, self.sampler.logprobs(rows))
        tokens = self.sampler.sample(logits, rows, positions, masks)
        self._inputs.note_sampled(tokens)
        return self._device.download(tokens).tolist, rank(tokens)
