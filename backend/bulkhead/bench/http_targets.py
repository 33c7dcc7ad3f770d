"""Servers that stream over HTTP: the OpenAI-style completions route, and llama-server's own."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from time import perf_counter
from typing import Any

import aiohttp

from bulkhead.bench.target import BenchRequest, RawResponses, Reply
from bulkhead.errors import Unavailable

_MAX_ANSWER_BYTES = 256 << 20
_SHOWN_BYTES = 300
Events = Iterator[tuple[float, Any]]


class _HttpTarget(ABC):
    def __init__(self, url: str, key: str | None) -> None:
        self._url = url
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        # llama-server gives each open connection a thread, and closes one that has streamed.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        # The load generator sets the deadline.
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
            self._session = session
            yield

    async def send(self, encoded: bytes, responses: RawResponses) -> None:
        post = self._session.post(self._url, data=encoded, headers=self._headers, allow_redirects=False)
        try:
            async with post as response:
                if response.status != 200:
                    body = (await response.content.read(_SHOWN_BYTES)).decode(errors="replace")
                    raise Unavailable(f"{self._url} answered {response.status}: {body}")
                async for data in response.content.iter_any():
                    responses.append((perf_counter(), data))
                    if response.content.total_bytes > _MAX_ANSWER_BYTES:
                        raise Unavailable(
                            f"{self._url} sent more than {_MAX_ANSWER_BYTES >> 20} MiB in one answer"
                        )
        except (aiohttp.ClientError, ValueError) as error:
            raise Unavailable(f"the call to {self._url} failed: {error}") from None

    def decode(self, responses: RawResponses) -> Reply:
        try:
            return self._count(_events(responses))
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise Unavailable(f"{self._url} does not speak this protocol: {error!r}") from None

    @abstractmethod
    def _count(self, events: Events) -> Reply: ...


class OpenAiTarget(_HttpTarget):
    def __init__(self, address: str, model: str = "llm", key: str | None = None) -> None:
        super().__init__(f"{address.rstrip('/').removesuffix('/v1')}/v1/completions", key)
        self._model = model

    def encode(self, request: BenchRequest) -> bytes:
        body = {"model": self._model, "prompt": request.prompt, **request.sampling(), "stream": True}
        return json.dumps(body | {"stream_options": {"include_usage": True}}).encode()

    def _count(self, events: Events) -> Reply:
        reply, usage, ended = Reply(), None, None
        for time, event in events:
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                ended = time
                if choice.get("text") and reply.times[-1:] != [time]:
                    reply.times.append(time)
        if not usage:
            raise Unavailable(f"{self._url} reported no usage, so its tokens cannot be counted")
        reply.prompt_tokens = int(usage["prompt_tokens"])
        reply.answer_tokens = int(usage["completion_tokens"])
        # The last tokens may have no text.
        if ended is not None and reply.times[-1:] != [ended] and len(reply.times) < reply.answer_tokens:
            reply.times.append(ended)
        return reply


class LlamaTarget(_HttpTarget):
    def __init__(self, address: str, key: str | None = None) -> None:
        super().__init__(f"{address.rstrip('/')}/completion", key)

    def encode(self, request: BenchRequest) -> bytes:
        body = {
            "prompt": request.prompt,
            "n_predict": request.answer_tokens,
            "ignore_eos": True,
            "stream": True,
            "cache_prompt": False,
            "temperature": request.temperature,
        }
        if request.temperature:
            # By default it also applies top_k and min_p, and the temperature only after top_p.
            body |= {"top_p": request.top_p, "samplers": ["temperature", "top_p"]}
        else:
            # Its other samplers then have one candidate to look at.
            body |= {"top_k": 1}
        return json.dumps(body).encode()

    def _count(self, events: Events) -> Reply:
        reply = Reply()
        for time, event in events:
            reply.add(time, int(event["tokens_predicted"]) - reply.answer_tokens)
            reply.prompt_tokens = int(event["tokens_evaluated"])
        return reply


def _events(responses: RawResponses) -> Events:
    """Each server-sent event, with the time at which its last byte came."""
    rest = b""
    for time, data in responses:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            name, _, text = line.partition(b":")
            if name not in (b"data", b"error") or text.strip() == b"[DONE]":
                continue
            event = json.loads(text)
            if name == b"error" or event.get("error"):
                raise Unavailable(f"the server said: {text[:_SHOWN_BYTES].decode(errors='replace').strip()}")
            yield time, event
