"""From each committed step to its requests' outputs: text, stops, logprobs, embeddings and grammar state."""

import logging
import time
from collections.abc import Callable, Iterator

from bulkhead.engine.core.interfaces import SequenceOutput
from bulkhead.engine.core.scheduler import Scheduler
from bulkhead.engine.core.sequence import Sequence
from bulkhead.engine.core.stats_collector import StatsCollector
from bulkhead.engine.executors import Executors
from bulkhead.engine.inputs.resumption import outgrown
from bulkhead.engine.inputs.sequences import fork_sequence
from bulkhead.engine.outputs.answer_limits import AnswerLimits
from bulkhead.engine.outputs.catch_up import CatchUp
from bulkhead.engine.outputs.pooling import finish, is_finite
from bulkhead.engine.request import RequestState, SampleState
from bulkhead.engine.structured_output.bitmasks import BitmaskManager, MaskJob, MaskResults
from bulkhead.engine.structured_output.grammar_memory import out_of_grammar_memory
from bulkhead.errors import BulkheadError, Cancelled, InvalidArgument
from bulkhead.ipc.messages import NOT_FINITE
from bulkhead.ipc.pooling import PoolingSpec
from bulkhead.outputs import RequestOutput

log = logging.getLogger("bulkhead")
_NOT_FINITE = "the model's output for this request is not finite; a wider dtype may help"
_ALL_MASKED = "no token can be chosen: the request's rules forbid every token, or its logits are not finite"


