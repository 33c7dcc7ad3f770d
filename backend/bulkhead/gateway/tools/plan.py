"""From a chat request to what the engine is sent, and to the parser of what comes back."""

from dataclasses import dataclass

from bulkhead.chat_formats.reasoning import EFFORTS, REASONING_FORMATS, THINK, ReasoningFormat
from bulkhead.chat_formats.tools import PROMPTED, TOOL_FORMATS, ToolFormat
from bulkhead.client import Chunk
from bulkhead.client.cards import ModelCard
from bulkhead.errors import Unsupported
from bulkhead.gateway import fields
from bulkhead.gateway.fields import Body
from bulkhead.gateway.tools import history
from bulkhead.gateway.tools.definitions import ToolDefinitions, read_tools
from bulkhead.gateway.tools.grammar import tool_call_grammar
from bulkhead.gateway.tools.parser import Markup, OutputParser
from bulkhead.gateway.tools.thinking import ReasoningRequest, template_variables
from bulkhead.gateway.tools.tool_prompt import as_plain_messages
from bulkhead.prompts import Chat

__all__ = ["EFFORTS", "ChatPlan", "OutputParser", "ReasoningRequest", "plan_chat"]

_WAITS = "structured_outputs_after_reasoning"


@dataclass(frozen=True, slots=True)
class ChatPlan:
    chat: Chat
    sampling: Body
    outputs: tuple[str, ...]
    """Optional outputs that the parser needs in a request's first response."""
    source: str | None
    """The key of the body from which `structured_outputs` was made."""
    markup: Markup | None

    def parser(self, first: Chunk) -> OutputParser:
        """For one sample, given the request's first response."""
        return OutputParser(self.markup, first.starts_in_reasoning)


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
    sampling, traits, reasoning = dict(sampling), model.chat, reasoning or ReasoningRequest()
    definitions = read_tools(tool_fields)
    tool_format = _tool_format(model, definitions)
    think_format = REASONING_FORMATS.get(traits.reasoning_format or "", THINK)
    is_known = traits.reasoning_format is not None
    separates = reasoning.separates or traits.separates_reasoning or think_format.frames_answer

    messages, tools = _show_tools(model, messages, tool_fields.get("tools") or None, definitions, tool_format)
    variables = template_variables(reasoning, traits) | (template_kwargs or {})
    chat = Chat(messages, tools, variables or None, continue_final_message=continue_final_message)

    must_bind_at_once = "structured_outputs" in sampling or answer_schema is not None
    must_bind_at_once |= bool(definitions and definitions.required)
    source = _constrain(sampling, model, definitions, tool_format, think_format, answer_schema)
    if is_known and "structured_outputs" in sampling:
        # Reasoning that stays in the text would break the form that the client was promised for it.
        sampling.setdefault(_WAITS, separates or not must_bind_at_once)
    if is_known and reasoning.budget is not None:
        sampling["thinking_token_budget"] = reasoning.budget
    if not (definitions or separates):
        return ChatPlan(chat, sampling, (), source, None)

    needed = [*think_format.markers] if is_known else []
    if definitions:
        needed += tool_format.markers[0 if tool_format.anywhere else 1 :]
    if any(special in marker for special in model.special_markers for marker in needed):
        sampling["skip_special_tokens"] = False
    markup = Markup(
        think_format,
        separates,
        tool_format,
        definitions.functions if definitions else {},
        hidden=model.special_markers,
        strips=separates and is_known and not continue_final_message,
        has_stops=bool(sampling.get("stop") or sampling.get("stop_token_ids")),
    )
    may_reason = is_known and ("structured_outputs" not in sampling or sampling[_WAITS])
    return ChatPlan(chat, sampling, ("starts_in_reasoning",) if may_reason else (), source, markup)


def _tool_format(model: ModelCard, definitions: ToolDefinitions | None) -> ToolFormat:
    if model.tool_format is None:
        return PROMPTED
    if model.tool_format not in TOOL_FORMATS and definitions and not definitions.required:
        raise Unsupported(
            "this model writes tool calls in a format that the gateway cannot read; "
            "set tool_choice to required, to none or to one function"
        )
    # A grammar can force any model to write Hermes.
    return TOOL_FORMATS.get(model.tool_format, TOOL_FORMATS["hermes"])


def _show_tools(
    model: ModelCard,
    messages: list[Body],
    tools: list[Body] | None,
    definitions: ToolDefinitions | None,
    tool_format: ToolFormat,
) -> tuple[list[Body], list[Body] | None]:
    """The messages and the tools for the template."""
    if not (tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages)):
        return messages, None
    if not _shows_tools(model):
        return as_plain_messages(messages, tools if definitions else None, tool_format), None
    if not model.chat.shows_calls:
        numbered = enumerate(messages)
        return [history.with_calls_as_text(f"messages[{at}]", m, tool_format) for at, m in numbered], tools
    return history.with_native_ids(messages, tool_format) if tool_format.call_id else messages, tools


def _shows_tools(model: ModelCard) -> bool:
    return model.tool_format is not None and model.chat.shows_tools


def _constrain(
    sampling: Body,
    model: ModelCard,
    definitions: ToolDefinitions | None,
    tool_format: ToolFormat,
    think_format: ReasoningFormat,
    answer_schema: Body | None,
) -> str | None:
    """Add the grammar that the request needs, if any, and give the key that errors about it should name."""
    if not definitions:
        return (
            None
            if answer_schema is None
            else fields.constrain(sampling, {"json": answer_schema}, "response_format")
        )
    # A model that was not taught the format makes up names, and its markup would come back as text.
    is_prompted = not _shows_tools(model) and "structured_outputs" not in sampling
    if not (definitions.needs_grammar or answer_schema is not None or is_prompted):
        return None
    rules = tool_call_grammar(definitions, tool_format, think_format, answer_schema, model.special_markers)
    keys = "tools" if answer_schema is None else "tools with response_format"
    return fields.constrain(sampling, {"grammar": rules}, keys)
