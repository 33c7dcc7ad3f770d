"""Rendering as transformers does it. This runs in the sandbox process, and in Jinja's own sandbox."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bulkhead.errors import InvalidArgument
from bulkhead.limits import MAX_PROMPT_BYTES

_PROBE = "bulkhead_probe"
_END_OF_PREFILL = "bulkhead_end_of_prefill"
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def render(template: str, chat: str, named_tokens: dict[str, str], now: str | None = None) -> str:
    variables: dict[str, Any] = named_tokens | json.loads(chat) | {"documents": None}
    if now:
        variables.setdefault("strftime_now", lambda pattern: datetime.fromisoformat(now).strftime(pattern))
    continues = variables.pop("continue_final_message", False)
    variables["add_generation_prompt"] = not continues
    if continues:
        last = variables["messages"][-1]
        holder, key = (last, "content") if isinstance(last["content"], str) else (last["content"][-1], "text")
        holder[key] += f"{_END_OF_PREFILL} "
    for message in variables["messages"]:
        if message["role"] == "assistant":
            _offer_reasoning(message, template)
    if _wants_parts(template):
        for message in variables["messages"]:
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
    text = bytearray()
    for part in _compile(template).generate(variables):
        text += part.encode()
        if len(text) > MAX_PROMPT_BYTES:
            raise InvalidArgument(f"gives more than {MAX_PROMPT_BYTES:,} bytes; shorten the chat")
    return _up_to_prefill(text.decode()) if continues else text.decode()


def check_syntax(template: str) -> None:
    try:
        _compile(template)
    except jinja2.TemplateSyntaxError as error:
        raise InvalidArgument(f"is not valid Jinja in line {error.lineno}: {error.message}") from None


def _offer_reasoning(message: dict[str, Any], template: str) -> None:
    """Put an earlier turn's reasoning wherever templates look for it. Each decides whether to show it."""
    reasoning = next((message[key] for key in _REASONING_KEYS if message.get(key)), None)
    if not isinstance(reasoning, str):
        return
    if isinstance(content := message["content"], str):
        if "[THINK]" in template and "reasoning_content" not in template:
            # Mistral's first reasoning models take it only as a part of the content.
            message["content"] = f"[THINK]{reasoning}[/THINK]{content}"
        elif "<|channel|>analysis" in template and content and "tool_calls" in message:
            # gpt-oss's template has one place for both before a call, and refuses a turn that has both.
            reasoning, message["content"] = f"{reasoning}\n\n{content}", ""
    message |= dict.fromkeys(_REASONING_KEYS, reasoning)


def _up_to_prefill(text: str) -> str:
    before, found, after = text.rpartition(_END_OF_PREFILL)
    if not found:
        raise InvalidArgument("leaves out the last message's text, so continue_final_message cannot be used")
    # A template that trims a message has taken the space after the mark.
    return before if after.startswith(" ") else before.rstrip()


@lru_cache(maxsize=4)
def _wants_parts(template: str) -> bool:
    """Some templates of models that see images loop over a content, and drop one that is a string."""

    def shows(content: object) -> bool:
        try:
            return _PROBE in _compile(template).render(messages=[{"role": "user", "content": content}])
        except (jinja2.TemplateError, InvalidArgument, TypeError):
            return False

    return "image" in template and not shows(_PROBE) and shows([{"type": "text", "text": _PROBE}])


@lru_cache(maxsize=4)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(template)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: object) -> NoReturn:
    raise InvalidArgument(f"refuses these messages: {reason}")
