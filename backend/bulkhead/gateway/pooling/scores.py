"""`/v1/rerank` as Cohere and Jina have it, and vLLM's `/v1/score`."""

import time
import uuid

import msgspec
from starlette.responses import Response

from bulkhead import limits
from bulkhead.errors import InvalidArgument
from bulkhead.gateway import fields
from bulkhead.gateway.incoming import Incoming
from bulkhead.gateway.offload import offload
from bulkhead.gateway.pooling import batch
from bulkhead.gateway.replies import json_response
from bulkhead.prompts import TextPair
from bulkhead.tasks import one_query, ranking, read_top_n, text_pairs

_OPTIONS = {"use_activation", "truncate_prompt_tokens", "max_tokens_per_doc"}
# vLLM has renamed these twice.
_PAIR_KEYS = (("text_1", "text_2"), ("queries", "documents"), ("data_1", "data_2"))
RERANK_KEYS = {"query", "documents", "top_n", "return_documents", *_OPTIONS}
SCORE_KEYS = {*(key for keys in _PAIR_KEYS for key in keys), *_OPTIONS}
NO_OP_VALUES: fields.NoOpValues = {
    **batch.NO_OP_VALUES,
    "encoding_format": ("float",),
    "max_chunks_per_doc": (1,),
    "rank_fields": (["text"],),
    "return_embeddings": (False,),
    "truncation": (True,),
}


async def rerank(incoming: Incoming) -> Response:
    incoming.require("score")
    body = incoming.body
    top_n, echo = read_top_n(body.get("top_n")), fields.flag(body, "return_documents", True)
    query = one_query(body.get("query"))
    pairs = await offload(incoming.size, _pairs, query, body.get("documents"), ("query", "documents"))
    pooled = await batch.pool(incoming, "score", "documents", pairs, _score)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": pairs[index].second}} if echo else {})
        for index, score in ranking(pooled.results, top_n)
    ]
    answer = {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": incoming.target.id,
        "results": results,
        "usage": pooled.usage,
    }
    return await offload(incoming.size, json_response, answer)


async def score(incoming: Incoming) -> Response:
    incoming.require("score")
    body = incoming.body
    given = [keys for keys in _PAIR_KEYS if body.keys() & keys]
    if len(given) != 1:
        raise InvalidArgument("the body needs either text_1 and text_2, or queries and documents")
    keys = given[0]
    pairs = await offload(incoming.size, _pairs, body.get(keys[0]), body.get(keys[1]), keys)
    pooled = await batch.pool(incoming, "score", keys[1], pairs, _score)
    data = [{"index": index, "object": "score", "score": each} for index, each in enumerate(pooled.results)]
    return list_response("score", incoming, data, pooled.usage)


def list_response(kind: str, incoming: Incoming, data: list[fields.Body], usage: fields.Body) -> Response:
    head = {"id": f"{kind}-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
    return json_response(
        head | {"model": incoming.target.id, "data": data, "usage": usage | {"completion_tokens": 0}}
    )


def _pairs(queries: object, documents: object, keys: tuple[str, str]) -> list[TextPair]:
    if isinstance(documents, list):
        if len(documents) > batch.MAX_INPUTS:
            raise InvalidArgument(
                f"{keys[1]} has {len(documents):,} entries and the limit is {batch.MAX_INPUTS:,}; split it"
            )
        # Cohere's first API and Jina's take a document as an object too.
        documents = [each.get("text") if isinstance(each, dict) else each for each in documents]
    pairs = text_pairs(queries, documents, keys)
    # The model gets the query once for each document.
    if sum(len(pair.first) for pair in pairs) > limits.MAX_REPEATED_QUERY_CHARS:
        raise InvalidArgument(
            f"{keys[0]} is too long for {len(pairs):,} documents: its length times their number may be "
            f"{limits.MAX_REPEATED_QUERY_CHARS:,} characters"
        )
    return pairs


def _score(text: str) -> float:
    return msgspec.json.decode(text, type=tuple[float])[0]
