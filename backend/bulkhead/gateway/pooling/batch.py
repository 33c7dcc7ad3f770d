"""Sends each of a body's texts to the model as a request of its own."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from bulkhead import values
from bulkhead.client import Request
from bulkhead.client.pooling import MAX_OPEN, Text
from bulkhead.errors import Unsupported
from bulkhead.gateway.api_errors import prefix_batch_index
from bulkhead.gateway.fields import Body, NoOpValues
from bulkhead.gateway.incoming import Incoming
from bulkhead.gateway.offload import encode_request, offload
from bulkhead.tasks import POOLING_KEYS, PoolingTask

T = TypeVar("T")

MAX_INPUTS = 2048
NO_OP_VALUES: NoOpValues = {"add_special_tokens": (True,), "truncation_side": ("right",)}


@dataclass(frozen=True)
class Pooled(Generic[T]):
    results: list[T]
    tokens: int

    @property
    def usage(self) -> Body:
        return {"prompt_tokens": self.tokens, "total_tokens": self.tokens}


async def pool(
    incoming: Incoming, task: PoolingTask, key: str, texts: Sequence[Text], read: Callable[[str], T]
) -> Pooled[T]:
    """`key` names the texts in errors, and `read` takes the JSON list that the model gives for one."""
    target, body = incoming.target, incoming.body
    if target.adapter is not None:
        gives = "embeddings" if task == "embed" else "scores"
        raise Unsupported(f"an adapter gives no {gives}; name the model {values.show(target.model)}")
    params = {name: body[name] for name in POOLING_KEYS if name in body}
    results: dict[int, T] = {}
    waiting, tokens = enumerate(texts), 0

    async def work() -> None:
        nonlocal tokens
        for index, text in waiting:
            # One at a time, since each holds a copy of the query.
            request = await offload(
                incoming.size, encode_request, Request(text, params, model=target.model, task=task)
            )
            with prefix_batch_index(key, index, len(texts)):
                answer = await incoming.client.generate(request)
            tokens += answer.num_input_tokens
            results[index] = read(answer.text)

    async with asyncio.TaskGroup() as group:
        for _ in texts[:MAX_OPEN]:
            group.create_task(work())
    return Pooled([results[index] for index in range(len(texts))], tokens)
