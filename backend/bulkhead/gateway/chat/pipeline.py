"""Runs a chat on the model, reads its text into events, and answers with an API's translation of them."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing

from starlette.responses import Response

from bulkhead.client import Chunk, Request
from bulkhead.errors import BulkheadError
from bulkhead.gateway.api_errors import rename_structured_outputs
from bulkhead.gateway.chat.events import Delta, FinishReason, Started, Translation
from bulkhead.gateway.chat.request import ChatRequest
from bulkhead.gateway.incoming import Incoming
from bulkhead.gateway.offload import encode_request, offload
from bulkhead.gateway.replies import EventStream, Usage, chunk_size, ended_early, json_response
from bulkhead.gateway.tools.pieces import Reasoning
from bulkhead.gateway.tools.plan import OutputParser

_COUNT_TIMEOUT_S = 5.0


async def answer(
    incoming: Incoming,
    request: ChatRequest,
    translation: Translation,
    streamed_refusals: Collection[str] = (),
) -> Response:
    incoming.require("generate")
    run = await offload(incoming.size, _ChatRun, incoming, request, translation)
    if request.stream:
        return EventStream(run.writes(), translation.fail, streamed_refusals)
    async with aclosing(run.writes()) as writes:
        async for _ in writes:
            pass
    return await offload(run.answer_size, lambda: json_response(translation.whole()))


async def tokenize(incoming: Incoming, request: ChatRequest, **options: bool) -> Chunk:
    """The tokens that `answer` would give the model."""

    def build() -> Request:
        chat = request.plan(incoming.card).chat
        return encode_request(Request(chat, stream=False, model=incoming.target.model, tokenize=options))

    return await incoming.client.generate(await offload(incoming.size, build))


class _ChatRun:
    def __init__(self, incoming: Incoming, request: ChatRequest, translation: Translation) -> None:
        self._client, self._model, self._translation = incoming.client, incoming.target.model, translation
        self._plan = plan = request.plan(incoming.card)
        self._source = plan.source and plan.source.replace("response_format", request.schema_key)
        outputs = incoming.card.offered("num_cached_tokens", *request.outputs, *plan.outputs)
        self._request = encode_request(
            Request(
                plan.chat,
                plan.sampling,
                request.stream,
                outputs,
                self._model,
                logprob_bytes="logprobs" in outputs,
            )
        )
        self._usage = Usage()
        self._running: dict[int, OutputParser] = {}
        self._reasoning: defaultdict[int, list[str]] = defaultdict(list)
        self._output_chars = 0
        self.answer_size = 0

    async def writes(self) -> AsyncGenerator[bytes, None]:
        """The hot path: one write for each response from Triton, however many tokens it holds."""
        read = self._read_first
        with rename_structured_outputs(self._source):
            async with aclosing(self._client.stream(self._request)) as chunks:
                async for chunk in chunks:
                    size = chunk_size(chunk)
                    self.answer_size += size
                    yield await offload(size, read, chunk)
                    read = self._read
        if self._running or not self._usage.input_tokens:
            raise ended_early()
        if self._reasoning:
            self._usage.reasoning_tokens = await self._count_reasoning()
        yield await offload(self.answer_size, self._translation.end, self._usage)

    def _read_first(self, chunk: Chunk) -> bytes:
        self._usage.add_prompt(chunk)
        self._running = {index: self._plan.parser(chunk) for index in range(len(chunk.samples))}
        return self._translation.start(Started(self._usage, chunk.input_token_ids)) + self._read(chunk)

    def _read(self, chunk: Chunk) -> bytes:
        events = []
        for index, sample in enumerate(chunk.samples):
            if (parser := self._running.get(index)) is None:
                continue
            self._usage.output_tokens += sample.num_tokens
            self._output_chars += len(sample.text)
            pieces = parser.read(sample.text, sample.finish_reason)
            for piece in pieces:
                if isinstance(piece, Reasoning):
                    self._reasoning[index].append(piece.text)
            reason: FinishReason | None = None
            if sample.finish_reason:
                del self._running[index]
                reason = "length" if sample.finish_reason == "length" else "stop"
                if reason == "stop" and parser.called:
                    reason = "tool_calls"
            events.append(self._translation.advance(Delta(index, pieces, reason, sample)))
        return b"".join(events)

    async def _count_reasoning(self) -> int:
        """A response merges tokens, so the place where reasoning ends is not known. It is tokenized again."""
        text = "".join(part for parts in self._reasoning.values() for part in parts)
        request = Request(text, stream=False, model=self._model, tokenize={"add_special_tokens": False})
        try:
            async with asyncio.timeout(_COUNT_TIMEOUT_S):
                count = (await self._client.generate(request)).num_tokens
        except (BulkheadError, TimeoutError):
            # A full queue or a shutdown must not cost a finished answer.
            count = self._usage.output_tokens * len(text) // max(self._output_chars, 1)
        return min(count, self._usage.output_tokens)
