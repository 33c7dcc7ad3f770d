"""The settings for a model's chat template and markup."""

import os
from pathlib import Path

from bulkhead import values
from bulkhead.chat_formats.reasoning import VLLM_REASONING_PARSERS
from bulkhead.errors import InvalidArgument
from bulkhead.files import locate, path_text, read_text
from bulkhead.settings import readers
from bulkhead.settings.vllm_keys import is_off

_MAX_TEMPLATE_CHARS = 1 << 20


def is_inline(template: str) -> bool:
    """As in vLLM, the setting is either a template or the path of one."""
    return "{{" in template or "{%" in template


def read_template(key: str, value: object) -> str | None:
    if isinstance(value, str) and is_inline(value):
        return str(values.text(_MAX_TEMPLATE_CHARS)(key, value))
    return None if is_off(value) else readers.name(key, value)


def find_template(key: str, template: str, base: Path | None) -> str:
    if is_inline(template):
        return template
    for place in (locate(template, base), locate(template)):
        if os.path.isfile(place):
            if place.suffix.lower() == ".json":
                raise InvalidArgument(
                    f"{key} is {path_text(place)}, a JSON file; save the template alone in a .jinja file"
                )
            return path_text(place)
    raise InvalidArgument(f"{key} is {values.show(template)}, which is neither a file nor a Jinja template")


def load_template(setting: str) -> str:
    """Jinja would render a file of other text without a complaint, and the model would get a wrong prompt."""
    template = setting if is_inline(setting) else read_text(Path(setting))
    if not is_inline(template):
        raise InvalidArgument(f"chat_template is {setting}, which holds no Jinja template")
    return template


def read_reasoning_parser(key: str, value: object) -> str | None:
    return None if is_off(value) else str(values.one_of(*sorted(VLLM_REASONING_PARSERS))(key, value))


def read_tool_call_parser(key: str, value: object) -> str | None:
    """Any value loads, since a file written for vLLM may name a parser that is not here."""
    return (
        value.strip().lower()[:100]
        if isinstance(value, str) and value.isascii() and not is_off(value)
        else None
    )
