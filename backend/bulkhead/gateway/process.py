"""Runs the gateway's process: the HTTP server, signal handling, and the polling of the models."""

import asyncio
import contextlib
import gc
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp

from bulkhead.client import AsyncClient
from bulkhead.errors import Unavailable
from bulkhead.gateway.app import make_app
from bulkhead.gateway.catalog import Catalog
from bulkhead.gateway.health import PlannedUnloads
from bulkhead.gateway.middleware import REQUEST_TIMEOUT_S, Middleware

_WATCH_S = 2.0
_FLUSH_S = 3
_DRAINING_WAIT_S = 5.0
_KEEP_ALIVE_S = 620
"""Longer than clients and load balancers keep a connection, so that it is they who close it."""


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own drain would close the port at once, and cut off late streams without an error."""
        yield


def run(
    listener: socket.socket,
    client_options: Mapping[str, Any],
    models: Sequence[str],
    key: str | None,
    exit_timeout_s: float,
    on_ready: Callable[[], object],
    traces_endpoint: str | None = None,
) -> None:
    """Serve on `listener`, through an `AsyncClient` with those options, until a signal ends it."""
    options = {"timeout_s": REQUEST_TIMEOUT_S, **client_options}

    async def main(connect: Callable[[], AsyncClient], wrap: Callable[[ASGIApp], ASGIApp]) -> None:
        async with connect() as client:
            catalog, unloads = Catalog(client, models), PlannedUnloads()
            middleware = Middleware(make_app(client, catalog, unloads), key)
            server = _Server(_config(wrap(middleware)))
            tasks = [asyncio.create_task(_watch_models(catalog, unloads))]

            async def drain(timeout_s: float) -> None:
                await middleware.drain(timeout_s)
                server.should_exit = True

            def stop(timeout_s: float) -> None:
                middleware.refuse_new_requests()
                # Under `serve`, a server that goes down now is not started again.
                client.monitor.table.limit_resume_timeout(_DRAINING_WAIT_S)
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
        return uvloop.run(main(partial(AsyncClient, **options), lambda app: app))
    from bulkhead.gateway import tracing

    with tracing.exporting_to(traces_endpoint) as tracer:
        connect = partial(tracing.TracedClient, tracer, **options)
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


async def _watch_models(catalog: Catalog, unloads: PlannedUnloads) -> None:
    """Discover models while they are loaded, and see a planned unload through even if nobody asks."""
    while True:
        with contextlib.suppress(Unavailable):
            await catalog.names()
        for model in unloads.models:
            unloads.excuses(model, await catalog.describe(model), time.monotonic())
        await asyncio.sleep(_WATCH_S)
