"""What every request passes through: the API key check, limits, disconnect detection and draining."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bulkhead import limits
from bulkhead.gateway.anthropic.errors import error_response
from bulkhead.gateway.api_errors import ApiError, api_error_for

MAX_BODY_BYTES = limits.MAX_JSON_BYTES
_TAKE_IMAGES = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/tokenize")
MAX_HELD_BYTES = 256 << 20
MAX_UNREAD_BYTES = 256 << 20
MAX_OPEN_REQUESTS = 10_000
BODY_TIMEOUT_S = 60.0
REQUEST_TIMEOUT_S = 3600.0
ANSWER_TIMEOUT_S = 60.0
SMALL_BYTES = 32 << 10
# Once parsed, each entry of a list or an object takes memory, however short its text.
_BYTES_PER_ENTRY = 20
_CHUNK_BYTES = 256 << 10
_ERROR_SEND_TIMEOUT_S = 1.0


class OpenRequest:
    """One open request. A route finds it in its scope, under `open_request`."""

    def __init__(self, send: Send) -> None:
        self.body = bytearray()
        self.held_bytes = 0
        self.sending_large_body = False
        """A large JSON body is partly sent, so an error event can no longer be appended."""
        self.received = self.started = self.finished = False
        self.deadline = asyncio.timeout(BODY_TIMEOUT_S)
        self.abort_error: ApiError | None = None
        self.error: tuple[int, str] | None = None
        """The status and the code that it has failed with."""
        self.error_event: Callable[[ApiError], bytes] = ApiError.event
        """Ends a stream that has begun."""
        self._send = send

    async def send(self, message: Message) -> None:
        await self._send(message)
        self.started = True
        self.finished = "body" in message and not message.get("more_body")

    def abort(self, abort_error: ApiError) -> None:
        """Cancel the work, and tell the client why."""
        if self.abort_error is None and not self.deadline.expired():
            self.abort_error = abort_error
            self.deadline.reschedule(0)


class Middleware:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self.open_requests: set[OpenRequest] = set()
        self._app = app
        self._key = key.encode() if key else None
        self._held_bytes = self._unread_bytes = 0
        self._closing = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        open_request = scope["open_request"] = OpenRequest(send)
        try:
            self._check_request(scope)
            await self._handle(open_request, scope, receive)
        except Exception as error:
            api_error = api_error_for(error)
            open_request.error = api_error.status, api_error.code
            # A client that has stopped reading is not waited for.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ERROR_SEND_TIMEOUT_S):
                    if not open_request.started:
                        await error_response(scope["path"], api_error)(scope, receive, send)
                    elif not (open_request.finished or open_request.sending_large_body):
                        await send(
                            {"type": "http.response.body", "body": open_request.error_event(api_error)}
                        )

    def refuse_new_requests(self) -> None:
        """Refuse new requests, and those that have not arrived in full."""
        self._closing = True
        for open_request in self.open_requests:
            if not open_request.received:
                open_request.abort(_shutdown_error())

    async def drain(self, timeout_s: float) -> None:
        """Let open requests finish, and end with an error those that take longer."""
        self.refuse_new_requests()
        deadline = time.monotonic() + timeout_s
        while self.open_requests and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for open_request in self.open_requests:
            open_request.abort(_shutdown_error())

    def _check_request(self, scope: Scope) -> None:
        headers = dict(scope["headers"])
        if self._key and scope["path"].split("/")[1:2] != ["health"]:
            scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
            keys = [bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
            if not any(hmac.compare_digest(key.strip(), self._key) for key in keys):
                advice = "send the header Authorization: Bearer KEY, or x-api-key: KEY"
                raise ApiError(401, "invalid_api_key", f"the API key is missing or wrong; {advice}")
        if self._closing:
            raise _shutdown_error()
        _check_size(scope, int(headers.get(b"content-length", 0)))
        if len(self.open_requests) >= MAX_OPEN_REQUESTS:
            raise _full_error(f"{MAX_OPEN_REQUESTS:,} open requests")

    async def _handle(self, open_request: OpenRequest, scope: Scope, receive: Receive) -> None:
        disconnect_watcher = None
        try:
            async with open_request.deadline:
                self.open_requests.add(open_request)
                await self._read_body(open_request, scope, receive)
                if open_request.abort_error or open_request.deadline.expired():
                    raise TimeoutError
                open_request.received = True
                open_request.deadline.reschedule(asyncio.get_running_loop().time() + REQUEST_TIMEOUT_S)
                disconnect_watcher = asyncio.create_task(_abort_on_disconnect(open_request, receive))
                await self._app(scope, receive, self._chunking_send(open_request))
        except TimeoutError:
            raise open_request.abort_error or _timeout_error(open_request) from None
        finally:
            if disconnect_watcher:
                disconnect_watcher.cancel()
            self.open_requests.discard(open_request)
            self._held_bytes -= open_request.held_bytes

    async def _read_body(self, open_request: OpenRequest, scope: Scope, receive: Receive) -> None:
        more = True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise _disconnected_error()
            part, more = message.get("body", b""), message.get("more_body", False)
            _check_size(scope, len(open_request.body) + len(part))
            size = len(part) + _BYTES_PER_ENTRY * part.count(b",")
            # The last eighth is kept for small requests, so that large ones cannot shut them out.
            limit = (
                MAX_HELD_BYTES if open_request.held_bytes + size <= SMALL_BYTES else MAX_HELD_BYTES * 7 // 8
            )
            if self._held_bytes + size > limit:
                raise _full_error(f"{MAX_HELD_BYTES >> 20} MiB of open requests")
            open_request.body += part
            open_request.held_bytes += size
            self._held_bytes += size

    def _chunking_send(self, open_request: OpenRequest) -> Send:
        """Sends large bodies in chunks: uvicorn would buffer one whole, for as long as nobody reads it."""
        large: Message | None = None

        async def send(message: Message) -> None:
            nonlocal large
            if large:
                await self._send_large(open_request, large, message["body"])
            elif "headers" in message and _length(message) > _CHUNK_BYTES:
                large = message
            else:
                await open_request.send(message)

        return send

    async def _send_large(self, open_request: OpenRequest, head: Message, body: bytes) -> None:
        if self._unread_bytes and self._unread_bytes + len(body) > MAX_UNREAD_BYTES:
            raise _full_error(f"{MAX_UNREAD_BYTES >> 20} MiB of answers that have not been read")
        self._unread_bytes += len(body)
        open_request.sending_large_body = True
        try:
            await open_request.send(head)
            for at in range(0, len(body), _CHUNK_BYTES):
                end = at + _CHUNK_BYTES
                async with asyncio.timeout(ANSWER_TIMEOUT_S):
                    await open_request.send(
                        {"type": "http.response.body", "body": body[at:end], "more_body": end < len(body)}
                    )
        finally:
            self._unread_bytes -= len(body)


def _length(head: Message) -> int:
    return int(dict(head["headers"]).get(b"content-length", 0))


async def _abort_on_disconnect(open_request: OpenRequest, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    if not open_request.finished:
        open_request.abort(_disconnected_error())


def _disconnected_error() -> ApiError:
    return ApiError(400, "cancelled", "the client has closed the connection")


def _shutdown_error() -> ApiError:
    return ApiError(503, "unavailable", "the server is shutting down; try another replica")


def _check_size(scope: Scope, size: int) -> None:
    limit = limits.MAX_JSON_WITH_IMAGES_BYTES if scope["path"].startswith(_TAKE_IMAGES) else MAX_BODY_BYTES
    if size > limit:
        raise ApiError(413, "too_large", f"the body is over the limit of {limit:,} bytes; shorten it")


def _full_error(what: str) -> ApiError:
    return ApiError(429, "rate_limit_exceeded", f"the gateway is full, with {what}; try again later")


def _timeout_error(open_request: OpenRequest) -> ApiError:
    if open_request.received:
        return ApiError(504, "deadline_exceeded", f"the request did not finish in {REQUEST_TIMEOUT_S:g} s")
    return ApiError(408, "deadline_exceeded", f"the body did not arrive in {BODY_TIMEOUT_S:g} s")
