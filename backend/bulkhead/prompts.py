"""The forms that a prompt can take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Chat:
    """Messages, and tools for the model to call, to be rendered with the model's chat template."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    """More variables for the template, such as Qwen3's `enable_thinking`."""


Prompt = str | Sequence[int] | Chat
