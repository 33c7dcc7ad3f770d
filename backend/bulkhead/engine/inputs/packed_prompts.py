"""A prompt as the queue holds it: of a checked type and size, compact, and out of the caller's reach."""

import json
import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from bulkhead import limits, values
from bulkhead.engine.inputs.chat.messages import serialize
from bulkhead.errors import InvalidArgument
from bulkhead.prompts import Chat, Prompt, TextPair


@dataclass(frozen=True, slots=True)
class SerializedChat:
    json: bytes
    has_tools: bool
    continues: bool = False
    local_time: str | None = None
    """What the template takes for now, in ISO format. None is the present."""

    def prefill(self) -> str | None:
        """The text that the model is to go on with."""
        content = json.loads(self.json)["messages"][-1]["content"] if self.continues else None
        return content[-1]["text"] if isinstance(content, list) else content


@dataclass(frozen=True, slots=True)
class PackedPair:
    first: str
    second: str

    def __sizeof__(self) -> int:
        return sys.getsizeof(self.first) + sys.getsizeof(self.second)


# An array takes no subscript at run time before Python 3.12.
PackedPrompt: TypeAlias = str | bytes | array | SerializedChat | PackedPair  # type: ignore[type-arg]


def pack(prompt: Prompt | TextPair) -> PackedPrompt:
    if isinstance(prompt, TextPair):
        for text in (prompt.first, prompt.second):
            if not isinstance(text, str):
                raise InvalidArgument(f"a pair must be of two strings, not of {type(text).__name__}")
            limits.utf8_size(text, "a text of the pair", limits.MAX_PROMPT_BYTES)
        return PackedPair(prompt.first, prompt.second)
    if isinstance(prompt, Chat):
        return SerializedChat(serialize(prompt).encode(), bool(prompt.tools), prompt.continue_final_message)
    if isinstance(prompt, str | bytes):
        limits.utf8_size(as_text(prompt), "the prompt", limits.MAX_PROMPT_BYTES)
        return prompt
    if not isinstance(prompt, Sequence) and getattr(prompt, "ndim", None) != 1:
        raise values.wrong("the prompt", "a string, a list of token ids or a Chat", prompt)
    if len(prompt) > limits.MAX_PROMPT_TOKEN_IDS:
        raise InvalidArgument(
            f"the prompt has {len(prompt):,} ids; the limit is {limits.MAX_PROMPT_TOKEN_IDS:,}"
        )
    return _pack_ids(prompt)


def size_of(prompt: PackedPrompt) -> int:
    """In bytes of text, or in ids."""
    if isinstance(prompt, PackedPair):
        return size_of(prompt.first) + size_of(prompt.second)
    if isinstance(prompt, SerializedChat):
        return len(prompt.json)
    return len(prompt.encode() if isinstance(prompt, str) and not prompt.isascii() else prompt)


def as_text(prompt: str | bytes | PackedPair) -> str:
    if isinstance(prompt, PackedPair):
        raise InvalidArgument("a pair of texts can only be scored, classified or embedded")
    try:
        return prompt if isinstance(prompt, str) else prompt.decode()
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"the prompt is not valid UTF-8 at byte {error.start:,}") from None


def _pack_ids(prompt: Any) -> "array[int]":
    # These are copied as they are, without an object for each id.
    if getattr(prompt, "dtype", None) == "int32" or getattr(prompt, "typecode", None) == "i":
        return array("i", prompt.tobytes())
    ids = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
    for kind in set(map(type, ids)):
        if kind is bool or not issubclass(kind, Integral):
            # The value is not shown, since it may be a prompt's text.
            raise InvalidArgument(f"the prompt's token ids must be whole numbers, not {kind.__name__}")
    try:
        return array("i", ids)
    except OverflowError:
        token = values.show(max(ids, key=abs))
        raise InvalidArgument(f"the prompt has the token id {token}, outside the vocabulary") from None
