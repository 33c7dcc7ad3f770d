"""Joins the parts that run on the engine's loop, and takes each request from its admission to its end."""

import asyncio
import logging
import secrets
import time
from concurrent.futures import Future
from hashlib import blake2b

from bulkhead.engine.core.capacity import Capacity
from bulkhead.engine.core.denylist import DENIED_S, Denylist
from bulkhead.engine.core.draft_planner import DraftPlanner
from bulkhead.engine.core.engine_core import EngineCore
from bulkhead.engine.core.quarantine import Culprit, Quarantine
from bulkhead.engine.core.scheduler import ScheduledSequence, Scheduler
from bulkhead.engine.core.stats_collector import StatsCollector
from bulkhead.engine.core.whole_prompt_scheduler import WholePromptScheduler
from bulkhead.engine.executors import Executors
from bulkhead.engine.inputs.admission import AdmissionControl
from bulkhead.engine.inputs.images.decoder import ImageDecoder
from bulkhead.engine.inputs.processor import InputProcessor
from bulkhead.engine.inputs.resumption import HandedOver
from bulkhead.engine.inputs.sequences import first_sequence, resumed_sequences, stream_fingerprint
from bulkhead.engine.loading import LoadedModel
from bulkhead.engine.lora.cache import AdapterSource
from bulkhead.engine.lora.peft_files import AdapterFile
from bulkhead.engine.outputs.output_processor import OutputProcessor
from bulkhead.engine.request import RequestState
from bulkhead.errors import BulkheadError, Cancelled, DeadlineExceeded
from bulkhead.ipc.messages import Loaded
from bulkhead.outputs import RequestOutput
from bulkhead.settings import Settings
from bulkhead.supervisor.recovery_policy import FaultContext
from bulkhead.supervisor.supervisor import Supervisor

log = logging.getLogger("bulkhead")
_FINISH_REASONS = {Cancelled.code: "cancelled", DeadlineExceeded.code: "timeout"}
_CULPRIT = (
    "this request brought the model's ranks down each time that it ran, also alone, and other work did not; "
    "do not send it again"
)
_DENIED = f"{_CULPRIT}: it is refused for {DENIED_S // 60} minutes"


