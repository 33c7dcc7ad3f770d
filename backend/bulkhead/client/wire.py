"""Requests and responses as Python records, to and from Triton's gRPC messages."""

import itertools
import json
import re
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
import msgspec
from tritonclient.grpc import service_pb2

from bulkhead.errors import (
    BulkheadError,
    Cancelled,
    DeadlineExceeded,
    InvalidArgument,
    NotFound,
    Unavailable,
    error_for,
)
from bulkhead.prompts import Chat, Prompt

_COUNTS = ("finish_reason", "num_input_tokens", "num_output_tokens")
LARGE_BYTES = 256 << 10
_NOT_NOW = re.compile(
    r"no available versions|not at ready state|is not healthy|[Ss]erver (is )?(not ready|exiting|stopping)"
)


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
        for output in {*_COUNTS, *self.returns}:
            add(f"return_{output}", "BOOL", 1, b"\1")
        if self.logprob_bytes:
            message.parameters["logprob_bytes"].bool_param = True
        return message


@dataclass(slots=True)
class Sample:
    text: str = ""
    num_tokens: int = 0
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    cumulative_logprob: float | None = None
    logprobs: list[dict[str, dict[str, Any]]] = field(default_factory=list)


@dataclass(slots=True)
class Chunk:
    """One response: what is new for each sample. It may hold several tokens."""

    samples: list[Sample]
    num_input_tokens: int = 0
    prompt_logprobs: list[dict[str, dict[str, Any]] | None] | None = None
    time: float = field(default_factory=time.monotonic)
    """When it arrived."""
    first_prompt_token: str | None = field(default=None, kw_only=True)

    @property
    def text(self) -> str:
        """Of the first sample, as are `token_ids` and `finish_reason`."""
        return self.samples[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.samples[0].token_ids

    @property
    def finish_reason(self) -> str | None:
        return self.samples[0].finish_reason

    @property
    def num_tokens(self) -> int:
        """Of all samples."""
        return sum(sample.num_tokens for sample in self.samples)


@dataclass(slots=True)
class Answer(Chunk):
    """A request's chunks, joined. Its `time` is when the request was sent."""

    samples: list[Sample] = field(default_factory=lambda: [Sample()])
    chunks: list[Chunk] = field(default_factory=list)

    def add(self, chunk: Chunk) -> None:
        self.samples += [Sample() for _ in chunk.samples[len(self.samples) :]]
        for mine, new in zip(self.samples, chunk.samples, strict=True):
            mine.text += new.text
            mine.num_tokens += new.num_tokens
            mine.token_ids += new.token_ids
            mine.logprobs += new.logprobs
            mine.finish_reason, mine.cumulative_logprob = new.finish_reason, new.cumulative_logprob
        self.num_input_tokens = chunk.num_input_tokens
        if chunk.prompt_logprobs:
            self.prompt_logprobs, self.first_prompt_token = chunk.prompt_logprobs, chunk.first_prompt_token
        self.chunks.append(chunk)

    @property
    def first_token_s(self) -> float:
        return self.chunks[0].time - self.time

    @property
    def longest_pause_s(self) -> float:
        return max((b.time - a.time for a, b in itertools.pairwise(self.chunks)), default=0.0)


def read_chunk(message: Any) -> Chunk:
    """Decode a `ModelStreamInferResponse`, or raise the error that it carries."""
    if message.error_message:
        raise _error_in(message.error_message)
    response = message.infer_response
    raw = dict(zip([output.name for output in response.outputs], response.raw_output_contents, strict=True))
    chunk = Chunk([Sample(text) for text in _strings(raw["text_output"])])
    samples = chunk.samples
    for sample, (count,) in zip(samples, struct.iter_unpack("<I", raw["num_output_tokens"]), strict=True):
        sample.num_tokens = count
    for sample, reason in zip(samples, _strings(raw.get("finish_reason", b"")), strict=False):
        sample.finish_reason = None if reason == "None" else reason
    for name in raw.keys() & {"token_ids", "logprobs"}:
        for sample, text in zip(samples, _strings(raw[name]), strict=True):
            setattr(sample, name, _parse_list(text) or [])
    if "cumulative_logprob" in raw:
        for sample, (total,) in zip(
            samples, struct.iter_unpack("<f", raw["cumulative_logprob"]), strict=True
        ):
            sample.cumulative_logprob = total
    if "prompt_logprobs" in raw:
        chunk.prompt_logprobs = _parse_list(next(_strings(raw["prompt_logprobs"])))
    if "first_prompt_token" in raw:
        chunk.first_prompt_token = next(_strings(raw["first_prompt_token"]))
    (chunk.num_input_tokens,) = struct.unpack("<I", raw["num_input_tokens"])
    return chunk


def streaming_method(channel: Any) -> Any:
    """`ModelStreamInfer` with one request to a call, so that each can be cancelled alone."""
    return channel.unary_stream(
        "/inference.GRPCInferenceService/ModelStreamInfer",
        request_serializer=service_pb2.ModelInferRequest.SerializeToString,
        response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
    )


CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.use_local_subchannel_pool", 1),
)


def transport_error(error: Any, address: str) -> BulkheadError:
    """Translate a `grpc.RpcError`."""
    if error.code() == grpc.StatusCode.CANCELLED:
        return Cancelled()
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineExceeded(f"the server at {address} did not finish the request in time")
    return Unavailable(f"the call to {address} failed: {error.details()}")


def _error_in(text: str) -> BulkheadError:
    if coded := re.match(r"([A-Z_]{8,}): (.*)", text, re.DOTALL):
        return error_for(coded[1], coded[2])
    # The rest are Triton's own, which carry no code.
    if _NOT_NOW.search(text):
        return Unavailable(text)
    return NotFound(text) if "unknown model" in text else InvalidArgument(text)


def _parse_list(text: str) -> Any:
    if len(text) < LARGE_BYTES:
        return json.loads(text)
    # One call would keep the GIL for seconds.
    return [msgspec.json.decode(item) for item in msgspec.json.decode(text, type=list[msgspec.Raw])]


def _strings(data: bytes) -> Iterator[str]:
    at = 0
    while at < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4], "little")
        yield data[at + 4 : end].decode()
        at = end
