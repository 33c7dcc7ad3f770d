"""The client for threads. Each open call has a thread; for many thousands use `AsyncClient`."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import grpc

from bulkhead.client.answer import Answer, Chunk
from bulkhead.client.pooling import PoolingCalls
from bulkhead.client.request import Request
from bulkhead.client.wire import CHANNEL_OPTIONS, read_chunk, streaming_method, transport_error
from bulkhead.errors import BulkheadError, Cancelled, Unavailable


class Call:
    """A request on its way. Every wait ends by the client's timeout, which is the call's deadline."""

    def __init__(self, start: Callable[[], Any], address: str) -> None:
        self.answer = Answer()
        """What has come so far."""
        self.error: BulkheadError | None = None
        self.done = False
        self._changed = threading.Condition()
        self._responses = start()
        threading.Thread(target=self._receive, args=(address,), daemon=True).start()

    def __iter__(self) -> Iterator[Chunk]:
        seen = 0
        while True:
            with self._changed:
                while len(self.answer.chunks) == seen and not self.done:
                    self._changed.wait()
                new = self.answer.chunks[seen:]
            if not new:
                self.result()
                return
            seen += len(new)
            yield from new

    def wait_for_tokens(self, count: int = 1) -> None:
        """Return once that many have come, or the call has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self.done or self.answer.num_tokens >= count)

    def wait(self) -> BulkheadError | None:
        """Wait for the end, and return the error if there was one."""
        with self._changed:
            self._changed.wait_for(lambda: self.done)
        return self.error

    def result(self) -> Answer:
        if error := self.wait():
            raise error
        return self.answer

    def cancel(self) -> None:
        self._responses.cancel()

    def _receive(self, address: str) -> None:
        try:
            for message in self._responses:
                chunk = read_chunk(message)
                with self._changed:
                    self.answer.add(chunk)
                    self._changed.notify_all()
        except BulkheadError as error:
            self.error = error
        except grpc.RpcError as error:
            self.error = transport_error(error, address)
        except grpc.FutureCancelledError:
            self.error = Cancelled()
        except Exception as error:
            self.error = Unavailable(f"{address} sent a response that is not Bulkhead's: {error!r}")
        with self._changed:
            self.done = True
            self._changed.notify_all()


class Client(PoolingCalls):
    def __init__(self, address: str = "127.0.0.1:8001", model: str = "llm", timeout_s: float = 600.0) -> None:
        self.address, self.model, self.timeout_s = address, model, timeout_s
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._infer = streaming_method(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def submit(self, request: Request) -> Call:
        """Send the request and return at once."""
        message = request.message(self.model)
        return Call(lambda: self._infer(message, timeout=self.timeout_s), self.address)

    def generate(self, request: Request) -> Answer:
        return self.submit(request).result()

    def close(self) -> None:
        """Open calls are cancelled."""
        self._channel.close()
