"""A chat as every API states it, and the request to the model that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bulkhead import limits, values
from bulkhead.client.cards import ModelCard
from bulkhead.errors import InvalidArgument
from bulkhead.gateway import fields
from bulkhead.gateway.fields import Body
from bulkhead.gateway.tools.plan import EFFORTS, ChatPlan, ReasoningRequest, plan_chat

SHARED_KEYS = {*fields.SAMPLING_KEYS, "chat_template_kwargs"} - {"n", "best_of", "stop", "max_tokens"}
"""Keys of ours and vLLM's that an API with one answer takes beside its own."""

read_effort = values.one_of(*EFFORTS)


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRequest:
    """Messages and tools have the form of chat completions, which is the one that templates read."""

    messages: list[Body]
    sampling: Body
    tool_fields: Body
    """`tools`, `tool_choice` and `parallel_tool_calls`."""
    answer_schema: Body | None = None
    schema_key: str = "response_format"
    """What errors call the answer's schema."""
    reasoning: ReasoningRequest = field(default_factory=ReasoningRequest)
    template_kwargs: object = None
    continue_final_message: bool = False
    stream: bool = False
    outputs: Sequence[str] = ()
    """Triton's optional outputs that the API needs."""

    def plan(self, card: ModelCard) -> ChatPlan:
        if not isinstance(self.template_kwargs, dict | None):
            raise values.wrong("chat_template_kwargs", "an object", self.template_kwargs)
        if self.continue_final_message and "tool_calls" in self.messages[-1]:
            raise InvalidArgument(
                "the last message ends with a tool call, so it cannot be continued; add the call's result"
            )
        return plan_chat(
            card,
            self.messages,
            fields.with_defaults(self.sampling, card, card.sampling_defaults.values.get("max_tokens")),
            tool_fields=self.tool_fields,
            answer_schema=self.answer_schema,
            reasoning=self.reasoning,
            template_kwargs=self.template_kwargs,
            continue_final_message=self.continue_final_message,
        )


def read_turns(key: str, value: object) -> list[tuple[str, Body]]:
    """Each message or item, with its name for errors."""
    if not isinstance(value, list) or not value:
        raise values.wrong(key, 'a list such as [{"role": "user", "content": "Hello"}]', value)
    if len(value) > limits.MAX_MESSAGES:
        raise InvalidArgument(f"there are {len(value):,} messages; the limit is {limits.MAX_MESSAGES:,}")
    return fields.read_objects(key, value)


def read_budget(body: Body) -> int | None:
    budget = values.integer(-1)("thinking_token_budget", body.get("thinking_token_budget", -1))
    return None if budget < 0 else budget