class EngineLoop:
    """Make it and call it on the loop only."""

    def __init__(
        self,
        settings: Settings,
        model: LoadedModel,
        supervisor: Supervisor,
        admission: AdmissionControl,
        limit_memory: bool,
    ) -> None:
        self._settings, self._model, self._admission = settings, model, admission
        self._loop = asyncio.get_running_loop()
        self._seed = secrets.randbits(64) if settings.seed is None else settings.seed
        self._executors = Executors()
        self._images: ImageDecoder | None = None
        if images := model.preprocessor.images:
            self._images = ImageDecoder(images, self._executors, admission, model.info.max_model_len)
        self._inputs = InputProcessor(model.preprocessor, self._executors, self._images)
        self._admitting: dict[RequestState, asyncio.Task[None]] = {}
        self._denylist = Denylist()
        self._capacity: Capacity | None = None
        """Set if the model serves less than it did before it lost a device."""
        self.stats = StatsCollector()
        config, length = model.scheduler_config, model.info.max_model_len
        self.scheduler = WholePromptScheduler(config, length) if model.sizes.is_encoder else Scheduler(config)
        speculation = settings.speculative_config
        self.drafts: DraftPlanner | None = None
        if speculation and "generate" in model.info.tasks:
            self.drafts = DraftPlanner(speculation, config.step_tokens, config.stages)
        self._quarantine = Quarantine(
            self.scheduler,
            model.preprocessor.sampled_vocab_size,
            model.info.max_model_len,
            supervisor.attribute_fault,
            self._end_culprit,
        )
        self._outputs = OutputProcessor(
            self.scheduler,
            model.preprocessor.pooling,
            model.preprocessor.sampled_vocab_size,
            self._executors,
            self.stats,
            limit_memory,
            self.end_request,
            on_masks=lambda: self.core.step(),
        )
        self.core: EngineCore = EngineCore(
            self.scheduler,
            supervisor,
            self._quarantine,
            self.drafts,
            self._outputs,
            self._note_start,
            settings.pipeline_parallel_size,
        )

    def add_request(self, request: RequestState, adapter: AdapterSource | None) -> None:
        """Admission control has let it in."""
        if request.ended:
            return
        if (timeout_s := request.params.timeout_s) is not None:
            error = DeadlineExceeded(f"the request did not finish within its timeout_s of {timeout_s:g}")
            request.timer = self._loop.call_at(request.arrived + timeout_s, self.end_request, request, error)
        # An adapter that has left memory is read while the prompt is tokenized.
        adapters = self._model.adapters
        weights = adapters.acquire(adapter, request.number, request.params.priority) if adapter else None
        self._admitting[request] = self._loop.create_task(self._admit_or_end(request, weights))

    async def _admit_or_end(self, request: RequestState, weights: Future[AdapterFile] | None) -> None:
        outcome: RequestOutput | BulkheadError | None = None
        try:
            if request.tokenization:
                outcome = await self._inputs.tokenize_only(request, request.tokenization)
            else:
                outcome = await self._admit(request, weights)
        except BulkheadError as error:
            # The traceback would keep the prompt alive for as long as the client keeps the error.
            outcome = error.with_traceback(None)
        except Exception as error:
            self._loop.call_exception_handler({"message": "Admitting a request failed", "exception": error})
        self._admitting.pop(request, None)
        if outcome:
            self.end_request(request, outcome)

    async def _admit(
        self, request: RequestState, weights: Future[AdapterFile] | None
    ) -> RequestOutput | None:
        """All that lies between the queue and the scheduler. Each line may refuse the request.

        Gives the last output of a resumed request that had nothing left to do.
        """
        inputs = await self._inputs.process(request)
        adapter = await self._executors.wait_for(weights) if weights else None
        if request.resumption:
            request.resumption.bind_adapter(adapter)
        self._admission.resize(request, len(inputs.prompt_ids) + request.num_delivered, inputs.size)
        request.set_inputs(inputs, self._model.tokenizer, self._seed)
        sequence = first_sequence(request, adapter, self._cache_salt(request))
        self._refuse_if_denied(sequence.fingerprint)
        if request.delivered:
            sequences = resumed_sequences(request, sequence)
            self._refuse_if_denied(sequence.fingerprint)
            if not (unfinished := await self._outputs.add_resumed(request, sequences)):
                return request.take_output()
            sequence = unfinished
        else:
            self._outputs.add(request, sequence)
        if refusal := self._fit(request):
            raise refusal
        self.scheduler.add(sequence)
        self.core.step_soon()
        return None

    def _refuse_if_denied(self, fingerprint: bytes) -> None:
        if self._denylist.denies(fingerprint, self._loop.time()):
            raise BulkheadError(_DENIED)

    def _cache_salt(self, request: RequestState) -> bytes | None:
        """Without prefix caching, a request's samples still share its prompt."""
        if self._settings.enable_prefix_caching and not self._model.sizes.is_encoder:
            salt = request.params.cache_salt
            return b"" if salt is None else blake2b(salt.encode(), digest_size=16).digest()
        return secrets.token_bytes(16) if request.params.n > 1 else None

    def _note_start(self, number: int) -> None:
        request = self._outputs[number]
        if request.started is None:
            request.started = time.monotonic()
            self._admission.dequeue(request)

    def end_request(self, request: RequestState, outcome: RequestOutput | BulkheadError) -> None:
        """Every request ends here, once, wherever it has got to."""
        if request.ended:
            return
        request.ended = True
        if admitting := self._admitting.pop(request, None):
            admitting.cancel()
        if request.timer:
            request.timer.cancel()
        self._model.adapters.release(request.number)
        self._outputs.remove(request)
        for sample in request.samples:
            if not sample.sequence.ended:
                self.scheduler.remove(sample.sequence)
        if isinstance(outcome, BulkheadError):
            code = Cancelled.code if isinstance(outcome, HandedOver) else outcome.code
            self.stats.finished(request.record(_FINISH_REASONS.get(code, "error")))
        elif not request.tokenization:
            self.stats.finished(request.record(None))
            self._denylist.discard(request.samples[0].sequence.fingerprint)
        request.prompt, request.images = "", []
        self._admission.leave(request, lambda: self._outputs.notify(request, outcome))
        if self._images:
            self._images.note_end()
        self.core.step_soon()

    def on_fault(self, stall_s: float) -> FaultContext:
        steps, encodes = self.core.pause()
        return self._quarantine.on_fault(steps, encodes, stall_s)

    def on_resized(self, loaded: Loaded, gpu_failed: bool) -> None:
        config, length = self._model.scheduler_config, self._model.info.max_model_len
        full = Capacity(length, takes_images=config.vision is not None)
        config = config.with_caches(loaded)
        capacity = Capacity.of(config, length)
        self.scheduler.resize(config)
        self._quarantine.on_resized(capacity, gpu_failed)
        self._capacity = None if capacity == full else capacity
        if capacity.max_length < length:
            log.warning("The KV cache now holds only %s tokens of one sequence", f"{capacity.max_length:,}")
        self.core.on_delivered = self._end_outgrown if self._capacity else None
        for request in self._outputs:
            if refusal := self._fit(request):
                self.end_request(request, refusal)

    def _fit(self, request: RequestState) -> BulkheadError | None:
        """Limit a request to the model's capacity. Gives the error if it can go no further."""
        if self._capacity:
            for sample in request.samples:
                self._capacity.limit(sample.sequence)
                if not sample.finish_reason and (refusal := self._capacity.refusal(sample.sequence)):
                    return refusal
        return None

    def _end_outgrown(self, step: list[ScheduledSequence]) -> None:
        for sequence, *_ in step:
            is_open = not sequence.ended and not sequence.diagnostic
            if is_open and len(sequence.tokens) >= sequence.max_length:
                request = self._outputs[sequence.request_number]
                if refusal := self._fit(request):
                    self.end_request(request, refusal)

    def on_recovered(self, kept_cache: bool) -> None:
        self._quarantine.on_recovered(kept_cache)
        if not kept_cache:
            self._model.refresh_fingerprint()
        self.core.resume()

    def _end_culprit(self, culprit: Culprit) -> None:
        self._denylist.add(culprit.fingerprint, self._loop.time(), culprit.by_chance)
        for request in self._outputs:
            alike = request.samples[0].sequence.fingerprint == culprit.fingerprint
            if request.number == culprit.number or (alike and not culprit.by_chance):
                if request.resumption and not request.delivered:
                    # A resume would draw the same tokens, so there is no chance in that.
                    self._denylist.add(stream_fingerprint(request, culprit.fingerprint), self._loop.time())
                self.end_request(request, BulkheadError(_CULPRIT))

    def close(self) -> None:
        self.core.stop()
        self._executors.close()
