"""What the engine learns of a chat template when it loads, and tells the gateway."""

from typing import Any

from msgspec import Struct


class ChatTraits(Struct, frozen=True, kw_only=True):
    shows_tools: bool = True
    shows_calls: bool = True
    """The template renders the calls of earlier turns."""
    reasoning_format: str | None = None
    separates_reasoning: bool = False
    """`reasoning_parser` is set."""
    thinking_switch: tuple[str, Any, Any] | None = None
    """The variable that turns thinking on and off, with its two values."""
    efforts: tuple[str, ...] = ()
    """The values of `reasoning_effort` that the template knows."""
    takes_budget: bool = False
    """The template reads `thinking_budget`."""
