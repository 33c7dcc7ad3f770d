"""`/v1/responses`: its keys, as a `ChatRequest`."""

from collections.abc import Container

from starlette.responses import Response

from bulkhead import limits, values
from bulkhead.gateway import fields
from bulkhead.gateway.api_errors import CONTEXT_LENGTH_EXCEEDED, ApiError
from bulkhead.gateway.chat import pipeline
from bulkhead.gateway.chat.request import SHARED_KEYS, ChatRequest, read_budget, read_effort
from bulkhead.gateway.fields import Body
from bulkhead.gateway.incoming import Incoming
from bulkhead.gateway.offload import offload
from bulkhead.gateway.responses.items import STATELESS, read_input
from bulkhead.gateway.responses.output import ResponseOutput
from bulkhead.gateway.responses.tools import Toolset
from bulkhead.gateway.tools.plan import ReasoningRequest

_STATEFUL = ("previous_response_id", "conversation", "prompt")
_NO_EFFECT = {"store", "stream_options", "client_metadata", "max_tool_calls", "access_programs", "image"}
_NO_EFFECT |= {"storage_routing"}
KEYS = {*SHARED_KEYS, *_STATEFUL, *_NO_EFFECT, "input", "instructions", "max_output_tokens", "stream", "stop"}
KEYS |= {"tools", "tool_choice", "parallel_tool_calls", "reasoning", "text", "include", "top_logprobs"}
NO_OP_VALUES: fields.NoOpValues = {
    "background": (False,),
    "background_options": (),
    "context_management": ([],),
    "truncation": ("disabled",),
}
_CODEX_HEADER = "originator"
_LOGPROBS = "message.output_text.logprobs"


async def respond(incoming: Incoming, headers: Container[str]) -> Response:
    request, output = await offload(incoming.size, _read, incoming)
    # Codex shortens a conversation only if an event reports the overflow. Other clients need the status.
    streamed_refusals = [CONTEXT_LENGTH_EXCEEDED] if _CODEX_HEADER in headers else []
    return await pipeline.answer(incoming, request, output, streamed_refusals)


def _read(incoming: Incoming) -> tuple[ChatRequest, ResponseOutput]:
    body = incoming.body
    for key in _STATEFUL:
        if key in body:
            raise ApiError(400, "unsupported", f"{key} is not supported: {STATELESS}", key)
    toolset = Toolset()
    toolset.add("tools", body.get("tools", []))
    sampling = fields.read_sampling(body, incoming.target)
    if "max_output_tokens" in body:
        sampling["max_tokens"] = values.integer(1, values.INT64_MAX)(
            "max_output_tokens", body["max_output_tokens"]
        )
    if (top := _read_top_logprobs(body)) is not None:
        sampling["logprobs"] = top
    reasoning = fields.as_object("reasoning", body.get("reasoning", {}))
    effort = read_effort("reasoning.effort", reasoning["effort"]) if "effort" in reasoning else None
    request = ChatRequest(
        messages=read_input(body, toolset),
        sampling=sampling,
        tool_fields=toolset.as_chat_fields(body),
        answer_schema=_read_schema(body),
        schema_key="text.format",
        reasoning=ReasoningRequest(effort, budget=read_budget(body), separate=True),
        template_kwargs=body.get("chat_template_kwargs"),
        stream=fields.flag(body, "stream"),
        outputs=[] if top is None else ["logprobs"],
    )
    return request, ResponseOutput(_echo(incoming, request), toolset, top)


def _read_top_logprobs(body: Body) -> int | None:
    """The rest of `include` is about hosted tools, or asks for reasoning, which always comes in the clear."""
    include = values.several(values.text(limits.MAX_NAME_CHARS), 64)("include", body.get("include", []))
    top = values.integer(0, limits.MAX_LOGPROBS)("top_logprobs", body.get("top_logprobs", 0))
    return top if top or _LOGPROBS in include else None


def _read_schema(body: Body) -> Body | None:
    text = fields.read_object("text", body.get("text", {}), "format", "verbosity")
    known = ("type", "name", "description", "schema", "strict")
    given = fields.read_object("text.format", text.get("format", {"type": "text"}), *known)
    kind = fields.read_format_type("text.format.type", given.get("type"))
    return fields.schema_for(kind, "text.format", given)


def _echo(incoming: Incoming, request: ChatRequest) -> Body:
    """What a response repeats of its request."""
    body, sampling = incoming.body, incoming.card.sampling_defaults.values | request.sampling
    return {
        "model": incoming.target.id,
        "instructions": body.get("instructions"),
        "max_output_tokens": request.sampling.get("max_tokens"),
        "metadata": body.get("metadata", {}),
        "parallel_tool_calls": fields.flag(body, "parallel_tool_calls", True),
        "previous_response_id": None,
        "reasoning": {"effort": request.reasoning.effort, "summary": None},
        "temperature": sampling.get("temperature", 1.0),
        "text": {"format": {"type": "text"}} | body.get("text", {}),
        "tool_choice": body.get("tool_choice", "auto"),
        "tools": body.get("tools", []),
        "top_p": sampling.get("top_p", 1.0),
        "truncation": "disabled",
    }
