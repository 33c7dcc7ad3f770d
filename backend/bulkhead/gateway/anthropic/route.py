"""`/v1/messages` and `/v1/messages/count_tokens`: their keys, as a `ChatRequest`."""

import json
import re

from starlette.responses import Response

from bulkhead import limits, values
from bulkhead.chat_formats.tools import NAME
from bulkhead.errors import Unsupported
from bulkhead.gateway import fields
from bulkhead.gateway.anthropic.blocks import read_messages
from bulkhead.gateway.anthropic.output import MessageOutput
from bulkhead.gateway.chat import pipeline
from bulkhead.gateway.chat.request import SHARED_KEYS, ChatRequest, read_budget, read_effort
from bulkhead.gateway.fields import Body
from bulkhead.gateway.incoming import Incoming
from bulkhead.gateway.offload import offload
from bulkhead.gateway.replies import json_response
from bulkhead.gateway.tools.definitions import read_object_schema
from bulkhead.gateway.tools.plan import ReasoningRequest

_NO_EFFECT = {"cache_control", "context_management", "diagnostics", "inference_geo", "speed", "betas"}
_NO_EFFECT |= {"billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes"}
_NO_EFFECT |= {"user_profile_id", "workspace_id"}
KEYS = {*SHARED_KEYS, *_NO_EFFECT, "messages", "system", "max_tokens", "stop_sequences", "stream"}
KEYS |= {"tools", "tool_choice", "thinking", "output_config", "output_format"}
NO_OP_VALUES: fields.NoOpValues = {
    "compaction": (),
    "container": (),
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    "thread": (),
}

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_read_stops = values.several(values.text(limits.MAX_STOP_CHARS), limits.MAX_STOP_STRINGS)
_thinking_type = values.one_of("enabled", "adaptive", "disabled", between_tools="adaptive")


async def create_message(incoming: Incoming) -> Response:
    return await pipeline.answer(incoming, *await offload(incoming.size, _read_with_output, incoming))


async def count_tokens(incoming: Incoming) -> Response:
    answer = await pipeline.tokenize(incoming, await offload(incoming.size, _read, incoming))
    return json_response({"input_tokens": answer.num_input_tokens})


def _read_with_output(incoming: Incoming) -> tuple[ChatRequest, MessageOutput]:
    body = incoming.body
    max_tokens = values.integer(0, values.INT64_MAX)("max_tokens", body.get("max_tokens"))
    request = _read(incoming)
    # With 0 a client only fills the prefix cache. The model makes one token at least, which is then dropped.
    request.sampling["max_tokens"] = max(max_tokens, 1)
    omits = body.get("thinking", {}).get("display") == "omitted"
    return request, MessageOutput(incoming, max_tokens, omits, _streamed_tools(body, request))


def _read(incoming: Incoming) -> ChatRequest:
    body = incoming.body
    messages = read_messages(body)
    if messages[1:] and messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()
    sampling = fields.read_sampling(body, incoming.target)
    if stops := body.get("stop_sequences"):
        sampling["stop"] = list(_read_stops("stop_sequences", stops))
    config = fields.as_object("output_config", body.get("output_config", {}))
    return ChatRequest(
        messages=messages,
        sampling=sampling,
        tool_fields=_read_tools(body),
        answer_schema=_read_schema(config.get("format", body.get("output_format"))),
        schema_key="output_config.format",
        reasoning=_read_reasoning(body, config),
        template_kwargs=body.get("chat_template_kwargs"),
        continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
        stream=fields.flag(body, "stream"),
        outputs=["stop_reason"] if stops else [],
    )


def _read_reasoning(body: Body, config: Body) -> ReasoningRequest:
    """As at Anthropic, a model does not think unless it is asked to."""
    effort = read_effort("output_config.effort", config["effort"]) if "effort" in config else None
    budget = read_budget(body)
    unsaid = {"type": "disabled" if effort is None and budget is None else "adaptive"}
    thinking = fields.as_object("thinking", body.get("thinking", unsaid))
    kind = _thinking_type("thinking.type", thinking.get("type"))
    if kind == "disabled":
        return ReasoningRequest(enabled=False, separate=True)
    if kind == "enabled":
        budget = values.integer(0)("thinking.budget_tokens", thinking.get("budget_tokens"))
    return ReasoningRequest(effort, enabled=True, budget=budget, separate=True)


def _read_schema(value: object) -> Body | None:
    if value is None:
        return None
    given = fields.read_object("output_config.format", value, "type", "schema")
    kind = values.one_of("json_schema")("output_config.format.type", given.get("type"))
    return fields.schema_for(kind, "output_config.format", given)


def _read_tools(body: Body) -> Body:
    tools = [_function(*each) for each in fields.read_objects("tools", body.get("tools", []))]
    known = ("type", "name", "disable_parallel_tool_use")
    given = fields.read_object("tool_choice", body.get("tool_choice", {"type": "auto"}), *known)
    kind = values.one_of(*_CHOICES, "tool")("tool_choice.type", given.get("type"))
    choice = _CHOICES.get(kind) or {
        "type": "function",
        "function": {"name": fields.read_text("tool_choice.name", given.get("name"))},
    }
    parallel = not fields.flag(given, "disable_parallel_tool_use")
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}


def _function(key: str, tool: Body) -> Body:
    if (kind := tool.get("type", "custom")) != "custom":
        raise Unsupported(
            f"{key} has the type {values.show(kind)}, and Anthropic's own tools are not supported; "
            "remove it, or describe it with an input_schema"
        )
    if not re.fullmatch(NAME, name := fields.read_text(f"{key}.name", tool.get("name"))):
        raise values.wrong(f"{key}.name", "1 to 128 letters, digits and the signs _ . : / -", name)
    schema = read_object_schema(f"{key}.input_schema", tool.get("input_schema"))
    description = fields.read_text(f"{key}.description", tool.get("description", ""))
    if examples := tool.get("input_examples"):
        description += f"\nExamples of its input: {json.dumps(examples, ensure_ascii=False)}"
    function = {"name": name, "description": description, "parameters": schema}
    return {
        "type": "function",
        "function": function | ({"strict": True} if fields.flag(tool, "strict") else {}),
    }


def _streamed_tools(body: Body, request: ChatRequest) -> set[str]:
    """The client raises on input that is not JSON, so it streams only under a grammar, or if asked to."""
    forced = request.tool_fields["tool_choice"] != "auto"
    return {
        tool["name"]
        for _, tool in fields.read_objects("tools", body.get("tools", []))
        if forced or fields.flag(tool, "strict") or fields.flag(tool, "eager_input_streaming")
    }
