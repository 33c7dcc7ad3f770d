"""The client for asyncio. Make it inside the loop that uses it."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Self

import grpc

from bulkhead.client.answer import Answer, Chunk
from bulkhead.client.pooling import AsyncPoolingCalls
from bulkhead.client.request import Request
from bulkhead.client.wire import CHANNEL_OPTIONS, LARGE_BYTES, read_chunk, streaming_method, transport_error


class AsyncClient(AsyncPoolingCalls):
    def __init__(self, address: str = "127.0.0.1:8001", model: str = "llm", timeout_s: float = 600.0) -> None:
        self.address, self.model, self.timeout_s = address, model, timeout_s
        self.channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        """Also good for Triton's other calls, through tritonclient's `GRPCInferenceServiceStub`."""
        self._infer = streaming_method(self.channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def stream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Closing the generator, or cancelling its task, cancels the request."""
        call = self._infer(request.message(self.model), timeout=self.timeout_s)
        try:
            async for message in call:
                large = message.ByteSize() > LARGE_BYTES
                yield await asyncio.to_thread(read_chunk, message) if large else read_chunk(message)
        except grpc.RpcError as error:
            raise transport_error(error, self.address) from None
        finally:
            call.cancel()

    async def generate(self, request: Request) -> Answer:
        answer = Answer()
        async for chunk in self.stream(request):
            answer.add(chunk)
        return answer

    async def close(self) -> None:
        await self.channel.close()
