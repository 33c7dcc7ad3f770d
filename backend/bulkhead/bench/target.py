"""What the load generator needs from each protocol.

The client shares its cores with the server. So requests are encoded before the clock starts and responses
decoded after it stops, and in between every protocol does the same: note the time, and keep the bytes.
"""

import random
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

RawResponses = list[tuple[float, Any]]
"""One request's responses, undecoded, each with its `time.perf_counter` at arrival."""


@dataclass(frozen=True, slots=True)
class BenchRequest:
    """A streamed request that ignores the end-of-sequence token. Ids make its length exact."""

    prompt: list[int]
    answer_tokens: int
    temperature: float = 0
    top_p: float = 1

    def sampling(self) -> dict[str, Any]:
        """Under the OpenAI-style API's names, which are also the engine's."""
        cut = {"top_p": self.top_p} if self.temperature else {}
        return {"max_tokens": self.answer_tokens, "temperature": self.temperature, "ignore_eos": True, **cut}


@dataclass(slots=True)
class Reply:
    """The counts are the server's own. A response may hold any number of tokens."""

    times: list[float] = field(default_factory=list)
    """When each response that held tokens arrived."""
    first_tokens: int = 1
    """How many the first of them held, where the protocol tells."""
    prompt_tokens: int = 0
    answer_tokens: int = 0

    def add(self, time: float, tokens: int) -> None:
        if tokens > 0:
            if not self.times:
                self.first_tokens = tokens
            self.times.append(time)
            self.answer_tokens += tokens


class Target(Protocol):
    """`send` and `decode` raise a `BulkheadError` for a request that failed."""

    def connect(self) -> AbstractAsyncContextManager[object]: ...
    def encode(self, request: BenchRequest) -> Any: ...
    async def send(self, encoded: Any, responses: RawResponses) -> None: ...
    def decode(self, responses: RawResponses) -> Reply: ...


def random_requests(
    rng: random.Random, count: int, prompt_tokens: int, answer_tokens: int, vocab_size: int
) -> list[BenchRequest]:
    # Many vocabularies start with their control tokens.
    ids = range(vocab_size // 100, vocab_size)
    return [BenchRequest(rng.choices(ids, k=prompt_tokens), answer_tokens) for _ in range(count)]
