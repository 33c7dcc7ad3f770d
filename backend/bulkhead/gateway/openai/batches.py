"""Running the prompts of one completion side by side, into one JSON object or one stream of events."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Protocol

from msgspec import Raw
from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bulkhead.client import AsyncClient, Chunk, Request, Sample
from bulkhead.gateway.api_errors import prefix_batch_index, rename_structured_outputs
from bulkhead.gateway.fields import Body
from bulkhead.gateway.offload import offload
from bulkhead.gateway.openai.envelope import Envelope
from bulkhead.gateway.replies import STREAM_START, Usage, check_size, chunk_size, ended_early, json_response


class Choice(Protocol):
    """One sample, in the route's own shape."""

    def full(self, sample: Sample) -> Body: ...

    def delta(self, sample: Sample) -> Body | None:
        """None if there is nothing to send yet."""


@dataclass(frozen=True, slots=True)
class Batch:
    envelope: Envelope
    requests: Sequence[Request]
    """One for each prompt."""
    choices: Callable[[int, Chunk], Awaitable[Sequence[Choice]]]
    """For the samples of the request with that number, given its first response."""
    source: str | None
    """The key of the body from which the requests' `structured_outputs` were made."""


async def reply(client: AsyncClient, batch: Batch) -> Response:
    if batch.requests[0].stream:
        return _BatchStream(client, batch)

    size, usage = 0, Usage()

    async def generate(number: int, request: Request) -> list[Raw]:
        """Each answer is encoded as it comes, since as objects it takes several times the memory."""
        nonlocal size
        with (
            prefix_batch_index("prompt", number, len(batch.requests)),
            rename_structured_outputs(batch.source),
        ):
            answer = await client.generate(request)
        if not all(sample.finish_reason for sample in answer.samples):
            raise ended_early()
        own_size = chunk_size(answer)
        size += own_size
        check_size(size)
        pairs = zip(await batch.choices(number, answer), answer.samples, strict=True)
        usage.add_prompt(answer)
        usage.output_tokens += answer.num_tokens
        return await offload(own_size, lambda: [Raw(encode(each.full(sample))) for each, sample in pairs])

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(generate(*numbered)) for numbered in enumerate(batch.requests)]
    return json_response(batch.envelope.whole([choice for task in tasks for choice in task.result()], usage))


class _BatchStream(Response):
    """The status waits for each prompt's first response, so that a rejected request never gets a 200.

    An error after that reaches `Middleware`, which sends it as the last event.
    """

    def __init__(self, client: AsyncClient, batch: Batch) -> None:
        super().__init__()
        self._client, self._batch = client, batch
        self._usage = Usage()
        self._first_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        streams = [self._client.stream(request) for request in self._batch.requests]
        async with AsyncExitStack() as stack:
            for stream in streams:
                stack.push_async_callback(stream.aclose)
            async with asyncio.TaskGroup() as group:
                starts = [group.create_task(self._start(*numbered)) for numbered in enumerate(streams)]
            await send(dict(STREAM_START))
            async with asyncio.TaskGroup() as group:
                for stream, start in zip(streams, starts, strict=True):
                    group.create_task(self._relay(stream, *start.result(), send))
        await send({"type": "http.response.body", "body": self._batch.envelope.last_events(self._usage)})

    async def _start(
        self, number: int, stream: AsyncGenerator[Chunk, None]
    ) -> tuple[Chunk, Sequence[Choice]]:
        with (
            prefix_batch_index("prompt", number, len(self._batch.requests)),
            rename_structured_outputs(self._batch.source),
        ):
            first = await anext(stream, None)
        if first is None:
            raise ended_early()
        self._first_bytes += chunk_size(first)
        check_size(self._first_bytes)
        self._usage.add_prompt(first)
        return first, await self._batch.choices(number, first)

    async def _relay(
        self, stream: AsyncGenerator[Chunk, None], chunk: Chunk | None, choices: Sequence[Choice], send: Send
    ) -> None:
        """The hot path: one write for each response from Triton, however many tokens it holds."""
        running = dict(enumerate(choices))
        with rename_structured_outputs(self._batch.source):
            while chunk is not None:
                events = []
                for tokens, delta in await offload(chunk_size(chunk), _deltas, chunk, running):
                    self._usage.output_tokens += tokens
                    if delta:
                        events.append(self._batch.envelope.event(delta, self._usage))
                if events:
                    await send({"type": "http.response.body", "body": b"".join(events), "more_body": True})
                chunk = await anext(stream, None)
        if running:
            raise ended_early()


def _deltas(chunk: Chunk, running: dict[int, Choice]) -> list[tuple[int, bytes | None]]:
    """For each running sample, how many tokens are new and its encoded delta."""
    deltas = []
    for index, sample in enumerate(chunk.samples):
        if (choice := running.get(index)) is not None:
            if sample.finish_reason:
                del running[index]
            delta = choice.delta(sample)
            deltas.append((sample.num_tokens, None if delta is None else encode(delta)))
    return deltas
