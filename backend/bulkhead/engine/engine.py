"""The engine as programs use it. Every method is safe on any thread."""

import logging
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from itertools import count
from typing import Any, Literal, Self, overload

import msgspec

from bulkhead import values
from bulkhead.engine.core.stats import ModelInfo, RequestRecord, Stats
from bulkhead.engine.engine_thread import EngineThread
from bulkhead.engine.inputs.pooled_inputs import pooled_length
from bulkhead.engine.inputs.resume_token import cannot_resume_here
from bulkhead.engine.inputs.resumption import HandedOver, Resumption
from bulkhead.engine.inputs.tokenization import Tokenization
from bulkhead.engine.outputs.collector import OutputCollector, collect
from bulkhead.engine.request import Listener, RequestState
from bulkhead.errors import BulkheadError, Cancelled, InvalidArgument, Unavailable, Unsupported
from bulkhead.files import locate, path_text
from bulkhead.libraries import explaining_failure, find_mismatches
from bulkhead.outputs import RequestOutput
from bulkhead.prompts import Prompt, TextPair, as_prompts
from bulkhead.resume import ResumeRecord
from bulkhead.sampling_params import SamplingParams
from bulkhead.settings import Settings, parse_settings
from bulkhead.tasks import (
    PoolingParams,
    Ranked,
    Task,
    check_text,
    one_query,
    ranking,
    read_pooling_params,
    read_top_n,
    text_pairs,
    unsupported_task,
)

log = logging.getLogger("bulkhead")
_DEFAULTS = SamplingParams()
Prompts = Prompt | Iterable[Prompt]
Params = SamplingParams | Sequence[SamplingParams] | None


