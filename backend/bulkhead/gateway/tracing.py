"""OpenTelemetry spans: one for each HTTP request, and one inside it for each call to a model.

Only a gateway that traces imports this. A span has names, counts and codes. It has no error's message and no
unknown path, as either may quote a prompt.
"""

import asyncio
import os
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bulkhead.client import AsyncClient, Chunk, Request
from bulkhead.errors import BulkheadError
from bulkhead.prompts import Chat

_FLUSH_S = 2.0
_CONTEXT_HEADERS = (b"traceparent", b"tracestate")
_METHODS = ("GET", "HEAD", "POST", "DELETE")


@contextmanager
def exporting_to(endpoint: str) -> Iterator[Tracer]:
    """Spans wait in a bounded queue for another thread, so a slow collector costs only spans."""
    resource = Resource.create({} if _service_is_named() else {"service.name": "bulkhead"})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
    try:
        yield provider.get_tracer("bulkhead")
    finally:
        # The library would wait 30 s for a collector that is down.
        flushing = threading.Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_S)


def _service_is_named() -> bool:
    return "OTEL_SERVICE_NAME" in os.environ or "service.name" in os.environ.get(
        "OTEL_RESOURCE_ATTRIBUTES", ""
    )


class TracedApp:
    """It goes around `Middleware`, so that refused requests have spans too."""

    def __init__(self, app: ASGIApp, tracer: Tracer) -> None:
        self._app, self._tracer = app, tracer
        self._propagator = TraceContextTextMapPropagator()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].split("/")[1:2] == ["health"]:
            return await self._app(scope, receive, send)
        headers = {
            name.decode(): value.decode("latin-1")
            for name, value in scope["headers"]
            if name in _CONTEXT_HEADERS
        }
        method = scope["method"] if scope["method"] in _METHODS else "_OTHER"

        async def noting_send(message: Message) -> None:
            if "status" in message:
                span.set_attribute("http.response.status_code", message["status"])
            await send(message)

        with self._tracer.start_as_current_span(
            method,
            self._propagator.extract(headers),
            SpanKind.SERVER,
            {"http.request.method": method},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            await self._app(scope, receive, noting_send)
            if route := scope.get("route"):
                span.update_name(f"{method} {route.path}")
                span.set_attribute("http.route", route.path)
            if error := scope["open_request"].error:
                status, code = error
                span.set_attribute("error.type", code)
                if status >= 500:
                    span.set_status(StatusCode.ERROR)


class TracedClient(AsyncClient):
    def __init__(self, tracer: Tracer, **options: Any) -> None:
        super().__init__(**options)
        self._tracer = tracer

    async def stream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        model, operation = request.model or self.model, _operation(request)
        span = self._tracer.start_span(f"{operation} {model}", kind=SpanKind.CLIENT)
        span.set_attributes({"gen_ai.operation.name": operation, "gen_ai.request.model": model})
        started, tokens, last = time.monotonic(), 0, None
        try:
            async with aclosing(super().stream(request)) as chunks:
                async for chunk in chunks:
                    if last is None:
                        _note_first(span, chunk, chunk.time - started)
                    tokens, last = tokens + chunk.num_tokens, chunk
                    yield chunk
        except (BulkheadError, asyncio.CancelledError, GeneratorExit) as error:
            span.set_attribute("error.type", error.code if isinstance(error, BulkheadError) else "CANCELLED")
            span.set_status(StatusCode.ERROR)
            raise
        finally:
            if last and operation in ("chat", "text_completion"):
                reasons = [sample.finish_reason for sample in last.samples if sample.finish_reason]
                span.set_attributes(
                    {"gen_ai.usage.output_tokens": tokens, "gen_ai.response.finish_reasons": reasons}
                )
            span.end()


def _operation(request: Request) -> str:
    if request.tokenize is not None:
        return "tokenize"
    if request.embed or request.task == "embed":
        return "embeddings"
    if request.task:
        return request.task
    return "chat" if isinstance(request.prompt, Chat) else "text_completion"


def _note_first(span: Span, chunk: Chunk, seconds: float) -> None:
    span.set_attributes(
        {
            "gen_ai.usage.input_tokens": chunk.num_input_tokens,
            "gen_ai.usage.cache_read.input_tokens": chunk.num_cached_tokens,
            "gen_ai.response.time_to_first_chunk": seconds,
        }
    )
