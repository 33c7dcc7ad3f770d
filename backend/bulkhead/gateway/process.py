"""Runs the gateway's process: the HTTP server, signal handling, and the polling of the models."""

import asyncio
import contextlib
import gc
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import uvicorn
import uvloop
from starlette.types import ASGIApp

from bulkhead.client import AsyncClient
from bulkhead.errors import Unavailable
from bulkhead.gateway.api_errors import ApiError
from bulkhead.gateway.app import make_app
from bulkhead.gateway.catalog import Catalog
from bulkhead.gateway.middleware import REQUEST_TIMEOUT_S, Middleware
from bulkhead.values import show

_WATCH_S = 2.0
_FLUSH_S = 3
_KEEP_ALIVE_S = 620
"""Longer than clients and load balancers keep a connection, so that it is they who close it."""


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own drain would close the port at once, and cut off late streams without an error."""
        yield


def run(
    listener: socket.socket,
    address: str,
    models: Sequence[str],
    key: str | None,
    exit_timeout_s: float,
    on_ready: Callable[[], object],
    traces_endpoint: str | None = None,
) -> None:
    """Serve on `listener`, in front of the Triton at `address`, until a signal ends it."""

    async def main(connect: Callable[[], AsyncClient], wrap: Callable[[ASGIApp], ASGIApp]) -> None:
        async with connect() as client:
            catalog = Catalog(client, models)
            middleware = Middleware(make_app(client, catalog), key)
            server = _Server(_config(wrap(middleware)))
            tasks = [asyncio.create_task(_watch_models(catalog, middleware))]

            async def drain(timeout_s: float) -> None:
                await middleware.drain(timeout_s)
                server.should_exit = True

            def stop(timeout_s: float) -> None:
                middleware.refuse_new_requests()
                tasks.append(asyncio.create_task(drain(timeout_s)))

            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGINT, stop, 0)
            loop.add_signal_handler(signal.SIGTERM, stop, exit_timeout_s)
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                loop.add_signal_handler(signal.SIGHUP, stop, exit_timeout_s)
            # These objects live until exit, so full garbage collections need not walk them.
            gc.freeze()
            on_ready()
            await server.serve([listener])
            for task in tasks:
                task.cancel()

    if traces_endpoint is None:
        return uvloop.run(main(partial(AsyncClient, address, timeout_s=REQUEST_TIMEOUT_S), lambda app: app))
    from bulkhead.gateway import tracing

    with tracing.exporting_to(traces_endpoint) as tracer:
        connect = partial(tracing.TracedClient, address, REQUEST_TIMEOUT_S, tracer)
        uvloop.run(main(connect, partial(tracing.TracedApp, tracer=tracer)))


def _config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        interface="asgi3",
        # uvicorn's other parser puts no bound on a request's headers.
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_FLUSH_S,
    )


async def _watch_models(catalog: Catalog, middleware: Middleware) -> None:
    """Discover models while they are loaded, and abort the requests that wait for one that is lost."""
    while True:
        with contextlib.suppress(Unavailable):
            await catalog.names()
        for model in {open_request.model for open_request in middleware.open_requests if open_request.model}:
            if await catalog.is_lost(model):
                reason = f"the model {show(model)} no longer answers; try another replica"
                for open_request in middleware.open_requests:
                    if open_request.model == model:
                        open_request.abort(ApiError(503, "unavailable", reason))
        await asyncio.sleep(_WATCH_S)
