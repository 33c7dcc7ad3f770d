"""Chat messages from an API that sends items or blocks, in an order that every template takes."""

from bulkhead.gateway.fields import Body


def text_part(text: str) -> Body:
    return {"type": "text", "text": text}


def image_part(url: str) -> Body:
    return {"type": "image_url", "image_url": {"url": url}}


class Transcript:
    """Many templates take one system message, at the start, and insist that the other roles alternate."""

    def __init__(self) -> None:
        self._messages: list[Body] = []
        self._call_names: dict[str, str] = {}

    def add_system(self, parts: list[Body]) -> None:
        """After the start, instructions count as the user's."""
        if parts:
            at_start = not self._messages or self._messages[-1]["role"] == "system"
            self._turn("system" if at_start else "user")["content"] += parts

    def add_user(self, parts: list[Body]) -> None:
        self._turn("user")["content"] += parts

    def add_assistant(self, parts: list[Body]) -> None:
        self._turn("assistant")["content"] += parts

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        self._call_names[call_id] = name
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, parts: list[Body]) -> None:
        result: Body = {"role": "tool", "tool_call_id": call_id, "content": parts}
        if call_id in self._call_names:
            result["name"] = self._call_names[call_id]
        self._messages.append(result)

    def messages(self) -> list[Body]:
        return [_joined(message) for message in self._messages]

    def _turn(self, role: str) -> Body:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def _joined(message: Body) -> Body:
    parts, joined = message["content"], dict(message)
    if all(part["type"] == "text" for part in parts):
        joined["content"] = "\n".join(part["text"] for part in parts)
    if "reasoning" in message:
        joined["reasoning"] = "\n".join(message["reasoning"])
    return joined
