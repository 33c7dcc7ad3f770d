"""`/tokenize` and `/detokenize`, in vLLM's form. Only the model has the tokenizer."""

from msgspec import Raw
from starlette.responses import Response

from bulkhead import limits, values
from bulkhead.client import Chunk, Request
from bulkhead.errors import InvalidArgument
from bulkhead.gateway import fields
from bulkhead.gateway.chat import pipeline
from bulkhead.gateway.incoming import Incoming
from bulkhead.gateway.offload import encode_request, offload
from bulkhead.gateway.openai import chat
from bulkhead.gateway.replies import chunk_size, json_response

TOKENIZE_KEYS = {*chat.PROMPT_KEYS, "prompt", "add_special_tokens", "return_token_strs"}
DETOKENIZE_KEYS = {"tokens"}


async def tokenize(incoming: Incoming) -> Response:
    body = incoming.body
    if ("prompt" in body) == ("messages" in body):
        raise InvalidArgument("give either prompt or messages")
    options = {
        "add_special_tokens": fields.flag(body, "add_special_tokens", "prompt" in body),
        "token_names": fields.flag(body, "return_token_strs"),
    }
    if "messages" in body:
        request = await offload(incoming.size, chat.read_request, incoming)
        answer = await pipeline.tokenize(incoming, request, **options)
    else:
        for key in body.keys() & chat.PROMPT_KEYS - {"add_generation_prompt"}:
            raise InvalidArgument(f"{key} goes with messages, not with prompt; remove it")
        prompt = fields.read_text("prompt", body["prompt"])
        limits.utf8_size(prompt, "prompt", limits.MAX_PROMPT_BYTES)
        answer = await _ask(incoming, prompt, options)
    found = {
        "count": len(answer.token_ids),
        "max_model_len": incoming.card.max_model_len,
        "tokens": answer.token_ids,
        "token_strs": Raw(answer.text) if options["token_names"] else None,
    }
    return await offload(chunk_size(answer), json_response, found)


async def detokenize(incoming: Incoming) -> Response:
    tokens = incoming.body.get("tokens")
    if not isinstance(tokens, list) or await offload(
        incoming.size, lambda: bool(set(map(type, tokens)) - {int})
    ):
        raise values.wrong("tokens", "a list of token ids", tokens)
    return json_response({"prompt": (await _ask(incoming, tokens, {})).text if tokens else ""})


async def _ask(incoming: Incoming, prompt: str | list[int], options: dict[str, bool]) -> Chunk:
    request = Request(prompt, stream=False, model=incoming.target.model, tokenize=options)
    return await incoming.client.generate(await offload(incoming.size, encode_request, request))
