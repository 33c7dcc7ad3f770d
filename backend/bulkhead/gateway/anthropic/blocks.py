"""From `system` and the content blocks of `messages` to chat messages."""

from bulkhead import values
from bulkhead.errors import Unsupported
from bulkhead.gateway.anthropic.signatures import omitted_thinking
from bulkhead.gateway.chat.request import read_turns
from bulkhead.gateway.chat.transcript import Transcript, image_part, text_part
from bulkhead.gateway.fields import Body, as_object, flag, read_objects, read_text

# Claude Code starts its system prompt with this block. It changes often, which would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"

_role = values.one_of("user", "assistant", "system")


def read_messages(body: Body) -> list[Body]:
    transcript = Transcript()
    system = _parts("system", body.get("system") or [])
    transcript.add_system([part for part in system if not part.get("text", "").startswith(_BILLING)])
    for key, message in read_turns("messages", body.get("messages")):
        role, content = _role(f"{key}.role", message.get("role")), message.get("content")
        if role == "system":
            transcript.add_system(_parts(f"{key}.content", content))
        elif role == "user":
            _add_user(transcript, _blocks(f"{key}.content", content))
        else:
            _add_assistant(transcript, _blocks(f"{key}.content", content))
    return transcript.messages()


def _add_user(transcript: Transcript, blocks: list[tuple[str, Body]]) -> None:
    """Results go first, since templates expect them right after their calls."""
    rest = []
    for key, block in blocks:
        if block.get("type") != "tool_result":
            rest += _parts_of(key, block)
            continue
        parts = _parts(f"{key}.content", block.get("content", ""))
        if flag(block, "is_error"):
            parts.insert(0, text_part("The call failed."))
        transcript.add_result(read_text(f"{key}.tool_use_id", block.get("tool_use_id")), parts)
    if rest or not blocks:
        transcript.add_user(rest)


def _add_assistant(transcript: Transcript, blocks: list[tuple[str, Body]]) -> None:
    for key, block in blocks:
        match block.get("type"):
            case "thinking":
                shown = read_text(f"{key}.thinking", block.get("thinking"))
                transcript.add_reasoning(shown or omitted_thinking(block.get("signature")))
            case "redacted_thinking":
                pass
            case "tool_use":
                call_id, name = (read_text(f"{key}.{each}", block.get(each)) for each in ("id", "name"))
                if not isinstance(arguments := block.get("input"), dict):
                    raise values.wrong(f"{key}.input", "an object", arguments)
                transcript.add_call(call_id, name, arguments)
            case _:
                transcript.add_assistant(_parts_of(key, block))


def _blocks(key: str, content: object) -> list[tuple[str, Body]]:
    if isinstance(content, str):
        return [(key, text_part(content))]
    return read_objects(key, content, "a string or a list of content blocks")


def _parts(key: str, content: object) -> list[Body]:
    return [part for each in _blocks(key, content) for part in _parts_of(*each)]


def _parts_of(key: str, block: Body) -> list[Body]:
    def texts(*names: str) -> list[Body]:
        return [text_part(read_text(f"{key}.{name}", block[name])) for name in names if name in block]

    match kind := block.get("type"):
        case "text":
            return [text_part(read_text(f"{key}.text", block.get("text")))]
        case "image":
            return [image_part(_image_url(f"{key}.source", block.get("source")))]
        case "document":
            return texts("title", "context") + _document(f"{key}.source", block.get("source"))
        case "search_result":
            return texts("title", "source") + _parts(f"{key}.content", block.get("content"))
        case "tool_reference":
            return texts("tool_name")
    raise Unsupported(f"{key} is a block of the type {values.show(kind)}, which is not supported there")


def _image_url(key: str, value: object) -> str:
    source = as_object(key, value)
    if source.get("type") == "url":
        return read_text(f"{key}.url", source.get("url"))
    if source.get("type") != "base64":
        raise Unsupported(f"{key} has the type {values.show(source.get('type'))}; send the image as base64")
    media_type, data = (read_text(f"{key}.{each}", source.get(each)) for each in ("media_type", "data"))
    return f"data:{media_type};base64,{data}"


def _document(key: str, value: object) -> list[Body]:
    source = as_object(key, value)
    if source.get("type") == "content":
        return _parts(f"{key}.content", source.get("content"))
    if source.get("type") != "text":
        raise Unsupported(f"{key} is a PDF or a stored file, which is not supported; send its text")
    return [text_part(read_text(f"{key}.data", source.get("data")))]
