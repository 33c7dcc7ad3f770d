"""A request, and the gRPC message that carries it."""

import base64
import io
import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritonclient.grpc import service_pb2

from bulkhead.errors import (
    InvalidArgument,
)
from bulkhead.image_sources import is_pil_image, split_prompt
from bulkhead.prompts import Chat, Prompt, TextPair
from bulkhead.tasks import PoolingTask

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
            text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_base64)
            add_text(name, text.encode(errors="backslashreplace").decode())

        prompt, images = split_prompt(self.prompt)
        if images:
            elements = (_element(image if isinstance(image, str) else _base64(image)) for image in images)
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
            add_json("messages", {key: value for key, value in vars(prompt).items() if value is not False})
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


def _pooling_input(task: PoolingTask, prompt: Any, params: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    rest = {"pooling_params": dict(params)}
    if task == "score":
        if not isinstance(prompt, TextPair):
            raise InvalidArgument("a score needs a TextPair of a query and a document")
        return "score_request", {"query": prompt.first, "document": prompt.second} | rest
    text = {"text": prompt.first, "text_pair": prompt.second} if isinstance(prompt, TextPair) else prompt
    return "embedding_request" if task == "embed" else "classification_request", {"input": text} | rest


def _element(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return struct.pack("<I", len(data)) + data


def _base64(image: Any) -> str:
    """Of a file's bytes, or of a PIL image as a PNG."""
    if is_pil_image(image):
        file = io.BytesIO()
        savable = image if image.mode in ("RGB", "RGBA", "L", "LA", "P", "I;16") else image.convert("RGBA")
        savable.save(file, "PNG", compress_level=1, exif=image.getexif())
        image = file.getvalue()
    if not isinstance(image, bytes | bytearray | memoryview):
        raise TypeError(f"a value of type {type(image).__name__} is not JSON, a file's bytes or a PIL image")
    return base64.b64encode(image).decode()
