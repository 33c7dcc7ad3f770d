"""`/v1/completions`."""

import json
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from bulkhead import limits, values
from bulkhead.client import AsyncClient, Chunk, Request, Sample
from bulkhead.errors import InvalidArgument
from bulkhead.gateway import fields
from bulkhead.gateway.api_errors import prefix_batch_index
from bulkhead.gateway.fields import Body
from bulkhead.gateway.incoming import Incoming
from bulkhead.gateway.offload import encode_request, offload
from bulkhead.gateway.openai import logprobs
from bulkhead.gateway.openai.batches import Batch, reply
from bulkhead.gateway.openai.envelope import Envelope
from bulkhead.gateway.replies import check_size

KEYS = {*fields.GENERATION_KEYS, "prompt", "echo", "logprobs"}
NO_OP_VALUES: fields.NoOpValues = {"add_special_tokens": (True,)}
MAX_PROMPTS = 256
_DEFAULT_MAX_TOKENS = 16
_MAX_COPIED_BYTES = 8 << 20
_MAX_FIRST_TOKEN_CHARS = 256


async def complete(incoming: Incoming) -> Response:
    client, target, body, size = incoming.client, incoming.target, incoming.body, incoming.size
    prompts = await offload(size, fields.read_prompts, "prompt", body.get("prompt"), MAX_PROMPTS)
    sampling = fields.read_sampling(body, target)
    source = None
    if (schema := fields.read_answer_schema(body)) is not None:
        source = fields.constrain(sampling, {"json": schema}, "response_format")
    # Each prompt's request carries a copy of the sampling parameters.
    copied = len(prompts) * len(await offload(size, json.dumps, sampling)) if len(prompts) > 1 else 0
    if copied > _MAX_COPIED_BYTES:
        raise InvalidArgument(
            f"the sampling parameters, once for each prompt, are over {_MAX_COPIED_BYTES:,} bytes; "
            "send fewer prompts at a time"
        )
    echo = fields.flag(body, "echo")
    returns = incoming.card.offered("num_cached_tokens")
    if shows_ids := fields.flag(body, "return_token_ids"):
        returns += ["token_ids", "input_token_ids"]
    if wants_logprobs := body.get("logprobs", False) is not False:
        top = values.integer(0, limits.MAX_LOGPROBS)("logprobs", body["logprobs"])
        scored = ["logprobs", "prompt_logprobs"] if echo else ["logprobs"]
        returns += scored
        sampling |= dict.fromkeys(scored, top)
        if echo and "truncate_prompt_tokens" in sampling:
            returns.append("first_prompt_token")
    # This is how a text is scored. The model makes one token at least, which is then dropped.
    if prompt_only := echo and body.get("max_tokens") == 0:
        sampling["max_tokens"] = 1
    sampling = fields.with_defaults(sampling, incoming.card, _DEFAULT_MAX_TOKENS)
    stream = fields.flag(body, "stream")
    envelope = Envelope("cmpl", "text_completion", target.id, body)
    requests = [Request(prompt, sampling, stream, returns, target.model) for prompt in prompts]
    requests = await offload(size + copied, _encode_each, requests)

    echoed = 0

    async def choices(number: int, first: Chunk) -> list[_CompletionChoice]:
        nonlocal echoed
        prompt_echo = None
        if echo:
            positions = [position for position in first.prompt_logprobs or () if position]
            text = await _prompt_text(client, requests[number])
            echoed += len(text) * len(first.samples)
            check_size(echoed)
            # A prompt of token ids is echoed after truncation, so its first token needs no search.
            first_prompt_token = first.first_prompt_token if isinstance(prompts[number], str) else None
            prompt_echo = _Echo(text, positions, first_prompt_token)
        if prompt_only:
            for sample in first.samples:
                sample.text, sample.num_tokens, sample.logprobs, sample.finish_reason = "", 0, [], "length"
                sample.token_ids = []
        n = len(first.samples)
        return [
            _CompletionChoice(
                number * n + index, wants_logprobs, prompt_echo, shows_ids, first.input_token_ids
            )
            for index in range(n)
        ]

    return await reply(client, Batch(envelope, requests, choices, source))


def _encode_each(requests: list[Request]) -> list[Request]:
    encoded = []
    for number, request in enumerate(requests):
        with prefix_batch_index("prompt", number, len(requests)):
            encoded.append(encode_request(request))
    return encoded


@dataclass(frozen=True, slots=True)
class _Echo:
    text: str
    positions: list[logprobs.Position]
    """From the second token on."""
    first_prompt_token: str | None
    """The first token's text, which the model reports if it may have truncated the prompt."""

    def first_token(self) -> tuple[str, int]:
        """Its text and its offset. A start token that the tokenizer has added has no text."""
        rest = "".join(logprobs.token_texts(self.positions))
        if self.first_prompt_token is not None:
            token = self.first_prompt_token if self.first_prompt_token.strip(" \ufffd") in self.text else ""
            return token, max(len(self.text) - len(token + rest), 0)
        # It is the text that precedes the other tokens. Only non-ASCII characters span tokens.
        whole, broken, _ = rest.partition("\ufffd")
        if not broken:
            return self.text[: max(self.text.rfind(whole), 0)], 0
        for length in range(_MAX_FIRST_TOKEN_CHARS):
            end = length + len(whole)
            if not self.text[end : end + 1].isascii() and self.text.startswith(whole, length):
                return self.text[:length], 0
        return "", 0


class _CompletionChoice:
    def __init__(
        self,
        index: int,
        wants_logprobs: bool,
        echo: _Echo | None,
        shows_ids: bool,
        prompt_ids: list[int] | None,
    ) -> None:
        self._shows_ids, self._prompt_ids = shows_ids, prompt_ids
        self._index, self._wants_logprobs, self._echo = index, wants_logprobs, echo
        self._offset = 0

    def full(self, sample: Sample) -> Body:
        text, positions, scores = sample.text, sample.logprobs, None
        echo, self._echo = self._echo, None
        if echo:
            text, positions = echo.text + text, echo.positions + positions
        if self._wants_logprobs:
            first, self._offset = echo.first_token() if echo else (None, self._offset)
            scores = logprobs.for_completion(positions, self._offset, first)
            self._offset += sum(map(len, scores["tokens"]))
        choice = {
            "index": self._index,
            "text": text,
            "logprobs": scores,
            "finish_reason": sample.finish_reason,
        }
        if self._shows_ids:
            choice |= {"token_ids": sample.token_ids, "prompt_token_ids": self._prompt_ids}
            self._prompt_ids = None
        return choice

    def delta(self, sample: Sample) -> Body | None:
        has_news = sample.text or sample.logprobs or sample.finish_reason or sample.token_ids
        return self.full(sample) if has_news else None


class _EchoRequest(Request):
    def message(self, model: str) -> Any:
        message = super().message(model)
        at = [tensor.name for tensor in message.inputs].index("exclude_input_in_output")
        message.raw_input_contents[at] = b"\0"
        return message


async def _prompt_text(client: AsyncClient, request: Request) -> str:
    """Only the model has the tokenizer. It has just seen these tokens, so they come from its cache."""
    if isinstance(request.prompt, str):
        return request.prompt
    kept = ("lora_name", "truncate_prompt_tokens", "priority", "cache_salt")
    sampling = {key: request.sampling[key] for key in kept if key in request.sampling}
    sampling |= {"max_tokens": 1, "detokenize": False}
    return (await client.generate(_EchoRequest(request.prompt, sampling, False, (), request.model))).text
