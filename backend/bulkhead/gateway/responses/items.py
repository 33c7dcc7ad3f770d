"""From `instructions` and the items of `input` to chat messages."""

from bulkhead import values
from bulkhead.errors import Unsupported
from bulkhead.gateway.chat.request import read_turns
from bulkhead.gateway.chat.transcript import Transcript, image_part, text_part
from bulkhead.gateway.fields import Body, read_objects, read_text
from bulkhead.gateway.responses.tools import CUSTOM_ARGUMENT, Toolset, function_name

STATELESS = "this server stores nothing, so send the whole conversation in input"

_role = values.one_of("system", "user", "assistant", developer="system")


def read_input(body: Body, toolset: Toolset) -> list[Body]:
    """An item may add to `toolset`."""
    transcript = Transcript()
    if instructions := read_text("instructions", body.get("instructions", "")):
        transcript.add_system([text_part(instructions)])
    given = body.get("input")
    for key, item in read_turns(
        "input", [{"role": "user", "content": given}] if isinstance(given, str) else given
    ):
        _add_item(transcript, toolset, key, item)
    return transcript.messages()


def _add_item(transcript: Transcript, toolset: Toolset, key: str, item: Body) -> None:
    def text_at(name: str) -> str:
        return read_text(f"{key}.{name}", item.get(name))

    match kind := item.get("type", "item_reference" if item.keys() == {"id"} else "message"):
        case "message":
            add = {"system": transcript.add_system, "user": transcript.add_user}
            role = _role(f"{key}.role", item.get("role"))
            add.get(role, transcript.add_assistant)(_parts(f"{key}.content", item.get("content")))
        case "reasoning":
            source = "content" if item.get("content") else "summary"
            for where, part in read_objects(f"{key}.{source}", item.get(source, [])):
                transcript.add_reasoning(read_text(f"{where}.text", part.get("text")))
        case "function_call":
            transcript.add_call(text_at("call_id"), function_name(key, item), text_at("arguments"))
        case "custom_tool_call":
            transcript.add_call(
                text_at("call_id"), function_name(key, item), {CUSTOM_ARGUMENT: text_at("input")}
            )
        case "function_call_output" | "custom_tool_call_output":
            transcript.add_result(text_at("call_id"), _parts(f"{key}.output", item.get("output")))
        case "additional_tools":
            toolset.add(f"{key}.tools", item.get("tools"))
        case "item_reference":
            raise Unsupported(f"{key} refers to an earlier item: {STATELESS}")
        case _:
            raise Unsupported(
                f"{key} has the type {values.show(kind)}; "
                "only messages, reasoning, and calls and outputs of function and custom tools are supported"
            )


def _parts(key: str, content: object) -> list[Body]:
    if isinstance(content, str):
        return [text_part(content)]
    return [_part(*each) for each in read_objects(key, content, "a string or a list of parts")]


def _part(key: str, part: Body) -> Body:
    match kind := part.get("type"):
        case "input_text" | "output_text" | "text":
            return text_part(read_text(f"{key}.text", part.get("text")))
        case "refusal":
            return text_part(read_text(f"{key}.refusal", part.get("refusal")))
        case "input_image" if "image_url" not in part and "file_id" in part:
            raise Unsupported(
                f"{key} names a file, and this server stores none; send a data URL in image_url"
            )
        case "input_image":
            return image_part(read_text(f"{key}.image_url", part.get("image_url")))
    raise Unsupported(f"{key} has the type {values.show(kind)}; only text and images are supported")
