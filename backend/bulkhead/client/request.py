"""A request, and the gRPC message that carries it."""

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritonclient.grpc import service_pb2

from bulkhead.errors import (
    InvalidArgument,
)
from bulkhead.prompts import Chat, Prompt

_ALWAYS_RETURNED = ("finish_reason", "num_input_tokens", "num_output_tokens")


@dataclass(frozen=True)
class Request:
    prompt: Prompt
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

    def message(self, model: str) -> Any:
        message = service_pb2.ModelInferRequest(model_name=self.model or model)

        def add(name: str, datatype: str, count: int, data: bytes) -> None:
            message.inputs.add(name=name, datatype=datatype, shape=[count])
            message.raw_input_contents.append(data)

        def add_text(name: str, text: str) -> None:
            data = text.encode(errors="surrogatepass")
            add(name, "BYTES", 1, struct.pack("<I", len(data)) + data)

        def add_json(name: str, value: object) -> None:
            # Escapes and blanks would count towards the model's limit. Only a lone surrogate needs one.
            text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
            add_text(name, text.encode(errors="backslashreplace").decode())

        prompt = self.prompt
        if self.embed:
            dimensions = self.sampling.get("dimensions")
            pooling = {} if dimensions is None else {"dimensions": [dimensions]}
            add_json("embedding_request", {"input": prompt, "pooling_params": pooling})
        elif isinstance(prompt, str):
            add_text("text_input", prompt)
        elif isinstance(prompt, Chat):
            add_json("messages", vars(prompt))
        else:
            try:
                add("prompt_token_ids", "INT32", len(prompt), struct.pack(f"<{len(prompt)}i", *prompt))
            except struct.error:
                raise InvalidArgument("the prompt's token ids must be 32-bit integers") from None
        if not self.embed:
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
