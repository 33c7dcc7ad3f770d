"""Bulkhead under Triton, over gRPC. Replicas take requests in turn, and none is resumed or sent again."""

import itertools
import struct
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from time import perf_counter

import grpc
from tritonclient.grpc import service_pb2

from bulkhead.bench.target import BenchRequest, RawResponses, Reply
from bulkhead.client import Request
from bulkhead.client.wire import CHANNEL_OPTIONS, read_chunk, transport_error
from bulkhead.errors import Unavailable


class GrpcTarget:
    def __init__(self, addresses: str | Sequence[str], model: str = "llm") -> None:
        self._addresses = [addresses] if isinstance(addresses, str) else addresses
        self._model = model

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as channels:
            methods = {}
            for address in self._addresses:
                channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
                await channels.enter_async_context(channel)
                methods[address] = channel.unary_stream("/inference.GRPCInferenceService/ModelStreamInfer")
            self._turns = itertools.cycle(methods.items())
            yield

    def encode(self, request: BenchRequest) -> bytes:
        return bytes(Request(request.prompt, request.sampling()).message(self._model).SerializeToString())

    async def send(self, encoded: bytes, responses: RawResponses) -> None:
        address, infer = next(self._turns)
        call = infer(encoded)
        try:
            async for message in call:
                responses.append((perf_counter(), message))
        except grpc.RpcError as error:
            raise transport_error(error, address) from None
        finally:
            call.cancel()

    def decode(self, responses: RawResponses) -> Reply:
        reply = Reply()
        for time, message in responses:
            try:
                chunk = read_chunk(service_pb2.ModelStreamInferResponse.FromString(message))
            except (KeyError, struct.error):
                raise Unavailable(f"the model {self._model} does not report token counts") from None
            reply.add(time, chunk.num_tokens)
            reply.prompt_tokens = chunk.num_input_tokens
        return reply
