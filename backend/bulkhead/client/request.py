"""A request, and the gRPC message that carries it."""

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritonclient.grpc import service_pb2

from bulkhead.client.images import as_text, with_images_as_text
from bulkhead.errors import InvalidArgument
from bulkhead.image_sources import split_prompt
from bulkhead.prompts import Chat, Prompt, TextPair
from bulkhead.tasks import PoolingTask, check_text

_ALWAYS_RETURNED = ("finish_reason", "num_input_tokens", "num_output_tokens")


@dataclass(frozen=True)
class Request:
    prompt: Prompt | TextPair
    sampling: Mapping[str, Any] = field(default_factory=dict)
    stream: bool = True
    returns: Sequence[str] = ()
    """Optional outputs, such as `token_ids` or `logprobs`. The counts always come."""
    model: str | None = None
    """In place of the client's."""
    embed: bool = False
    """Ask for the prompt's embedding, which comes as JSON text. `sampling` may hold `dimensions`."""
    logprob_bytes: bool = field(default=False, kw_only=True)
    """In logprobs, a token that is part of a character also has its `bytes`."""
    tokenize: Mapping[str, bool] | None = field(default=None, kw_only=True)
    """Only tokenize the prompt, or decode its ids. It may hold `add_special_tokens` and `token_names`."""
    task: PoolingTask | None = field(default=None, kw_only=True)
    """Ask for a JSON list of numbers in place of text. `sampling` then holds the `pooling_params`."""

    def message(self, model: str) -> Any:
        message = service_pb2.ModelInferRequest(model_name=self.model or model)

        def add(name: str, datatype: str, count: int, data: bytes) -> None:
            message.inputs.add(name=name, datatype=datatype, shape=[count])
            message.raw_input_contents.append(data)

        def add_text(name: str, text: str) -> None:
            add(name, "BYTES", 1, _element(text))

        def add_json(name: str, value: object) -> None:
            # Escapes and blanks would count towards the model's limit. Only a lone surrogate needs one.
            text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)
            add_text(name, text.encode(errors="backslashreplace").decode())

        prompt, images = split_prompt(self.prompt)
        if images:
            elements = (_element(as_text(image)) for image in images)
            add("image", "BYTES", len(images), b"".join(elements))
        if self.task:
            add_json(*_pooling_input(self.task, prompt, self.sampling))
        elif self.embed:
            dimensions = self.sampling.get("dimensions")
            pooling = {} if dimensions is None else {"dimensions": [dimensions]}
            add_json("embedding_request", {"input": prompt, "pooling_params": pooling})
        elif isinstance(prompt, str):
            add_text("text_input", prompt)
        elif isinstance(prompt, Chat):
            # An older server refuses a key that it does not know.
            chat = {key: value for key, value in vars(prompt).items() if value is not False}
            add_json("messages", chat | {"messages": with_images_as_text(prompt.messages)})
        else:
            try:
                add("prompt_token_ids", "INT32", len(prompt), struct.pack(f"<{len(prompt)}i", *prompt))
            except struct.error:
                raise InvalidArgument("the prompt's token ids must be 32-bit integers") from None
        if not (self.embed or self.task):
            add_json("sampling_parameters", dict(self.sampling))
            add("stream", "BOOL", 1, bytes([self.stream]))
            add("exclude_input_in_output", "BOOL", 1, b"\1")
        for output in {*_ALWAYS_RETURNED, *self.returns}:
            add(f"return_{output}", "BOOL", 1, b"\1")
        if self.tokenize is not None:
            add("tokenize", "BOOL", 1, b"\1")
            for name, value in self.tokenize.items():
                message.parameters[name].bool_param = value
        if self.logprob_bytes:
            message.parameters["logprob_bytes"].bool_param = True
        return message


def resume_inputs(record: bytes | None) -> bytes:
    """What makes a request's message resumable, or resumes it from `record`, encoded to follow it."""
    message = service_pb2.ModelInferRequest()
    # The client moves a stream off a stopping server itself, as only it knows if another can take it.
    inputs = [("resumable", "BOOL", b"\1"), ("hand_over", "BOOL", b"\0")]
    if record:
        inputs.append(("resume", "BYTES", struct.pack("<I", len(record)) + record))
    for name, datatype, data in inputs:
        message.inputs.add(name=name, datatype=datatype, shape=[1])
        message.raw_input_contents.append(data)
    encoded: bytes = message.SerializeToString()
    return encoded


def _pooling_input(task: PoolingTask, prompt: Any, params: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    rest = {"pooling_params": dict(params)}
    check_text(prompt, task)
    if task == "score":
        return "score_request", {"query": prompt.first, "document": prompt.second} | rest
    text = {"text": prompt.first, "text_pair": prompt.second} if isinstance(prompt, TextPair) else prompt
    return "embedding_request" if task == "embed" else "classification_request", {"input": text} | rest


def _plain(value: Any) -> Any:
    """What JSON can hold of numpy's arrays and numbers."""
    if not hasattr(value, "tolist"):
        raise InvalidArgument(
            f"the request has a value of type {type(value).__name__}, which JSON cannot hold"
        )
    return value.tolist()


def _element(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return struct.pack("<I", len(data)) + data
