"""The forms that a prompt can take."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypedDict


@dataclass(frozen=True)
class Chat:
    """Messages, and tools for the model to call, to be rendered with the model's chat template."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    """More variables for the template, such as Qwen3's `enable_thinking`."""
    continue_final_message: bool = field(default=False, kw_only=True)
    """The model goes on with the last message's text, and starts no turn of its own."""


class MultiModalPrompt(TypedDict, total=False):
    """A prompt with images, in vLLM's form. It has one of the first two keys."""

    prompt: str | Chat
    prompt_token_ids: Sequence[int]
    multi_modal_data: dict[str, Any]
    """Under `image`, one or a list: a file's bytes, base64, a data URL, a PIL image or an array."""


PlainPrompt = str | Sequence[int] | Chat
Prompt = PlainPrompt | MultiModalPrompt


@dataclass(frozen=True)
class TextPair:
    """Two texts that a classification head takes as one input, such as a query and a document."""

    first: str
    second: str


def as_prompts(prompts: Any) -> list[Any]:
    """A text, a chat or a list of ids is one prompt."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed
