"""Triton's streaming gRPC call: its channel, and the decoding of its responses and errors."""

import json
import re
import struct
from collections.abc import Iterator
from typing import Any

import grpc
import msgspec
from tritonclient.grpc import service_pb2, service_pb2_grpc

from bulkhead.client.answer import Chunk, Sample
from bulkhead.errors import (
    BulkheadError,
    Cancelled,
    DeadlineExceeded,
    InvalidArgument,
    NotFound,
    Unavailable,
    error_for,
)

CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 400),
    ("grpc.dns_min_time_between_resolutions_ms", 3000),
    ("grpc.use_local_subchannel_pool", 1),
)
LARGE_BYTES = 256 << 10
_UNAVAILABLE = re.compile(
    r"no available versions|not at ready state|is not healthy|[Ss]erver (is )?(not ready|exiting|stopping)"
)

Payload = tuple[Any, bytes]
"""A `ModelInferRequest`, and more of its fields that are encoded already."""


def read_chunk(message: Any) -> Chunk:
    """Decode a `ModelStreamInferResponse`, or raise the error that it carries."""
    if message.error_message:
        raise error_in(message.error_message)
    response = message.infer_response
    raw = dict(zip([output.name for output in response.outputs], response.raw_output_contents, strict=True))
    chunk = Chunk([Sample(text) for text in _strings(raw["text_output"])])
    samples = chunk.samples
    for sample, (count,) in zip(samples, struct.iter_unpack("<I", raw["num_output_tokens"]), strict=True):
        sample.num_tokens = count
    for sample, reason in zip(samples, _strings(raw.get("finish_reason", b"")), strict=False):
        sample.finish_reason = None if reason == "None" else reason
    if "token_ids" in raw:
        for sample, text in zip(samples, _strings(raw["token_ids"]), strict=True):
            sample.token_ids = msgspec.json.decode(text)
    if "logprobs" in raw:
        for sample, text in zip(samples, _strings(raw["logprobs"]), strict=True):
            sample.logprobs = _parse_list(text) or []
    if "resume_token" in raw:
        chunk.resume_token = next(_strings(raw["resume_token"]))
    if "cumulative_logprob" in raw:
        for sample, (total,) in zip(
            samples, struct.iter_unpack("<f", raw["cumulative_logprob"]), strict=True
        ):
            sample.cumulative_logprob = total
    if "prompt_logprobs" in raw:
        chunk.prompt_logprobs = _parse_list(next(_strings(raw["prompt_logprobs"])))
    if "first_prompt_token" in raw:
        chunk.first_prompt_token = next(_strings(raw["first_prompt_token"]))
    if "input_token_ids" in raw:
        chunk.input_token_ids = msgspec.json.decode(next(_strings(raw["input_token_ids"])))
    if "num_cached_tokens" in raw:
        (chunk.num_cached_tokens,) = struct.unpack("<I", raw["num_cached_tokens"])
    chunk.starts_in_reasoning = raw.get("starts_in_reasoning") == b"\1"
    if "stop_reason" in raw:
        for sample, reason in zip(samples, _strings(raw["stop_reason"]), strict=True):
            sample.stop_reason = reason or None
    (chunk.num_input_tokens,) = struct.unpack("<I", raw["num_input_tokens"])
    return chunk


class Connection:
    """A channel to one server, for threads or for asyncio, with the calls that a client makes on it."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.infer = streaming_method(channel, _serialize)
        self.triton = service_pb2_grpc.GRPCInferenceServiceStub(channel)

    def metadata(self, model: str, timeout_s: float) -> Any:
        return self.triton.ModelMetadata(service_pb2.ModelMetadataRequest(name=model), timeout=timeout_s)

    def ping(self, timeout_s: float) -> Any:
        """It fails on a server that is stopping, whose models look as if they had been unloaded."""
        return self.triton.ServerLive(service_pb2.ServerLiveRequest(), timeout=timeout_s)


def _serialize(payload: Payload) -> bytes:
    """Protobuf joins the lists of messages that follow each other, so a large prompt is built only once."""
    message, more = payload
    encoded: bytes = message.SerializeToString()
    return encoded + more


def streaming_method(channel: Any, serialize: Any = service_pb2.ModelInferRequest.SerializeToString) -> Any:
    """`ModelStreamInfer` with one request to a call, so that each can be cancelled alone."""
    return channel.unary_stream(
        "/inference.GRPCInferenceService/ModelStreamInfer",
        request_serializer=serialize,
        response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
    )


def call_error(cause: Exception, address: str) -> BulkheadError:
    """Translate whatever a call, or the reading of its responses, has raised."""
    if isinstance(cause, BulkheadError):
        return cause
    if isinstance(cause, grpc.RpcError):
        return transport_error(cause, address)
    if isinstance(cause, grpc.FutureCancelledError):
        return Cancelled()
    return Unavailable(f"{address} sent a response that is not Bulkhead's: {cause!r}")


def transport_error(error: Any, address: str) -> BulkheadError:
    """Translate a `grpc.RpcError`."""
    if error.code() == grpc.StatusCode.CANCELLED:
        return Cancelled()
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineExceeded(f"the server at {address} did not finish the request in time")
    if error.code() == grpc.StatusCode.NOT_FOUND:
        return NotFound(error.details())
    return Unavailable(f"the call to {address} failed: {error.details()}")


def error_in(text: str) -> BulkheadError:
    if coded := re.match(r"([A-Z_]{8,}): (.*)", text, re.DOTALL):
        return error_for(coded[1], coded[2])
    # The rest are Triton's own, which carry no code.
    if _UNAVAILABLE.search(text):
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