class Engine:
    """A model with its ranks. Making one blocks until it is ready, or raises and leaves no process.

    `model` is a hub id or a folder, and `settings` are the keys of `model.json`. `on_failure` is called
    once if recovery fails, after every request has had its error and the ranks are gone.
    `limit_memory` bounds the memory of answers and grammars, as a server must that takes others' requests.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Settings,
        *,
        name: str | None = None,
        progress: bool = False,
        on_failure: Callable[[Unavailable], None] | None = None,
        limit_memory: bool = False,
        **settings: Any,
    ) -> None:
        if not isinstance(model, Settings):
            given = path_text(model) if isinstance(model, os.PathLike) else model
            model = parse_settings({"model": given, **settings})
        elif settings:
            model = parse_settings(msgspec.to_builtins(model) | settings)
        self.settings = model
        self._numbers = count()
        self._thread = thread = EngineThread(
            model, name or os.path.basename(model.model.rstrip("/")), progress, on_failure, limit_memory
        )
        self._close = weakref.finalize(self, thread.close)
        try:
            # Here it overlaps the load, which is under way.
            mismatches = find_mismatches()
            with explaining_failure():
                thread.ready.result()
        except BaseException:
            self.close()
            raise
        for mismatch in mismatches:
            log.warning("The model has loaded, with an untested library: %s", mismatch)
        self._model = thread.model
        self.info: ModelInfo = self._model.info

    @property
    def max_pooled_tokens(self) -> int | None:
        """What a text to embed, score or classify is cut to. None if one that is too long is refused."""
        return pooled_length(self._model.preprocessor)

    @property
    def fingerprint(self) -> str:
        """Equal for the engines that can resume each other's streams."""
        return str(self._model.fingerprint)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End open requests with `Unavailable`, and release the ranks and their memory."""
        self._close.detach()
        self._thread.close()

    def drain(self, timeout_s: float) -> None:
        """Refuse new requests, give the open ones so long to finish, and end the rest with `Unavailable`."""
        self._check_may_block("drain")
        thread = self._thread
        if thread.state in ("ready", "recovering"):
            thread.admission.close(Unavailable("the model is shutting down"))
        if not thread.admission.wait_until_empty(timeout_s):
            thread.call(thread.end_all, Unavailable("the model shut down before the request had finished"))
            thread.admission.wait_until_empty(5)

    def hand_over(self) -> None:
        """End the open resumable streams with `Unavailable`, after all their tokens so far."""
        for request in self._thread.admission.open_requests():
            if request.resumption and request.resumption.hands_over:
                error = HandedOver("the server is shutting down; resume the stream on another replica")
                self._thread.call(self._thread.engine_loop.end_request, request, error)

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        listener: Listener,
        *,
        request_id: str | None = None,
        stream: bool = True,
        resume: ResumeRecord | None = None,
        hand_over: bool = True,
    ) -> str:
        """Start a request without waiting, and give its id. A quick refusal is raised.

        Otherwise `listener` gets outputs on the engine's thread, which it must not hold up, and exactly
        one last item: a finished output or an error.

        With `resume` the stream goes on after that record, or if it is empty, begins as a resumable one.
        `Engine.hand_over` ends such a stream, unless `hand_over` is false.
        """
        if not isinstance(params, SamplingParams | None):
            raise values.wrong("params", "a SamplingParams", params)
        self._require("generate")
        request = self._new_request(prompt, params or _DEFAULTS, listener, request_id, stream)
        if resume is not None:
            request.resumption = self._read_resumption(resume, request)
            request.resumption.hands_over = hand_over
            request.queued_tokens += request.num_delivered
        return self._enqueue(request)

    def _read_resumption(self, record: ResumeRecord, request: RequestState) -> Resumption:
        if not isinstance(record, ResumeRecord):
            raise values.wrong("resume", "a ResumeRecord", record)
        if not request.stream:
            raise InvalidArgument("resume is for streams; set stream, or send the request anew without it")
        model, params = self._model, request.params
        if not (record.token or record.samples):
            seed = None if self.settings.seed is None else (self.settings.seed, request.number)
            return Resumption.begin(model.fingerprint, seed, model.preprocessor.kept_tokens(params))
        resumption = Resumption.read(record, params.n, model.fingerprint, self.info.max_model_len)
        if params.lora_name and params.lora_name not in self.list_loras():
            raise cannot_resume_here(f"this model has no adapter {values.show(params.lora_name)}")
        return resumption

    def submit_embedding(
        self,
        prompt: Prompt,
        listener: Listener,
        *,
        dimensions: int | None = None,
        request_id: str | None = None,
    ) -> str:
        """As `submit`. The one output has `embedding` set."""
        return self.submit_pooling(
            prompt, PoolingParams("embed", dimensions), listener, request_id=request_id
        )

    def submit_pooling(
        self,
        prompt: Prompt | TextPair,
        params: PoolingParams,
        listener: Listener,
        *,
        request_id: str | None = None,
    ) -> str:
        """As `submit`. The one output has `embedding` set, or for a classification head `scores`."""
        self._require(params.task)
        params = read_pooling_params(params, self._model.preprocessor.pooling.size)
        check_text(prompt, params.task)
        request = self._new_request(prompt, _DEFAULTS, listener, request_id, stream=False)
        request.pooling = params
        return self._enqueue(request)

    def submit_tokenization(
        self, prompt: Prompt, options: Tokenization, listener: Listener, *, request_id: str | None = None
    ) -> str:
        """As `submit`. The one sample has the ids of a text or a chat, or else the text of ids."""
        request = self._new_request(prompt, _DEFAULTS, listener, request_id, stream=False)
        request.tokenization = options
        return self._enqueue(request)

    def _require(self, task: Task) -> None:
        if task not in self.info.tasks:
            because = self._model.preprocessor.pooling.refusal if task == "embed" else None
            raise unsupported_task(task, self.info.tasks, because)

    def _new_request(
        self,
        prompt: Prompt | TextPair,
        params: SamplingParams,
        listener: Listener,
        request_id: str | None,
        stream: bool,
    ) -> RequestState:
        prompt, images, image_tokens = self._model.preprocessor.take_images(prompt)
        packed, tokens = self._model.preprocessor.pack(prompt)
        tokens += image_tokens
        number = next(self._numbers)
        return RequestState(
            request_id or f"request-{number}", number, packed, params, listener, stream, tokens, images=images
        )

    def _enqueue(self, request: RequestState) -> str:
        """The checks that are quick, on the caller's thread. `EngineLoop.add_request` goes on from here."""
        thread, lora_name = self._thread, request.params.lora_name
        if request.pooling and request.images:
            raise Unsupported("images serve only to generate text; remove the image")
        if thread.pid != os.getpid():
            raise Unavailable("an Engine does not carry over a fork; make one in this process")
        adapter = self._model.adapters.find(lora_name) if lora_name else None
        thread.admission.enter(request, lambda: thread.call(thread.engine_loop.add_request, request, adapter))
        return request.id

    def abort(self, request_id: str) -> None:
        """End a request with `Cancelled`, unless it has ended."""
        if request := self._thread.admission.get(request_id):
            self._thread.call(self._thread.engine_loop.end_request, request, Cancelled())

    @overload
    def generate(
        self,
        prompts: Prompts,
        params: Params = None,
        *,
        progress: bool = True,
        return_errors: Literal[False] = False,
    ) -> list[RequestOutput]: ...

    @overload
    def generate(
        self, prompts: Prompts, params: Params = None, *, progress: bool = True, return_errors: Literal[True]
    ) -> list[RequestOutput | BulkheadError]: ...

    def generate(
        self, prompts: Prompts, params: Params = None, *, progress: bool = True, return_errors: bool = False
    ) -> list[Any]:
        """One whole output for each prompt, in order. `params` is one for all, or one for each.

        A request's error is raised and ends the others, or with `return_errors` stands in its place.
        """
        self._check_may_block("generate")
        listed = as_prompts(prompts)
        each: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * len(listed)
        if len(each) != len(listed):
            raise InvalidArgument(f"there are {len(listed):,} prompts and {len(each):,} sets of parameters")

        def start(index: int, listener: Listener) -> str:
            return self.submit(listed[index], each[index], listener, stream=False)

        return collect(
            len(listed), start, self.abort, self.settings.max_queued_requests, progress, return_errors
        )

    def embed(
        self,
        prompts: Prompts,
        *,
        dimensions: int | None = None,
        progress: bool = False,
        truncate_prompt_tokens: int | None = None,
    ) -> list[list[float]]:
        params = PoolingParams("embed", dimensions, None, truncate_prompt_tokens)
        return [output.embedding for output in self._pool(as_prompts(prompts), params, progress)]

    def classify(
        self,
        prompts: Prompt | TextPair | Iterable[Prompt | TextPair],
        *,
        use_activation: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        progress: bool = False,
    ) -> list[list[float]]:
        """For each prompt, the probability of each of `info.labels`, or without the activation the logits."""
        params = PoolingParams("classify", None, use_activation, truncate_prompt_tokens)
        return [output.scores for output in self._pool(as_prompts(prompts), params, progress)]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        use_activation: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        max_tokens_per_doc: int | None = None,
        progress: bool = False,
    ) -> list[float]:
        """How well each document suits its query. There is one query for all, or one for each."""
        params = PoolingParams("score", None, use_activation, truncate_prompt_tokens, max_tokens_per_doc)
        return [output.scores[0] for output in self._pool(text_pairs(queries, documents), params, progress)]

    def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, **options: Any
    ) -> list[Ranked]:
        """The documents' indices and scores, the best first. `options` are those of `score`."""
        count = read_top_n(top_n)
        return ranking(self.score(one_query(query), documents, **options), count)

    def _pool(self, prompts: Sequence[Prompt | TextPair], params: PoolingParams, progress: bool) -> list[Any]:
        self._check_may_block(params.task)
        self._require(params.task)

        def start(index: int, listener: Listener) -> str:
            return self.submit_pooling(prompts[index], params, listener)

        return collect(len(prompts), start, self.abort, self.settings.max_queued_requests, progress, False)

    async def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        request_id: str | None = None,
        resume: ResumeRecord | None = None,
    ) -> AsyncIterator[RequestOutput]:
        """Outputs as they come, merged if the reader is slow. Closing the iterator aborts the request."""
        collector = OutputCollector(self.abort)
        request_id = self.submit(prompt, params, collector.put, request_id=request_id, resume=resume)
        try:
            while True:
                output = await collector.get()
                yield output
                if output.finished:
                    return
        finally:
            if not collector.ended:
                self.abort(request_id)

    def _check_may_block(self, method: str) -> None:
        if self._thread.on_loop:
            raise InvalidArgument(f"{method} blocks, so a listener cannot call it; use submit")

    def detokenize(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        if tokenizer := self._model.tokenizer:
            return tokenizer.decode(token_ids, skip_special_tokens)
        raise Unsupported("this model has no tokenizer; set tokenizer in its settings")

    def add_lora(self, name: str, folder: str | os.PathLike[str], *, wait: bool = True) -> None:
        """Offer a PEFT adapter as `lora_name`, in place of any with that name. Open requests keep theirs.

        Without `wait` it is read in the background: its requests wait for that, and fail if that fails.
        """
        self._model.adapters.add(name, locate(os.fspath(folder)), wait)

    def remove_lora(self, name: str) -> None:
        """Open requests that use the adapter finish with it."""
        self._model.adapters.remove(name)

    def list_loras(self) -> list[str]:
        return self._model.adapters.names()

    def stats(self) -> Stats:
        return self._thread.stats()

    def take_records(self) -> list[RequestRecord]:
        """The requests that have ended since the last call, up to the latest 20,000."""
        return self._thread.engine_loop.stats.take_records()
