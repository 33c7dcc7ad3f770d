"""`/v1/chat/completions`."""

from starlette.responses import Response

from bulkhead import limits, values
from bulkhead.client import AsyncClient, Chunk, Request, Sample
from bulkhead.errors import InvalidArgument
from bulkhead.gateway import fields, logprobs
from bulkhead.gateway.catalog import Catalog, Target
from bulkhead.gateway.fields import Body
from bulkhead.gateway.replies import Job, reply
from bulkhead.gateway.tools import briefing, grammar
from bulkhead.gateway.tools.offer import read_offer
from bulkhead.gateway.tools.reader import CallReader
from bulkhead.gateway.tools.styles import style_for
from bulkhead.prompts import Chat

KEYS = {*fields.GENERATION_KEYS, "messages", "max_completion_tokens", "logprobs", "top_logprobs"}
KEYS |= {"tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"}

_role = values.one_of("system", "user", "assistant", "tool", developer="system", ipython="tool")


async def chat(client: AsyncClient, catalog: Catalog, target: Target, body: Body) -> Response:
    messages = _read_messages(body.get("messages"))
    sampling = fields.read_sampling(body, target)
    sampling["max_tokens"] = _read_max_tokens(body)
    top = _read_top(body)
    if top is not None:
        sampling["logprobs"] = top
    schema, offer = fields.read_answer_schema(body), read_offer(body)

    tools, style = body.get("tools") or None, None
    if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        tool_format = (await catalog.describe_serving(target.model)).tool_format
        if tool_format is None:
            messages, tools = briefing.spell_out(messages, tools if offer else None), None
        if offer:
            style = style_for(tool_format, offer.required)
    if offer and style:
        if source := grammar.for_calls(offer, style, schema):
            fields.constrain(sampling, {"grammar": source}, "this use of tools")
        elif style.tagged:
            # Some tokenizers count the tags among their special tokens.
            sampling.setdefault("skip_special_tokens", False)
    elif schema is not None:
        fields.constrain(sampling, {"json": schema}, "response_format")

    async def choices(_: int, first: Chunk) -> list[_Choice]:
        return [
            _Choice(index, top, CallReader(style, offer.functions) if offer and style else None)
            for index in range(len(first.samples))
        ]

    stream = fields.flag(body, "stream")
    chat = Chat(messages, tools, body.get("chat_template_kwargs"))
    request = Request(chat, sampling, stream, ["logprobs"] * (top is not None), target.model)
    kind = "chat.completion.chunk" if stream else "chat.completion"
    return await reply(client, Job(target.id, "chatcmpl", kind, [request], choices), body)


def _read_messages(value: object) -> list[Body]:
    """The model checks their contents."""
    if not isinstance(value, list) or not value:
        raise values.wrong("messages", 'a list such as [{"role": "user", "content": "Hello"}]', value)
    messages = []
    for at, raw in enumerate(value):
        if not isinstance(raw, dict):
            raise values.wrong(f"messages[{at}]", "an object with a role and a content", raw)
        message = raw | {"role": _role(f"messages[{at}].role", raw.get("role"))}
        # Templates take the mere key for a call.
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        messages.append(message)
    return messages


def _read_max_tokens(body: Body) -> int | None:
    read = values.integer(1, values.INT64_MAX)
    given = {read(key, body[key]) for key in ("max_completion_tokens", "max_tokens") if key in body}
    if len(given) > 1:
        raise InvalidArgument("max_tokens and max_completion_tokens differ; give one")
    return given.pop() if given else None


def _read_top(body: Body) -> int | None:
    top = values.integer(0, limits.MAX_LOGPROBS)("top_logprobs", body.get("top_logprobs", 0))
    if fields.flag(body, "logprobs"):
        return top
    if top:
        raise InvalidArgument("top_logprobs needs logprobs to be true")
    return None


class _Choice:
    def __init__(self, index: int, top: int | None, reader: CallReader | None) -> None:
        self._index, self._top, self._reader = index, top, reader
        self._begun = False

    def whole(self, sample: Sample) -> Body:
        message: Body = {"role": "assistant", "content": sample.text, "refusal": None}
        if self._reader:
            content, calls = self._reader.read(sample.text, last=True)
            message["content"] = content
            if calls:
                calls = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
                message |= {"content": content or None, "tool_calls": calls}
        return self._around("message", message, sample)

    def delta(self, sample: Sample) -> Body | None:
        content, delta = sample.text, dict[str, object]()
        if self._reader:
            content, calls = self._reader.read(content, last=sample.finish_reason is not None)
            if calls:
                delta["tool_calls"] = calls
        if content:
            delta["content"] = content
        elif not (delta or sample.logprobs or sample.finish_reason):
            return None
        # The role has no event of its own, which a load generator would time as the first token.
        if not self._begun:
            self._begun = True
            delta = {"role": "assistant", "content": None if "tool_calls" in delta else ""} | delta
        return self._around("delta", delta, sample)

    def _around(self, key: str, content: Body, sample: Sample) -> Body:
        reason = sample.finish_reason
        if reason == "stop" and self._reader and self._reader.called:
            reason = "tool_calls"
        scores = None if self._top is None else logprobs.for_chat(sample.logprobs, self._top)
        return {"index": self._index, key: content, "logprobs": scores, "finish_reason": reason}
