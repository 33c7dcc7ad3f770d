"""A checkpoint's chat templates, from whichever file holds them."""

import contextlib
import logging
import os
import re

from msgspec import convert, structs

from bulkhead.chat_formats.traits import ChatTraits
from bulkhead.engine.inputs.chat.detection import find_reasoning_format, find_tool_format
from bulkhead.engine.inputs.chat.messages import serialize
from bulkhead.engine.inputs.sandbox import Sandbox
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.engine.inputs.tokenizer.files import TokenizerFiles
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.files import read_object, read_text
from bulkhead.prompts import Chat
from bulkhead.settings import Settings
from bulkhead.settings.chat import load_template

log = logging.getLogger("bulkhead")

_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_WORTH_PROBING = re.compile(r"\btools\b|think|reasoning")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, sandbox: Sandbox, settings: Settings) -> None:
        self._named_tokens = tokenizer.files.named_tokens
        self._sandbox = sandbox
        self.templates = _read_setting(settings.chat_template, sandbox) or _read_templates(tokenizer.files)
        self._warned = False
        traits, markup = self._probe()
        added = set(tokenizer.added.values())
        self.tool_format = find_tool_format(markup, traits, added, settings.tool_call_parser)
        self.traits = structs.replace(
            traits,
            reasoning_format=find_reasoning_format(markup, added, settings.reasoning_parser),
            separates_reasoning=bool(settings.reasoning_parser),
        )

    def render(self, chat: Chat) -> str:
        """The prompt for the assistant's next turn. It has its own start token, if it needs one."""
        return self.render_serialized(serialize(chat), bool(chat.tools), self._sandbox)

    def render_serialized(self, chat: str, has_tools: bool, sandbox: Sandbox, now: str | None = None) -> str:
        """The same for what `serialize` has made of a chat, in a sandbox of the caller's choice."""
        if has_tools and not self.traits.shows_tools and self.templates and not self._warned:
            self._warned = True
            log.warning(
                "A chat has tools, which this model's chat template leaves out. "
                "Describe them in a message, as the OpenAI gateway does."
            )
        return self._render(chat, has_tools, sandbox, now)

    def _probe(self) -> tuple[ChatTraits, str]:
        """With them, the template's source and a sample of what it renders."""
        template = self.templates.get("tool_use") or self.templates.get("default", "")
        if _WORTH_PROBING.search(template):
            from bulkhead.engine.inputs.chat.probing import probe

            # A template that is too costly to probe may still serve some chats.
            with contextlib.suppress(InvalidArgument):
                traits, sample = self._sandbox.call("the chat template", probe, template, self._named_tokens)
                return convert(traits, ChatTraits), template + sample
        return ChatTraits(shows_tools=bool(re.search(r"\btools\b", template))), template

    def _render(self, chat: str, has_tools: bool, sandbox: Sandbox, now: str | None) -> str:
        # Jinja is imported only by those who chat.
        from bulkhead.engine.inputs.chat.rendering import render

        template = (self.templates.get("tool_use") if has_tools else None) or self.templates.get("default")
        if not template:
            raise Unsupported(
                "this model has no chat template; send the prompt as text, "
                "set chat_template, or put a chat_template.jinja in the tokenizer's folder"
            )
        return str(sandbox.call("the chat template", render, template, chat, self._named_tokens, now))


def _read_setting(setting: str | None, sandbox: Sandbox) -> dict[str, str]:
    """A broken setting fails the load. A checkpoint with a broken template may still serve plain prompts."""
    if not setting:
        return {}
    from bulkhead.engine.inputs.chat.rendering import check_syntax

    template = load_template(setting)
    sandbox.call("chat_template", check_syntax, template)
    return {"default": template}


def _read_templates(files: TokenizerFiles) -> dict[str, str]:
    paths = {name: files.folder / file for name, file in _FILES.items()}
    if found := {name: read_text(path) for name, path in paths.items() if os.path.exists(path)}:
        return found
    listed = files.config.get("chat_template")
    # A model that sees images may have a template for text here, and its processor's in the other file.
    if not listed or (
        os.path.exists(files.folder / "preprocessor_config.json") and "image" not in str(listed)
    ):
        listed = read_object(files.folder / "chat_template.json", optional=True).get("chat_template", listed)
    if isinstance(listed, list):
        listed = {
            str(entry.get("name")): entry.get("template") for entry in listed if isinstance(entry, dict)
        }
    named = listed if isinstance(listed, dict) else {"default": listed}
    return {name: text for name, text in named.items() if isinstance(text, str)}