class OutputProcessor:
    """For the engine loop only. `end_request` must call `remove`. `on_masks` runs when masks have arrived."""

    def __init__(
        self,
        scheduler: Scheduler,
        pooling: PoolingSpec,
        vocab_size: int,
        executors: Executors,
        stats: StatsCollector,
        limit_memory: bool,
        end_request: Callable[[RequestState, RequestOutput | BulkheadError], None],
        on_masks: Callable[[], None],
    ) -> None:
        self._scheduler, self._pooling, self._stats = scheduler, pooling, stats
        self._end_request, self._on_masks = end_request, on_masks
        self._answer_limits = AnswerLimits(end_request, limit_memory)
        self._masks = BitmaskManager(executors, self._take_masks, limit_memory)
        self._catch_up = CatchUp(executors, vocab_size, self._charge_grammar)
        self._requests: dict[int, RequestState] = {}
        self._undelivered: dict[RequestState, None] = {}

    def __getitem__(self, number: int) -> RequestState:
        return self._requests[number]

    def __iter__(self) -> Iterator[RequestState]:
        return iter(list(self._requests.values()))

    @property
    def masks_coming(self) -> bool:
        return self._masks.coming

    def add(self, request: RequestState, sequence: Sequence) -> None:
        """Raises if its answer is sure to be too large."""
        self._answer_limits.check_new(request)
        self._requests[request.number] = request
        if (sample := request.add_sample(sequence)).constraint:
            self._masks.compute([MaskJob(request, sample, None)])

    async def add_resumed(self, request: RequestState, sequences: list[Sequence]) -> Sequence | None:
        """Raises if the record does not fit. Gives the sample to start first, or None if all have ended."""
        for sequence in sequences:
            request.add_sample(sequence)
        await self._catch_up.run(request)
        if not request.ended:
            self._requests[request.number] = request
        return next((sequence for sequence in sequences if not sequence.ended), None)

    def _charge_grammar(self, request: RequestState, size: int) -> None:
        for largest in self._masks.charge({request: size}):
            self._end_request(largest, out_of_grammar_memory())

    def remove(self, request: RequestState) -> None:
        self._requests.pop(request.number, None)
        self._answer_limits.release(request)
        self._masks.memory.release(request)

    def process(self, outputs: list[SequenceOutput]) -> None:
        mask_jobs: list[MaskJob] = []
        for output in outputs:
            sequence, tokens = output.sequence, output.tokens
            # Another sample of its request may have failed in this very step.
            if sequence.ended:
                continue
            request = self._requests[sequence.request_number]
            sample = request.samples[sequence.index]
            if NOT_FINITE in tokens or (output.pooled and not is_finite(output.pooled)):
                self._fail_not_finite(request, sample)
                continue
            if output.prompt_logprobs:
                request.add_prompt_logprobs(output.prompt_logprobs)
            if tokens:
                if request.first_token is None:
                    mask_jobs += self._start_other_samples(request, sequence)
                self._add_tokens(request, sample, output)
                if sample.constraint and not sample.finish_reason:
                    mask_jobs.append(MaskJob(request, sample, tokens[-1]))
                self._undelivered[request] = None
            elif output.pooled and not sequence.output_positions:
                self._pool(request, sample, output.pooled)
                self._undelivered[request] = None
        if mask_jobs:
            self._masks.compute(mask_jobs)

    def deliver(self) -> None:
        requests, self._undelivered = self._undelivered, {}
        for request in requests:
            if not request.stream:
                self._answer_limits.check_grown(request)
            if request.ended:
                continue
            if not request.num_unfinished:
                self._end_request(request, request.take_output())
            elif request.stream:
                self.notify(request, request.take_output())

    def notify(self, request: RequestState, item: RequestOutput | BulkheadError) -> None:
        try:
            request.listener(item)
        except BaseException:
            log.exception("A listener raised, so its request is cancelled")
            self._end_request(request, Cancelled())

    def _fail_not_finite(self, request: RequestState, sample: SampleState) -> None:
        sequence = sample.sequence
        self._scheduler.remove(sequence, spoiled=True)
        masked = sequence.constrained or sequence.sampling.allowed_token_ids
        self._end_request(request, InvalidArgument(_ALL_MASKED) if masked else BulkheadError(_NOT_FINITE))

    def _start_other_samples(self, request: RequestState, first: Sequence) -> list[MaskJob]:
        """At the first token. The prompt's blocks are now in the prefix cache, so all samples share them."""
        request.first_token = time.monotonic()
        if request.delivered:
            # The blocks after the prompt hold the first sample's own tokens.
            shared = first.block_hashes[: len(request.prompt_ids) // first.blocks.block_size]
            for sample in request.samples[first.index + 1 :]:
                if not sample.finish_reason:
                    sample.sequence.block_hashes = shared[:]
                    self._scheduler.add(sample.sequence)
            return []
        self._stats.prompt_tokens += len(request.prompt_ids)
        for index in range(1, request.params.n):
            sequence = fork_sequence(first, index, request.seed)
            request.add_sample(sequence)
            self._scheduler.add(sequence)
        return [MaskJob(request, sample, None) for sample in request.samples[1:] if sample.constraint]

    def _add_tokens(self, request: RequestState, sample: SampleState, output: SequenceOutput) -> None:
        logprobs = output.logprobs
        for at, token in enumerate(output.tokens):
            self._stats.generated_tokens += 1
            if reason := request.add_token(sample, token, logprobs[at] if logprobs else None):
                if reason == "length" and request.is_outgrown(sample):
                    self.notify(request, request.take_output())
                    return self._end_request(request, outgrown())
                return self._finish(request, sample, reason)

    def _pool(self, request: RequestState, sample: SampleState, pooled: bytes) -> None:
        assert request.pooling
        self._stats.prompt_tokens += len(request.prompt_ids)
        request.pooled = finish(self._pooling, request.pooling, pooled)
        self._finish(request, sample, "stop")

    def _finish(self, request: RequestState, sample: SampleState, reason: str) -> None:
        request.finish(sample, reason)
        self._scheduler.remove(sample.sequence)

    def _take_masks(self, results: MaskResults) -> None:
        for (request, sample, token), mask in results:
            if sample.sequence.ended:
                continue
            if isinstance(mask, BulkheadError):
                self._end_request(request, mask)
            elif token is not None and sample.constraint and sample.constraint.finished:
                self._finish(request, sample, "stop")
                self._undelivered[request] = None
            else:
                sample.sequence.grammar_bitmask = mask
        self._on_masks()
        self.deliver()
