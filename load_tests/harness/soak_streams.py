"""A soak's load: streams of the `openai` client, each compared with its answer before the first fault."""

import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self

import openai

STREAMS = 8


class Streams:
    """Inside, each of them sends one request after another. The client itself retries nothing."""

    def __init__(self, address: str, rng: random.Random, tokens: int, timeout_s: float) -> None:
        self._client = openai.OpenAI(
            base_url=f"http://{address}/v1",
            api_key="none",
            max_retries=0,
            timeout=timeout_s,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self._requests = [_request(rng, index, tokens) for index in range(2 * STREAMS)]
        self._pool = ThreadPoolExecutor(STREAMS)
        self._undisturbed = list(self._pool.map(self._complete, self._requests))
        self._stopping = threading.Event()
        self._may_send = threading.Event()
        self._may_send.set()
        self.finished = [0] * STREAMS
        self.problems: list[str] = []

    def __enter__(self) -> Self:
        self._running = [self._pool.submit(self._keep_streaming, stream) for stream in range(STREAMS)]
        return self

    def __exit__(self, error: object, *rest: object) -> None:
        self._stopping.set()
        self._may_send.set()
        if error is None:
            for stream in self._running:
                stream.result()
        self._pool.shutdown(wait=False)
        self._client.close()

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Inside, no new request is sent."""
        self._may_send.clear()
        try:
            yield
        finally:
            self._may_send.set()

    def _keep_streaming(self, stream: int) -> None:
        index = stream
        while self._may_send.wait() and not (self._stopping.is_set() or self.problems):
            index = (index + STREAMS + 1) % len(self._requests)
            try:
                if self._complete(self._requests[index]) != self._undisturbed[index]:
                    self.problems.append(f"request {index} got another answer")
            except Exception as error:
                self.problems.append(f"a stream was lost: {error!r}")
            self.finished[stream] += 1

    def _complete(self, request: dict[str, Any]) -> list[tuple[str, list[int], str | None]]:
        """Each sample's text, tokens and reason for ending."""
        samples: list[tuple[str, list[int], str | None]] = [("", [], None)] * request["n"]
        for chunk in self._client.completions.create(model="llm", stream=True, **request):
            for choice in chunk.choices:
                text, tokens, reason = samples[choice.index]
                tokens = tokens + (choice.token_ids or [])
                samples[choice.index] = text + choice.text, tokens, choice.finish_reason or reason
        return samples


def _request(rng: random.Random, index: int, tokens: int) -> dict[str, Any]:
    """Every second one samples from a seed, and every fourth has two samples."""
    choice = {"seed": index, "repetition_penalty": 1.1} if index % 2 else {"temperature": 0}
    return {
        "prompt": rng.choices(range(200), k=rng.randint(4, 48)),
        "max_tokens": rng.randint(tokens // 2, tokens),
        "n": 2 if index % 4 == 3 else 1,
        "extra_body": {"ignore_eos": True, "return_token_ids": True, **choice},
    }
