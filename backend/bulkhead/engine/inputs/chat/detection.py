"""Which formats of calls and reasoning a model has, from its template, its vocabulary and its settings."""

import logging
from collections.abc import Collection

from bulkhead.chat_formats.reasoning import REASONING_FORMATS, VLLM_REASONING_PARSERS
from bulkhead.chat_formats.tools import TOOL_FORMATS, VLLM_TOOL_PARSERS
from bulkhead.chat_formats.traits import ChatTraits
from bulkhead.engine.inputs.tokenizer import Tokenizer

log = logging.getLogger("bulkhead")


def find_tool_format(
    markup: str, traits: ChatTraits, added: Collection[str], parser: str | None
) -> str | None:
    """`other` if it is unknown, and None if the model knows no tools. `added` has the added tokens."""
    found = _fitting(markup)
    if found == "hermes" and ("<function=" in markup or "<arg_key>" in markup):
        found = None
    if not traits.shows_tools:
        # DeepSeek's own templates render calls, and leave it to the system message to list the tools.
        is_taught = found and found.startswith("deepseek") and TOOL_FORMATS[found].opener in added
        found = found if is_taught else None
    elif not found:
        found = (None if traits.shows_calls else _fitting("\n".join(added))) or "other"
    if parser in VLLM_TOOL_PARSERS:
        return found if found in VLLM_TOOL_PARSERS[parser] else VLLM_TOOL_PARSERS[parser][0]
    if parser:
        known = ", ".join(sorted(VLLM_TOOL_PARSERS))
        log.warning("tool_call_parser is %r, which is none of %s. The template decides", parser, known)
    return found


def find_reasoning_format(markup: str, added: Collection[str], parser: str | None) -> str | None:
    if parser:
        return VLLM_REASONING_PARSERS[parser]
    for evidence in (markup, added):
        for name, each in REASONING_FORMATS.items():
            # Many a template only cuts earlier reasoning off, at the closer.
            if each.opener in evidence or (each.closer in evidence and not each.frames_answer):
                return name
    return None


def special_markers(
    tokenizer: Tokenizer | None, tool_format: str | None, traits: ChatTraits
) -> dict[str, int]:
    """The special tokens in the markers that the model may be asked to write, with their ids."""
    if not tokenizer:
        return {}
    markers = [
        marker
        for name in ("hermes", "llama3", tool_format)
        if name in TOOL_FORMATS
        for marker in TOOL_FORMATS[name].markers
    ]
    text = "\n".join([*markers, *REASONING_FORMATS[traits.reasoning_format or "think"].markers])
    special = {tokenizer.added[token]: token for token in sorted(tokenizer.special_ids)}
    return {name: token for name, token in special.items() if name.strip() and name in text}


def _fitting(markup: str) -> str | None:
    return next((name for name, each in TOOL_FORMATS.items() if all(s in markup for s in each.signs)), None)
