"""`/v1/chat/completions`."""

from msgspec import Raw
from msgspec.json import encode
from starlette.responses import Response

from bulkhead import limits, values
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.gateway import fields
from bulkhead.gateway.api_errors import ApiError
from bulkhead.gateway.chat import pipeline
from bulkhead.gateway.chat.events import Delta, Started
from bulkhead.gateway.chat.request import ChatRequest, read_budget, read_effort, read_turns
from bulkhead.gateway.fields import Body
from bulkhead.gateway.incoming import Incoming
from bulkhead.gateway.offload import offload
from bulkhead.gateway.openai import logprobs
from bulkhead.gateway.openai.envelope import Envelope
from bulkhead.gateway.replies import Usage
from bulkhead.gateway.tools.pieces import CallStart, Piece, Reasoning, Text
from bulkhead.gateway.tools.plan import ReasoningRequest

PROMPT_KEYS = {"messages", "tools", "tool_choice", "chat_template_kwargs", "reasoning_effort"}
PROMPT_KEYS |= {"continue_final_message", "add_generation_prompt"}
KEYS = {*fields.GENERATION_KEYS, *PROMPT_KEYS, "max_completion_tokens", "logprobs", "top_logprobs"}
KEYS |= {"parallel_tool_calls", "include_reasoning", "thinking_token_budget"}
NO_OP_VALUES: fields.NoOpValues = {"add_special_tokens": (False,)}

_role = values.one_of("system", "user", "assistant", "tool", developer="system", ipython="tool")


async def chat(incoming: Incoming) -> Response:
    request = await offload(incoming.size, read_request, incoming)
    return await pipeline.answer(incoming, request, _ChatCompletion(incoming, request))


def read_request(incoming: Incoming) -> ChatRequest:
    body = incoming.body
    messages = _read_messages(body.get("messages"))
    sampling = fields.read_sampling(body, incoming.target)
    if (max_tokens := _read_max_tokens(body)) is not None:
        sampling["max_tokens"] = max_tokens
    outputs = ["token_ids", "input_token_ids"] if fields.flag(body, "return_token_ids") else []
    if (top := _read_top_logprobs(body)) is not None:
        sampling["logprobs"] = top
        outputs.append("logprobs")
    effort = read_effort("reasoning_effort", body["reasoning_effort"]) if "reasoning_effort" in body else None
    return ChatRequest(
        messages=messages,
        sampling=sampling,
        tool_fields=body,
        answer_schema=fields.read_answer_schema(body),
        reasoning=ReasoningRequest(
            effort, budget=read_budget(body), separate=fields.flag(body, "include_reasoning")
        ),
        template_kwargs=body.get("chat_template_kwargs"),
        continue_final_message=_read_continuation(body),
        stream=fields.flag(body, "stream"),
        outputs=outputs,
    )


def _read_messages(value: object) -> list[Body]:
    """The model checks their contents."""
    messages = []
    for key, raw in read_turns("messages", value):
        message = raw | {"role": _role(f"{key}.role", raw.get("role"))}
        # Templates treat the key's presence as a call, even if it is empty.
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        messages.append(message)
    return messages


def _read_continuation(body: Body) -> bool:
    continues = fields.flag(body, "continue_final_message")
    if fields.flag(body, "add_generation_prompt", not continues) != continues:
        return continues
    if continues:
        raise InvalidArgument("continue_final_message and add_generation_prompt cannot both be true")
    raise Unsupported(
        "add_generation_prompt is false only with continue_final_message; remove it, or set it to true"
    )


def _read_max_tokens(body: Body) -> int | None:
    read = values.integer(1, values.INT64_MAX)
    given = {read(key, body[key]) for key in ("max_completion_tokens", "max_tokens") if key in body}
    if len(given) > 1:
        raise InvalidArgument("max_tokens and max_completion_tokens differ; give one")
    return given.pop() if given else None


def _read_top_logprobs(body: Body) -> int | None:
    top = values.integer(0, limits.MAX_LOGPROBS)("top_logprobs", body.get("top_logprobs", 0))
    if fields.flag(body, "logprobs"):
        return top
    if top:
        raise InvalidArgument("top_logprobs needs logprobs to be true")
    return None


class _ChatCompletion:
    def __init__(self, incoming: Incoming, request: ChatRequest) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._envelope = Envelope("chatcmpl", kind, incoming.target.id, incoming.body)
        self._stream, self._top = request.stream, request.sampling.get("logprobs")
        self._shows_ids = "token_ids" in request.outputs
        self._shows_reasoning = fields.flag(incoming.body, "include_reasoning", True)
        self._usage = Usage()
        self._prompt: Body = {}
        """What only the first event has."""
        self._roles_sent: set[int] = set()
        self._choices: list[Raw] = []

    def start(self, started: Started) -> bytes:
        self._usage = started.usage
        if self._shows_ids:
            self._prompt = {"prompt_token_ids": started.prompt_token_ids}
        return b""

    def advance(self, delta: Delta) -> bytes:
        said = self._fields_of(delta.pieces)
        if not self._stream:
            self._choices.append(Raw(self._choice(delta, "message", _message(said))))
            return b""
        if not (said or delta.finish_reason or delta.sample.logprobs or delta.sample.token_ids):
            return b""
        # The role has no event of its own, which a load generator would time as the first token.
        if delta.index not in self._roles_sent:
            self._roles_sent.add(delta.index)
            said = {"role": "assistant", "content": None if "tool_calls" in said else ""} | said
        prompt, self._prompt = self._prompt, {}
        return self._envelope.event(self._choice(delta, "delta", said), self._usage, prompt)

    def end(self, usage: Usage) -> bytes:
        return self._envelope.last_events(usage)

    def whole(self) -> Body:
        return self._envelope.whole(self._choices, self._usage) | self._prompt

    def fail(self, error: ApiError) -> bytes:
        return error.event()

    def _fields_of(self, pieces: list[Piece]) -> Body:
        said: Body = {}
        calls: dict[int, Body] = {}
        for piece in pieces:
            if isinstance(piece, Text):
                said["content"] = said.get("content", "") + piece.text
            elif isinstance(piece, Reasoning):
                # vLLM's name, and DeepSeek's, which most libraries read.
                if self._shows_reasoning:
                    said["reasoning"] = said["reasoning_content"] = said.get("reasoning", "") + piece.text
            elif isinstance(piece, CallStart):
                function = {"name": piece.name, "arguments": ""}
                calls[piece.index] = {"id": piece.id, "type": "function", "function": function}
            else:
                calls.setdefault(piece.index, {"function": {"arguments": ""}})
                calls[piece.index]["function"]["arguments"] += piece.text
        if calls:
            said["tool_calls"] = [
                {"index": at} | call if self._stream else call for at, call in calls.items()
            ]
        return said

    def _choice(self, delta: Delta, key: str, content: Body) -> bytes:
        scores = None if self._top is None else logprobs.for_chat(delta.sample.logprobs, self._top)
        choice = {
            "index": delta.index,
            key: content,
            "logprobs": scores,
            "finish_reason": delta.finish_reason,
        }
        if self._shows_ids:
            choice["token_ids"] = delta.sample.token_ids
        return encode(choice)


def _message(said: Body) -> Body:
    return {"role": "assistant", "content": None if "tool_calls" in said else "", "refusal": None} | said
