"""A checkpoint's chat templates, from whichever file holds them."""

import contextlib
import logging
import os
import re
from functools import cached_property

from bulkhead.engine.inputs.chat.messages import serialize
from bulkhead.engine.inputs.sandbox import Sandbox
from bulkhead.engine.inputs.tokenizer.files import TokenizerFiles
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.files import read_object, read_text
from bulkhead.prompts import Chat
from bulkhead.tool_calls import HERMES_OPENER

log = logging.getLogger("bulkhead")

_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_PROBE_NAME = "bulkhead_probe"
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE_NAME,
        "description": "Finds a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name."}},
            "required": ["city"],
        },
    },
}


class ChatTemplate:
    def __init__(self, files: TokenizerFiles, sandbox: Sandbox) -> None:
        self._named_tokens = files.named_tokens
        self._sandbox = sandbox
        self._templates = _read_templates(files)
        self._warned = False

    @cached_property
    def tool_format(self) -> str | None:
        """How the model was taught to call tools. None if its template shows it none."""
        template = self._templates.get("tool_use") or self._templates.get("default", "")
        if not re.search(r"\btools\b", template) or not self._shows_tools():
            return None
        # Some families put XML, not JSON, between the same tags.
        if HERMES_OPENER in template and not re.search("<function=|<arg_key>", template):
            return "hermes"
        return "llama3" if "ipython" in template and '"parameters"' in template else "other"

    def render(self, chat: Chat) -> str:
        """The prompt for the assistant's next turn. It has its own start token, if it needs one."""
        return self.render_serialized(serialize(chat), bool(chat.tools), self._sandbox)

    def render_serialized(self, chat: str, has_tools: bool, sandbox: Sandbox) -> str:
        """The same for what `serialize` has made of a chat, in a sandbox of the caller's choice."""
        if has_tools and self.tool_format is None and self._templates and not self._warned:
            self._warned = True
            log.warning(
                "A chat has tools, which this model's chat template leaves out. "
                "Describe them in a message, as the OpenAI gateway does."
            )
        return self._render(chat, has_tools, sandbox)

    def _shows_tools(self) -> bool:
        """A template may have the word and still not read the variable, or read it only in some chats."""
        question = {"role": "user", "content": "Where is it?"}
        for messages in ([question], [{"role": "system", "content": "Be brief."}, question]):
            # A template that refuses one of these chats tells nothing by that.
            with contextlib.suppress(InvalidArgument):
                if _PROBE_NAME not in self._render(
                    serialize(Chat(messages, [_PROBE_TOOL])), True, self._sandbox
                ):
                    return False
        return True

    def _render(self, chat: str, has_tools: bool, sandbox: Sandbox) -> str:
        # Jinja is imported only by those who chat.
        from bulkhead.engine.inputs.chat.rendering import render

        template = (self._templates.get("tool_use") if has_tools else None) or self._templates.get("default")
        if not template:
            raise Unsupported(
                "this model has no chat template; send the prompt as text, "
                "or put a chat_template.jinja in the tokenizer's folder"
            )
        return str(sandbox.call("the chat template", render, template, chat, self._named_tokens))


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
