"""Embeddings, scores and classes of many texts. Each text is a request, and the server batches them."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import msgspec

from bulkhead.client.answer import Answer
from bulkhead.client.request import Request
from bulkhead.errors import BulkheadError, error_for
from bulkhead.prompts import TextPair, as_prompts
from bulkhead.tasks import PoolingTask, Ranked, one_query, ranking, read_top_n, text_pairs

if TYPE_CHECKING:
    from bulkhead.client.sync import Call

MAX_OPEN = 64
"""Enough to fill the model's steps, and few enough that another client's text soon has its turn."""

Text = str | Sequence[int] | TextPair
Texts = Text | Iterable[Text]


def _requests(task: PoolingTask, texts: Texts, model: str | None, params: dict[str, Any]) -> list[Request]:
    return [Request(text, params, model=model, task=task) for text in as_prompts(texts)]


def _vector(answer: Answer) -> list[float]:
    return msgspec.json.decode(answer.text, type=list[float])


@contextmanager
def _naming(index: int, total: int) -> Iterator[None]:
    try:
        yield
    except BulkheadError as error:
        if total == 1 or not error.reason.startswith("the prompt"):
            raise
        raise error_for(error.code, f"prompt {index}: {error.reason}") from None


class PoolingCalls:
    """As the methods of `Engine`. `params` are the request's `pooling_params`, such as `dimensions`."""

    def submit(self, request: Request) -> "Call":
        raise NotImplementedError

    def embed(self, texts: Texts, *, model: str | None = None, **params: Any) -> list[list[float]]:
        return self._pool(_requests("embed", texts, model, params))

    def classify(self, texts: Texts, *, model: str | None = None, **params: Any) -> list[list[float]]:
        return self._pool(_requests("classify", texts, model, params))

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        model: str | None = None,
        **params: Any,
    ) -> list[float]:
        return [
            each[0] for each in self._pool(_requests("score", text_pairs(queries, documents), model, params))
        ]

    def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, **options: Any
    ) -> list[Ranked]:
        count = read_top_n(top_n)
        return ranking(self.score(one_query(query), documents, **options), count)

    def _pool(self, requests: list[Request]) -> list[list[float]]:
        calls = deque(map(self.submit, requests[:MAX_OPEN]))
        vectors = []
        try:
            for index in range(len(requests)):
                with _naming(index, len(requests)):
                    vectors.append(_vector(calls.popleft().result()))
                calls += map(self.submit, requests[index + MAX_OPEN : index + MAX_OPEN + 1])
        finally:
            for call in calls:
                call.cancel()
        return vectors


class AsyncPoolingCalls:
    """The same for asyncio."""

    async def generate(self, request: Request) -> Answer:
        raise NotImplementedError

    async def embed(self, texts: Texts, *, model: str | None = None, **params: Any) -> list[list[float]]:
        return await self._pool(_requests("embed", texts, model, params))

    async def classify(self, texts: Texts, *, model: str | None = None, **params: Any) -> list[list[float]]:
        return await self._pool(_requests("classify", texts, model, params))

    async def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        model: str | None = None,
        **params: Any,
    ) -> list[float]:
        return [
            each[0]
            for each in await self._pool(_requests("score", text_pairs(queries, documents), model, params))
        ]

    async def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, **options: Any
    ) -> list[Ranked]:
        count = read_top_n(top_n)
        return ranking(await self.score(one_query(query), documents, **options), count)

    async def _pool(self, requests: list[Request]) -> list[list[float]]:
        vectors: list[list[float]] = [[] for _ in requests]
        waiting = enumerate(requests)

        async def work() -> None:
            for index, request in waiting:
                with _naming(index, len(requests)):
                    vectors[index] = _vector(await self.generate(request))

        try:
            async with asyncio.TaskGroup() as group:
                for _ in requests[:MAX_OPEN]:
                    group.create_task(work())
        except* BulkheadError as errors:
            raise errors.exceptions[0] from None
        return vectors
