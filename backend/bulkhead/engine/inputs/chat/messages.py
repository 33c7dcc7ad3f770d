"""A client's messages and tools, checked and put in the form that templates expect."""

import json
from itertools import pairwise
from typing import Any

from bulkhead import limits
from bulkhead.engine.inputs.chat.image_parts import IMAGE_MARK
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.prompts import Chat
from bulkhead.tool_calls import read_arguments
from bulkhead.values import show, wrong

_SET_HERE = {"messages", "tools", "documents", "add_generation_prompt", "continue_final_message"}


def serialize(chat: Chat) -> str:
    """The chat as JSON, so that nothing but plain data reaches a template."""
    if not isinstance(chat.messages, list | tuple) or not chat.messages:
        raise wrong("messages", 'a list such as [{"role": "user", "content": "Hello"}]', chat.messages)
    if len(chat.messages) > limits.MAX_MESSAGES:
        raise InvalidArgument(
            f"there are {len(chat.messages):,} messages; the limit is {limits.MAX_MESSAGES:,}"
        )
    tools = chat.tools
    if tools is not None and not (
        isinstance(tools, list | tuple) and all(isinstance(t, dict) for t in tools)
    ):
        raise wrong("tools", "a list of objects", tools)
    variables = chat.chat_template_kwargs or {}
    if not isinstance(variables, dict):
        raise wrong("chat_template_kwargs", "an object", variables)
    for name in variables.keys() & _SET_HERE:
        raise InvalidArgument(f"chat_template_kwargs cannot set {name}; remove it")
    limits.check_nesting([*chat.messages, *(tools or ()), variables], "the chat")
    messages = [_message(f"messages[{at}]", message) for at, message in enumerate(chat.messages)]
    # Again, now that the arguments of calls are no longer text.
    limits.check_nesting(messages, "the chat")
    if chat.continue_final_message:
        last = messages[-1]
        if "tool_calls" in last or (isinstance(last["content"], list) and last["content"][-1] == IMAGE_MARK):
            raise InvalidArgument("continue_final_message needs a last message that ends with text")
        variables = variables | {"continue_final_message": True}
    try:
        text = json.dumps({**variables, "messages": messages, "tools": tools or None}, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"the chat is not JSON: {str(error)[:200]}") from None
    limits.utf8_size(text, "the chat", limits.MAX_PROMPT_BYTES)
    return text


def _message(key: str, raw: object) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise wrong(key, "an object with a role and a content", raw)
    # Templates test whether a key is there, and would print a null as "None".
    message = {name: value for name, value in raw.items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise wrong(f"{key}.role", "a string", message.get("role"))
    if message.get("tool_calls") == []:
        del message["tool_calls"]
    # A model may only call, and a function may return nothing; templates still join the content to text.
    if message["role"] in ("assistant", "tool") or "tool_calls" in message:
        message.setdefault("content", "")
    content = message.get("content")
    if isinstance(content, list) and IMAGE_MARK in content:
        message["content"] = [_part(f"{key}.content", *pair) for pair in pairwise([IMAGE_MARK, *content])]
    elif isinstance(content, list):
        message["content"] = "\n".join(_text(f"{key}.content", part) for part in content)
    elif not isinstance(content, str):
        raise wrong(f"{key}.content", "a string or a list of parts", content)
    if "tool_calls" in message:
        if not isinstance(message["tool_calls"], list):
            raise wrong(f"{key}.tool_calls", "a list", message["tool_calls"])
        message["tool_calls"] = [_call(f"{key}.tool_calls", call) for call in message["tool_calls"]]
    return message


def _part(key: str, before: object, part: object) -> dict[str, str]:
    """Templates run text parts together. A bare string, such as a note on tools, gets a line of its own."""
    if part == IMAGE_MARK:
        return IMAGE_MARK
    new_line = before != IMAGE_MARK and (isinstance(before, str) or isinstance(part, str))
    return {"type": "text", "text": "\n" * new_line + _text(key, part)}


def _text(key: str, part: object) -> str:
    if isinstance(part, dict) and part.get("type", "text") != "text":
        raise Unsupported(f"{key} has a part of type {show(part['type'])}; only text and images are served")
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise wrong(f"the text of each part of {key}", "a string", text)
    return text


def _call(key: str, call: object) -> dict[str, Any]:
    if not isinstance(call, dict):
        raise wrong(f"each entry of {key}", "an object", call)
    if isinstance(function := call.get("function"), dict):
        return call | {"function": function | {"arguments": read_arguments(function.get("arguments"))}}
    return call
