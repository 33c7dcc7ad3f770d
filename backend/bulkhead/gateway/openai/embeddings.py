"""`/v1/embeddings`."""

import base64
import struct

import msgspec
from starlette.responses import Response

from bulkhead import values
from bulkhead.errors import Unsupported
from bulkhead.gateway import fields
from bulkhead.gateway.incoming import Incoming
from bulkhead.gateway.offload import offload
from bulkhead.gateway.pooling import batch
from bulkhead.gateway.replies import json_response

KEYS = {"input", "dimensions", "encoding_format", "truncate_prompt_tokens"}
NO_OP_VALUES: fields.NoOpValues = {
    **batch.NO_OP_VALUES,
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "truncation_side": ("right", "left"),
}


async def embed(incoming: Incoming) -> Response:
    """The model itself refuses if it cannot embed, since it knows why."""
    body = incoming.body
    prompts = await offload(incoming.size, fields.read_prompts, "input", body.get("input"), batch.MAX_INPUTS)
    encoding = values.one_of("float", "base64")("encoding_format", body.get("encoding_format", "float"))
    if "dimensions" in body:
        body["dimensions"] = values.integer(1)("dimensions", body["dimensions"])
    if "truncate_prompt_tokens" in body and body.get("truncation_side") == "left":
        raise Unsupported("truncation_side is not supported; a text is cut where its tokenizer says")
    pooled = await batch.pool(
        incoming, "embed", "input", prompts, msgspec.Raw if encoding == "float" else _to_base64
    )
    data = [{"object": "embedding", "index": at, "embedding": each} for at, each in enumerate(pooled.results)]
    return json_response({"object": "list", "data": data, "model": incoming.target.id, "usage": pooled.usage})


def _to_base64(text: str) -> str:
    vector = msgspec.json.decode(text, type=list[float])
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
