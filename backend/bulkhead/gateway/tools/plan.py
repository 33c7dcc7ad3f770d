"""From a chat request to what the engine is sent, and to the parser of what comes back."""

from dataclasses import dataclass

from bulkhead.client import Chunk
from bulkhead.gateway import fields
from bulkhead.gateway.catalog import ModelCard
from bulkhead.gateway.fields import Body
from bulkhead.gateway.tools import grammar, tool_prompt
from bulkhead.gateway.tools.definitions import ToolDefinitions, read_tools
from bulkhead.gateway.tools.formats import ToolFormat, select_format
from bulkhead.gateway.tools.parser import ToolCallParser
from bulkhead.gateway.tools.pieces import Arguments, CallStart, Piece, Text
from bulkhead.prompts import Chat

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True, slots=True)
class ReasoningRequest:
    effort: str | None = None
    """One of `EFFORTS`."""
    enabled: bool | None = None
    """Whether the model is to think. None leaves that to the effort, the budget and the template."""
    budget: int | None = None
    separate: bool = False
    """Return reasoning apart from the answer, even if nothing else here asks for it."""


class OutputParser:
    def __init__(self, calls: ToolCallParser | None, has_stops: bool) -> None:
        self._calls, self._has_stops = calls, has_stops

    @property
    def called(self) -> bool:
        return bool(self._calls and self._calls.called)

    def read(self, text: str, finish_reason: str | None) -> list[Piece]:
        if not self._calls:
            return [Text(text)] if text else []
        text, deltas = self._calls.read(
            text, bool(finish_reason), self._has_stops or finish_reason == "length"
        )
        pieces: list[Piece] = [Text(text)] if text else []
        for delta in deltas:
            if "id" in delta:
                pieces.append(CallStart(delta["index"], delta["id"], delta["function"]["name"]))
            if delta["function"]["arguments"]:
                pieces.append(Arguments(delta["index"], delta["function"]["arguments"]))
        return pieces


@dataclass(frozen=True, slots=True)
class ChatPlan:
    chat: Chat
    sampling: Body
    outputs: tuple[str, ...]
    """Optional outputs that the parser needs in a request's first response."""
    source: str | None
    """The key of the body from which `structured_outputs` was made."""
    _format: ToolFormat | None
    _definitions: ToolDefinitions | None

    def parser(self, first: Chunk) -> OutputParser:
        """For one sample, given the request's first response."""
        calls = None
        if self._format and self._definitions:
            calls = ToolCallParser(self._format, self._definitions.functions)
        return OutputParser(calls, bool(self.sampling.get("stop") or self.sampling.get("stop_token_ids")))


def plan_chat(
    model: ModelCard,
    messages: list[Body],
    sampling: Body,
    *,
    tool_fields: Body,
    answer_schema: Body | None = None,
    reasoning: ReasoningRequest | None = None,
    template_kwargs: Body | None = None,
    continue_final_message: bool = False,
) -> ChatPlan:
    """`tool_fields` may have `tools`, `tool_choice` and `parallel_tool_calls`, as in a chat completion."""
    sampling, definitions = dict(sampling), read_tools(tool_fields)
    tools, tool_format, source = tool_fields.get("tools") or None, None, None
    uses_tools = tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
    if model.tool_format is None and uses_tools:
        messages, tools = tool_prompt.as_plain_messages(messages, tools if definitions else None), None
    if definitions:
        tool_format = select_format(model.tool_format, definitions.required)
        if rules := grammar.tool_call_grammar(definitions, tool_format, answer_schema, model.special_markers):
            keys = "tools" if answer_schema is None else "tools with response_format"
            source = fields.constrain(sampling, {"grammar": rules}, keys)
        if tool_format.tagged and model.special_markers.keys() & {tool_format.opener, tool_format.closer}:
            sampling["skip_special_tokens"] = False
    elif answer_schema is not None:
        source = fields.constrain(sampling, {"json": answer_schema}, "response_format")
    if reasoning and (reasoning.effort == "none" or reasoning.enabled is False):
        template_kwargs = {"enable_thinking": False} | (template_kwargs or {})
    return ChatPlan(Chat(messages, tools, template_kwargs), sampling, (), source, tool_format, definitions)
