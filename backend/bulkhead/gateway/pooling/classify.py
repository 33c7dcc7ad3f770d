"""vLLM's `/classify`."""

from functools import partial

import msgspec
from starlette.responses import Response

from bulkhead.gateway import fields
from bulkhead.gateway.incoming import Incoming
from bulkhead.gateway.offload import offload
from bulkhead.gateway.pooling import batch
from bulkhead.gateway.pooling.scores import list_response

KEYS = {"input", "use_activation", "truncate_prompt_tokens"}
NO_OP_VALUES = batch.NO_OP_VALUES


async def classify(incoming: Incoming) -> Response:
    incoming.require("classify")
    texts = await offload(
        incoming.size, fields.read_prompts, "input", incoming.body.get("input"), batch.MAX_INPUTS
    )
    pooled = await batch.pool(incoming, "classify", "input", texts, partial(_entry, incoming.card.labels))
    data = [{"index": index} | entry for index, entry in enumerate(pooled.results)]
    return list_response("classify", incoming, data, pooled.usage)


def _entry(labels: list[str], text: str) -> fields.Body:
    probs = msgspec.json.decode(text, type=list[float])
    return {"label": labels[probs.index(max(probs))], "probs": msgspec.Raw(text), "num_classes": len(probs)}
